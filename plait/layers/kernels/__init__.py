"""One file per operation: its equation, its PyTorch twin, its Triton kernel and a launcher."""
