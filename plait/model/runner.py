"""Runs a model's forward pass, from a CUDA graph where one has been captured for the batch's shape."""

import torch
from torch import Tensor

from plait.layers.forward_batch import ForwardBatch
from plait.model.arena import Arena
from plait.model.model import Model, Tap


class Runner:
    """A graph reads the tensors of the batch it was captured with, so batches of one shape must reuse them."""

    def __init__(self, model: Model, arena: Arena) -> None:
        self.model, self.arena = model, arena
        self._graphs: dict[tuple[int, int, int], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._stream: torch.cuda.Stream | None = None
        self._pool: tuple[int, int] | None = None

    def forward(self, batch: ForwardBatch, *, eager: bool = False, read: dict[Tap, Tensor] | None = None) -> Tensor:
        """The hidden states, valid until the next call. Only an eager pass can fill `read`."""
        captured = None if eager else self._graphs.get(_shape(batch))
        if captured is None:
            return self.model.forward(batch, self.arena.memory, read)
        graph, hidden = captured
        graph.replay()
        return hidden

    def capture(self, batch: ForwardBatch) -> None:
        """All graphs share their activations' memory, so capture the largest first."""
        first = self._stream is None
        self._stream = self._stream or torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            if first:  # cuBLAS allocates a workspace for each new stream
                self.model.forward(batch, self.arena.memory)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            hidden = self.model.forward(batch, self.arena.memory)
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._pool = graph.pool()
        self._graphs[_shape(batch)] = graph, hidden


def _shape(batch: ForwardBatch) -> tuple[int, int, int]:
    return batch.rows, len(batch.decodes), len(batch.extends)
