"""One rank's model, memory and graphs: all that lies between a plan and its hidden states."""

from __future__ import annotations

import logging
import time
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from plait.constants import DEFAULT_MAX_NUM_SEQS
from plait.errors import PlaitError
from plait.layers.allreduce_probe import fuse
from plait.layers.distributed.ranks import Ranks
from plait.layers.forward_batch import ForwardBatch, InputEmbeds
from plait.layers.kernels.compilation import CompilationCounter
from plait.model.arena import Arena, Layout
from plait.model.loading.device import choose_device, gpu_memory
from plait.model.loading.load import load_model
from plait.model.runner import Runner
from plait.model.taps import Tap
from plait.options import EngineOptions
from plait.scheduler.offload.sizes import buffer_bytes
from plait.scheduler.policy.plan import Limits, SequenceSlice
from plait.scheduler.worker.batch_builder import BatchBuilder
from plait.scheduler.worker.costs.memory_budget import (
    fit_limits,
    output_bytes,
    pool_bytes,
    seats_that_fit,
)
from plait.scheduler.worker.drafter import make_drafter
from plait.scheduler.worker.encoded_pictures import EncodedPictures
from plait.scheduler.worker.encoder_warmup import warm_up_encoder
from plait.scheduler.worker.shapes import (
    BatchShape,
    DPStepInfo,
    first_that_holds,
    graph_shapes,
    is_long_and_deep,
    most_graph_rows,
)
from plait.scheduler.worker.shared_gpu import shares_gpu
from plait.scheduler.worker.transfer import upload
from plait.scheduler.worker.warmup import WarmUp

log = logging.getLogger(__name__)

DEFAULT_ROWS = {"cuda": 8192, "cpu": 1024}


