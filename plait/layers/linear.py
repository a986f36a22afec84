"""A weight matrix and the products with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from plait.layers.kernels.matmul import matmul
from plait.layers.loader import Dummy, Loader, Runtime
from plait.layers.mixer import Cost, PartialSum
from plait.layers.ranks import Group


class Linear:
    """y = x·Wᵀ + b"""

    def __init__(self, weight: Tensor, bias: Tensor | None, runtime: Runtime) -> None:
        self.weight, self.bias, self.tuner = weight, bias, runtime.tuner

    @classmethod
    def load(
        cls,
        loader: Loader,
        name: str,
        out_features: int,
        in_features: int,
        *,
        bias: bool = False,
        outputs: Sequence[range] | None = None,
    ) -> Linear:
        """With `outputs`, only those of them, joined in order."""
        weight = loader.tensor(f"{name}.weight", (out_features, in_features), keep=outputs)
        offset = loader.tensor(f"{name}.bias", (out_features,), dummy=Dummy.ZEROS, keep=outputs) if bias else None
        return cls(weight, offset, loader.runtime)

    @classmethod
    def summand(
        cls, loader: Loader, name: str, shape: tuple[int, int], inputs: range, group: Group, *, bias: bool = False
    ) -> Linear:
        """This rank's term, from its `inputs`, of a product that `group` will sum. The first rank's has the bias."""
        weight = loader.tensor(f"{name}.weight", shape, keep=[inputs], dim=1)
        offset = loader.tensor(f"{name}.bias", shape[:1], dummy=Dummy.ZEROS) if bias else None
        return cls(weight, None if group.rank else offset, loader.runtime)

    @classmethod
    def joined(
        cls, loader: Loader, outputs: Mapping[str, tuple[int, range]], in_features: int, *, bias: bool = False
    ) -> Linear:
        """Several linears of one input as a single product. Each has so many outputs, of which a range is kept."""
        runtime, total = loader.runtime, sum(len(kept) for _, kept in outputs.values())
        weight = torch.empty(total, in_features, dtype=runtime.dtype, device=runtime.device)
        joined, start = cls(weight, weight.new_empty(total) if bias else None, runtime), 0
        for name, (size, kept) in outputs.items():
            part = cls.load(loader, name, size, in_features, bias=bias, outputs=[kept])
            weight[start : start + len(kept)] = part.weight
            if joined.bias is not None and part.bias is not None:
                joined.bias[start : start + len(kept)] = part.bias
            start += len(kept)
        return joined

    def __call__(
        self, x: Tensor, *, relu2: bool = False, dtype: torch.dtype | None = None, out: Tensor | None = None
    ) -> Tensor:
        return matmul(x, self.weight, self.bias, self.tuner, relu2=relu2, dtype=dtype, out=out)[0]

    def partial(self, x: Tensor) -> PartialSum:
        """The product as a mixer's output, which leaves the kernel free to split the inner dimension."""
        return PartialSum(matmul(x, self.weight, self.bias, self.tuner, split=True))

    def cost(self) -> Cost:
        return Cost(weight_bytes=self.weight.nbytes, flops=2 * self.weight.numel())
