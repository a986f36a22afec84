"""A weight matrix and the products with it."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from plait.layers.kernels.matmul import matmul
from plait.layers.loader import Dummy, Loader, Runtime
from plait.layers.mixer import Cost, PartialSum


class Linear:
    """y = x·Wᵀ + b"""

    def __init__(self, weight: Tensor, bias: Tensor | None, runtime: Runtime) -> None:
        self.weight, self.bias, self.tuner = weight, bias, runtime.tuner

    @classmethod
    def load(cls, loader: Loader, name: str, out_features: int, in_features: int, *, bias: bool = False) -> Linear:
        weight = loader.tensor(f"{name}.weight", (out_features, in_features))
        offset = loader.tensor(f"{name}.bias", (out_features,), dummy=Dummy.ZEROS) if bias else None
        return cls(weight, offset, loader.runtime)

    @classmethod
    def joined(cls, loader: Loader, outputs: Mapping[str, int], in_features: int, *, bias: bool = False) -> Linear:
        """Several linears of one input as a single product, their outputs side by side."""
        weight = torch.empty(
            sum(outputs.values()), in_features, dtype=loader.runtime.dtype, device=loader.runtime.device
        )
        joined, start = cls(weight, weight.new_empty(len(weight)) if bias else None, loader.runtime), 0
        for name, size in outputs.items():
            part = cls.load(loader, name, size, in_features, bias=bias)
            weight[start : start + size] = part.weight
            if joined.bias is not None and part.bias is not None:
                joined.bias[start : start + size] = part.bias
            start += size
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
