"""Tokens: requests, the batching policy, memory, the ForwardBatch builder and the engine loop."""
