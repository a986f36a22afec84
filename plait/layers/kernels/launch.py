"""The one door to Triton: whether kernels run at all, and how they are launched."""

from __future__ import annotations

import functools
import os
from contextvars import ContextVar
from typing import Any

import torch

__all__ = [
    "INTERPRETED",
    "TRITON_FAULT",
    "deferred_kernels",
    "describe",
    "has_tma",
    "is_cramped",
    "is_like_hopper",
    "launch",
    "tl",
    "triton",
    "uses_triton",
]

TRITON_FAULT: str | None = None  # why Triton cannot be imported
try:
    import triton
    import triton.language as tl
except ImportError as error:
    from plait.layers.kernels.no_triton import tl, triton

    TRITON_FAULT = str(error)

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

deferred_kernels: ContextVar[list[Any] | None] = ContextVar("deferred_kernels", default=None)
"""Inside `compile_only` (compilation.py), the kernels that were compiled in place of a launch."""


def uses_triton(tensor: torch.Tensor) -> bool:
    """Whether an operation on `tensor` takes its kernel rather than its reference."""
    return tensor.is_cuda or INTERPRETED


@functools.cache
def has_tma() -> bool:
    """Whether the GPU has TMA and dependent launch, as Hopper and its successors do."""
    if INTERPRETED:
        return False
    target = triton.runtime.driver.active.get_current_target()
    return bool(target.backend == "cuda" and target.arch >= 90)


@functools.cache
def is_cramped() -> bool:
    """Whether a program gets less shared memory than an H100's 227 KB, which most tiles assume.

    An A100 has 163 KB, and the GPUs of workstations 99 KB. Operations then add smaller candidates.
    """
    if INTERPRETED:
        return True
    driver = triton.runtime.driver.active
    return bool(
        driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"]
        < 227 * 1024
    )


def is_like_hopper() -> bool:
    """Whether the GPU has TMA and an H100's shared memory, for kernels that were made for both."""
    return has_tma() and not is_cramped()


def describe(tensor: torch.Tensor, *tile: int) -> Any:
    """What a kernel needs to load or store tiles of this shape with TMA."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(tensor, list(tile))


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Launches `kernel`.

    One with a `PDL` parameter may start while its predecessor runs: see `chain` in
    device_functions.py.
    """
    options.setdefault("enable_fp_fusion", True)  # the default until Triton 3.10
    if "PDL" in kernel.arg_names:
        options["PDL"] = has_tma()
        if has_tma():
            options["launch_pdl"] = True
    deferred = deferred_kernels.get()
    if deferred is None:
        kernel[grid](*args, **options)
    else:
        deferred.append(kernel.run(*args, grid=grid, warmup=True, **options))
