"""The HTTP APIs, a file for each wire format. What they all go through starts at `endpoint.py`."""
