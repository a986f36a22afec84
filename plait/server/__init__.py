"""Text and HTTP: routes, schemas, chat templates, output parsers and metrics."""
