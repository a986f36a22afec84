"""The interface between a model's layers and the engine."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from plait.layers.forward_batch import ForwardBatch

Memory = Mapping[str, Tensor]
"""A mixer's buffers by name, each [slots or pages, *shape].

Only the first stride is not contiguous.
"""


@dataclass(frozen=True)
class Buffer:
    """Memory that a mixer needs in every state slot or, if `paged`, in every page.

    It starts as garbage.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    paged: bool = False


class ScatterMode(enum.Enum):
    """Which rows a mixer takes, and so which ranks share its weights."""

    REPLICA = enum.auto()  # those of its own replica, whose state it holds
    # Those of every data-parallel replica in turn, since it treats each row alone.
    ALL = enum.auto()


@dataclass(frozen=True)
class PartialSum:
    """A mixer's output before it has been summed over `parts` and over ranks.

    Pad rows may hold anything.
    """

    parts: Tensor  # [parts, rows, hidden], in the model's dtype or in float32


@dataclass(frozen=True)
class Cost:
    """The least work that a layer can do."""

    weight_bytes: int = 0  # read in every step
    flops: int = 0  # of the GEMMs, for each token
    state_bytes: int = 0  # read for each decoding sequence
    kv_bytes: int = 0  # read for each token of a decoding sequence's context
    pair_flops: int = 0  # for each pair of a token and one before it
    expert_bytes: int = 0  # read for each expert that a step chooses
    fp8_flops: int = 0  # the part of `flops` that a prefill does in FP8

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


class Mixer(ABC):
    """The f in `residual += f(norm(residual))`."""

    scatter_mode = ScatterMode.REPLICA
    splits_context = False
    """Whether it takes a context-parallel rank's rows alone, and exchanges them itself.

    A sequence mixer that does not is given all rows, and so repeats its work and its state on each
    such rank. See distributed/context_parallel.py.
    """

    def buffers(self) -> dict[str, Buffer]:
        """The memory that it needs for each sequence, by name."""
        return {}

    @property
    def snapshots_replies(self) -> bool:
        """Whether a prefill can resume from a copy of a slot that decode has brought to the grid.

        That holds for a window, and for a checkpoint and a tail (see kernels/recurrence.py), so a
        mixer with no other state sets this to True.
        """
        return all(buffer.paged for buffer in self.buffers().values())

    @abstractmethod
    def forward(self, x: Tensor, batch: ForwardBatch, memory: Memory) -> PartialSum:
        """Mixes x [rows, hidden].

        On a GPU it must not read the device from the host, so that it can be captured.
        """

    @abstractmethod
    def cost(self) -> Cost:
        """The least work that it can do: for the benchmarks' floor, and to plan graphs."""