class Worker:
    """The device's side of an engine: it starts a model up, and then runs one step at a time.

    Start-up is a sequence of methods, which all ranks call together. The last two can be called
    again, to replace the pool and the graphs that point into it.
    """

    def __init__(self, options: EngineOptions, ranks: Ranks | None = None) -> None:
        self._options = options
        self._counter: CompilationCounter | None = None

        started = time.monotonic()
        self.load(ranks)
        loaded = time.monotonic()
        activation_bytes = self.warm_up()
        self.limits = self.size_pool(activation_bytes)
        self.allocate_pool()
        warm = time.monotonic()
        self.capture_graphs()

        if self.device.type == "cuda":
            log.info(
                "Loaded in %.1f s; compiled, checked and tuned %d launches in %.1f s; "
                "captured %d graphs in %.1f s",
                loaded - started,
                self.model.runtime.tuner.measured,
                warm - loaded,
                len(self.shapes),
                time.monotonic() - warm,
            )
        self.ranks.lockstep.barrier()

    # Start-up

    def load(self, ranks: Ranks | None) -> None:
        """Loads the model, chooses its all-reduce, and makes the buffers for its batches."""
        options = self._options
        if options.deterministic and choose_device(options.device).type == "cpu":
            raise PlaitError(
                "--deterministic needs a GPU: on a CPU, PyTorch's matrix products sum in an order "
                "that depends on the size of the batch"
            )
        self.model = load_model(options, ranks)
        self.layout = Layout(self.model.buffers())
        self.device = self.model.runtime.device
        self.ranks = self.model.runtime.ranks

        capturable = self.ranks.tp_cp.capturable and self.ranks.dp.capturable
        self._uses_graphs = self.device.type == "cuda" and not options.enforce_eager and capturable
        if self.ranks.replica.size > 1:
            fuse(
                self.model.communicator,
                self.model.norm,
                graphs=self._uses_graphs,
                forced=shares_gpu(),
                disabled=options.disable_custom_all_reduce,
            )

        max_num_seqs = options.max_num_seqs or DEFAULT_MAX_NUM_SEQS[self.device.type]
        self._max_rows = options.max_num_batched_tokens or DEFAULT_ROWS[self.device.type]
        self._graph_rows = most_graph_rows(self.model) if self._uses_graphs else 0
        self.builder = BatchBuilder(self.model.runtime, max_num_seqs, self._max_rows)
        self.requests = self.builder.requests
        self.token_ids, self.seq_lens = self.requests.token_ids, self.requests.seq_lens
        self.drafter = make_drafter(self.model, self.builder)
        self.pictures = EncodedPictures(self.model.encoder, self.device)

    def warm_up(self) -> int:
        """Compiles, checks and tunes the kernels. Returns the bytes that steps need."""
        if self.device.type != "cuda":
            return 0
        free, _ = gpu_memory(self.device)
        activations = WarmUp(self.model, self.layout, self.builder, self._max_rows, free).run()
        encoder = warm_up_encoder(self.model)
        return max(activations, encoder.activations) + encoder.kept

    def size_pool(self, activation_bytes: int) -> Limits:
        """The limits that follow from the memory left on the rank that has the least."""
        fixed = activation_bytes + buffer_bytes(self._options, self.layout.block_bytes)

        def outputs(seats: int) -> int:
            return output_bytes(self.model, seats, self._graph_shapes(seats))

        def pool_beside(seats: int) -> int:
            return pool_bytes(self._options, self.device, fixed + outputs(seats))

        seats = seats_that_fit(self._options, self.layout, len(self.requests), pool_beside)
        (max_num_seqs,) = self.ranks.lockstep.least(seats)
        (pool,) = self.ranks.lockstep.least(pool_beside(max_num_seqs))
        self.step_bytes = activation_bytes + outputs(max_num_seqs)
        return fit_limits(
            self._options,
            self.model,
            self.layout,
            pool=pool,
            max_num_seqs=max_num_seqs,
            max_rows=self._max_rows,
        )

    def allocate_pool(self) -> None:
        """Makes a new arena, with a runner that has no graphs yet."""
        self.runner = Runner(self.model, Arena(self.layout, self.limits.blocks, self.device))
        self.shapes: list[BatchShape] = []  # to which steps are padded

    def drop_graphs(self) -> None:
        self.shapes = []
        self.runner.drop_graphs()
        if self.drafter is not None:
            self.drafter.capture(self.runner, ())

    def capture_graphs(self, *, rehearse: bool = False) -> None:
        """With `rehearse`, each step first runs by itself, in case a kernel has yet to compile."""
        self.shapes = self._graph_shapes(self.limits.max_num_seqs)
        for shape in sorted(self.shapes, reverse=True):
            batch = self.builder.build([], [], shape)
            if rehearse:
                self.runner.forward(batch, eager=True)
            self.runner.capture(batch)
        if self.drafter is not None:
            self.drafter.capture(self.runner, {shape.decodes for shape in self.shapes} - {0})

    def ready(self) -> None:
        """Marks the end of warm-up, after which nothing should compile."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            self._counter = CompilationCounter()

    def _graph_shapes(self, max_num_seqs: int) -> list[BatchShape]:
        if not self._uses_graphs:
            return []
        return graph_shapes(self.model.runtime, max_num_seqs, self._max_rows, self._graph_rows)

    # Steps

    def forward(
        self,
        decodes: Sequence[SequenceSlice],
        extends: Sequence[SequenceSlice],
        input_embeds: InputEmbeds | None = None,
        dp_info: Sequence[DPStepInfo] = (),
        read: dict[Tap, Tensor] | None = None,
        logits_rows: Sequence[int] | None = None,
        on_drafted: Callable[[ForwardBatch], None] | None = None,
        eager: bool = False,
    ) -> tuple[ForwardBatch, Tensor]:
        """Launches a step. Returns its batch and hidden states, which last until the next call.

        Real rows start at row 0, in the order of the slices. With `logits_rows`, real rows in
        ascending order, the hidden states are those rows' alone. `on_drafted` is called between
        the launches of the drafter and of the model, if the step has drafts. An `eager` step takes
        no graph.
        """
        own = BatchShape.of(decodes, extends)
        steps = [replica.shape for replica in dp_info] or [own]
        padded = None
        plain = input_embeds is None and not read and not any(replica.eager for replica in dp_info)
        if plain and not eager and not is_long_and_deep(own, extends):
            padded = first_that_holds(self.shapes, [own, *steps])
        dp_rows = [replica.shape.rows for replica in dp_info]
        batch = self.builder.build(decodes, extends, padded, dp_rows, input_embeds)

        if self.drafter is not None and (drafts := max(step.width for step in steps) - 1):
            counts = [step.decodes for step in steps]
            self.drafter.propose(batch, self.runner.arena.memory, drafts, counts)
            if on_drafted is not None:
                on_drafted(batch)

        eager = padded is None
        if logits_rows is not None and not read and self.runner.trailing.can_skip_rows(batch):
            selected = self.builder.logits_rows(batch, logits_rows)
            return batch, self.runner.forward(batch, eager=eager, logits_rows=selected)
        hidden = self.runner.forward(batch, eager=eager, read=read)
        return batch, hidden if logits_rows is None else select_rows(hidden, logits_rows)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)

    def poison(self, block: int) -> None:
        """Fills a block of the pool with bytes that are NaN in every float format, for tests."""
        self.runner.arena.blocks[block] = 0xFF

    @property
    def late_compilations(self) -> int:
        return self._counter.count if self._counter else 0

    def reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.device) if self.device.type == "cuda" else 0


def select_rows(hidden: Tensor, rows: Sequence[int]) -> Tensor:
    """Some rows, in ascending order. The first ones, as in a step of decodes, need no kernel."""
    if not rows or rows[-1] == len(rows) - 1:
        return hidden[: len(rows)]
    return hidden.index_select(0, upload(array("i", rows), hidden.device))
