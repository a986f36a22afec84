"""Model families, checkpoint loading and the runner."""
