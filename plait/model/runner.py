"""Runs a model's forward pass, from a CUDA graph if one was captured for the batch's shape."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from plait.layers.forward_batch import ForwardBatch, LogitsRows
from plait.layers.kernels.streams import capturing
from plait.model.arena import Arena
from plait.model.model import Model
from plait.model.taps import Tap
from plait.model.trailing import TrailingBlocks

_Result = Tensor | tuple[Tensor, Tensor]  # of `Model.forward`, or of `TrailingBlocks.run_before`
Recorded = TypeVar("Recorded")


class Runner:
    """A model with its memory and its CUDA graphs.

    A graph reads the tensors of the batch that it was captured with, so batches of one shape must
    reuse them. Trailing blocks that can skip rows stay outside it, since those rows change with
    each step.
    """

    def __init__(self, model: Model, arena: Arena) -> None:
        self.model = model
        self.arena = arena
        self.trailing = TrailingBlocks(model)
        self._graphs: dict[tuple[int, ...], tuple[torch.cuda.CUDAGraph, _Result]] = {}
        self._results: tuple[Tensor, ...] = ()  # of the longest graph with prefills
        self._stream: torch.cuda.Stream | None = None
        self._pool: tuple[int, int] | None = None

    def forward(
        self,
        batch: ForwardBatch,
        *,
        eager: bool = False,
        read: dict[Tap, Tensor] | None = None,
        logits_rows: LogitsRows | None = None,
    ) -> Tensor:
        """The hidden states, valid until the next call.

        Only an eager pass of all rows can fill `read`. With `logits_rows`, which is for a batch
        whose trailing blocks can skip rows, the hidden states are those rows' alone.
        """
        memory = self.arena.memory
        captured = None if eager else self._graphs.get(_shape(batch))
        if captured is not None:
            graph, result = captured
            graph.replay()
        elif logits_rows is not None:
            result = self.trailing.run_before(batch, memory, logits_rows)
        else:
            result = self.model.forward(batch, memory, read)

        if isinstance(result, tuple):
            return self.trailing.run(*result, batch, memory, logits_rows)
        return result

    def capture(self, batch: ForwardBatch) -> None:
        """Records a graph. All share their activations' memory, so capture the largest first."""
        memory = self.arena.memory
        if not self._graphs:  # cuBLAS allocates a workspace for each stream, on first use
            self._stream = self._stream or torch.cuda.Stream()
            with self._on_side_stream():
                self.model.forward(batch, memory)
        run = self.trailing.run_before if self.trailing.can_skip_rows(batch) else self.model.forward
        if batch.mode.has_extends:
            self._graphs[_shape(batch)] = self.record(lambda: self._share(run(batch, memory)))
        else:
            self._graphs[_shape(batch)] = self.record(lambda: run(batch, memory))

    def _share(self, result: _Result) -> _Result:
        """Copies a result to where the longest graph leaves its own, so that only that is kept."""
        tensors = result if isinstance(result, tuple) else (result,)
        if not self._results or len(tensors[0]) > len(self._results[0]):
            self._results = tensors
            return result
        pairs = zip(self._results, tensors, strict=True)
        first, *others = (kept[: len(tensor)].copy_(tensor) for kept, tensor in pairs)
        return (first, others[0]) if others else first

    def drop_graphs(self) -> None:
        """Their shared memory is freed once those of `record` have gone too."""
        self._graphs, self._results, self._pool = {}, (), None

    def record(self, run: Callable[[], Recorded]) -> tuple[torch.cuda.CUDAGraph, Recorded]:
        """A graph of `run` that shares memory with those of `capture`, which must come first."""
        with self._on_side_stream(), capturing(self._pool) as graph:
            result = run()
        self._pool = graph.pool()
        return graph, result

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        assert self._stream is not None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)


def _shape(batch: ForwardBatch) -> tuple[int, ...]:
    return batch.rows, len(batch.decodes), len(batch.extends), batch.decode_width
