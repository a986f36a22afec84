"""plait: an inference server for hybrid language models."""
