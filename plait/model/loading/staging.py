"""Copies a tensor of a mapped file to a GPU, by way of pinned memory.

A direct copy has one thread fault the file's pages in and move them. Here all of torch's threads
fill one pinned piece while the piece before it crosses the bus.
"""

import torch
from torch import Tensor

PIECE_BYTES = 32 << 20
LEAST_BYTES = 1 << 20  # of a tensor that gains by it


def copy_staged(source: Tensor, target: Tensor) -> None:
    """As `target.copy_(source)`, for tensors of one shape. `source` is free on return."""
    if not target.is_cuda or source.is_cuda or source.nbytes < LEAST_BYTES:
        target.copy_(source)
        return

    rows = max(PIECE_BYTES // source[0].nbytes, 1)
    for piece, place in zip(source.split(rows), target.split(rows), strict=True):
        pinned = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True).copy_(piece)
        torch.cuda.current_stream(target.device).synchronize()  # so only two pieces are pinned
        place.copy_(pinned, non_blocking=True)
