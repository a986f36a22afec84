"""The residual stream between layers."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from plait.layers.forward_batch import ForwardBatch
from plait.layers.kernels.add_norm import add_norm
from plait.layers.loader import Dummy, Loader
from plait.layers.mixer import PartialSum, ScatterMode


@dataclass(frozen=True)
class RMSNorm:
    weight: Tensor
    eps: float

    @classmethod
    def load(cls, loader: Loader, name: str, size: int, eps: float) -> RMSNorm:
        return cls(loader.tensor(f"{name}.weight", (size,), dummy=Dummy.ONES), eps)


class LayerCommunicator:
    """Finishes the previous mixer's partial sum at the next one's entrance."""

    def enter(
        self, output: PartialSum, residual: Tensor | None, norm: RMSNorm, mode: ScatterMode, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        """Reduces, adds the residual and normalises. Returns the rows as `mode` wants them, and the new residual."""
        return add_norm(output.parts, residual, norm.weight, norm.eps, batch.real_rows)
