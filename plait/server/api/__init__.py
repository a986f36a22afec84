"""The HTTP APIs. Each file is one wire format: its request, its reply and its routes."""
