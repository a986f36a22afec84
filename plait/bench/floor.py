"""A step's floor: the time to read its bytes once, or to do its matrix products once.

It takes every row through every block, although a prefill can spare the last ones the rows that do
not sample.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from plait.layers.kernels.quant.format import E4M3
from plait.layers.mixer import Cost
from plait.layers.mixers.moe import MoE
from plait.model.model import Model


@dataclass(frozen=True)
class Ceilings:
    """The most that a device can read and multiply."""

    bytes_per_second: float  # of a large read
    flops_per_second: float  # of large matrix products
    fp8_flops_per_second: float | None = None

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype, *, fp8: bool = False) -> Ceilings:
        values, side, products = (
            (1 << 30, 8192, 20) if device.type == "cuda" else (1 << 26, 1024, 1)
        )
        a, b = torch.randn(2, side, side, device=device, dtype=dtype)
        rate = (
            products
            * 2
            * side**3
            / _seconds(lambda: [F.linear(a, b) for _ in range(products)], device)
        )
        fp8_rate = None
        if fp8 and device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
            a, b, one = a.to(E4M3), b.to(E4M3).T, torch.ones((), device=device)
            product = functools.partial(
                torch._scaled_mm, a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
            )
            fp8_rate = (
                products
                * 2
                * side**3
                / _seconds(lambda: [product() for _ in range(products)], device)
            )
        data = torch.randn(values, device=device)
        return cls(data.nbytes / _seconds(data.sum, device), rate, fp8_rate)

    def decode_ms(self, model: Model, batch: int, context: float, expert_bytes: float) -> float:
        cost = _cost(model)
        read = cost.weight_bytes + expert_bytes + model.head.cost().weight_bytes
        return (
            (read + batch * (cost.state_bytes + context * cost.kv_bytes))
            / self.bytes_per_second
            * 1e3
        )

    def prefill_ms(self, model: Model, batch: int, length: int, expert_bytes: float) -> float:
        cost = _cost(model)
        wide = (cost.flops - cost.fp8_flops + cost.pair_flops * length / 2) / self.flops_per_second
        products = (
            batch
            * length
            * (wide + cost.fp8_flops / (self.fp8_flops_per_second or self.flops_per_second))
        )
        return max(products, (cost.weight_bytes + expert_bytes) / self.bytes_per_second) * 1e3


def chosen_expert_bytes(model: Model) -> int:
    """The weights of the routed experts that the last step chose. This waits for the device."""
    mixers = [block.mixer for block in model.blocks if isinstance(block.mixer, MoE)]
    return sum(int(mixer.experts_chosen()) * mixer.cost().expert_bytes for mixer in mixers)


def _cost(model: Model) -> Cost:
    return sum((block.mixer.cost() for block in model.blocks), Cost())


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The mean over a second of repeats, since a GPU under load runs slower than a rested one."""

    def mean(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    mean(2)
    return mean(max(5, round((1 if device.type == "cuda" else 0.2) / mean(3))))
