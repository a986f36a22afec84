"""Tensors: mixers, linears, the sampler, ForwardBatch and the layer communicator."""
