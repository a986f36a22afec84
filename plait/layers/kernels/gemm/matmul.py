"""The GEMM of a linear layer, where cuBLAS can be beaten or will not do.

out = f(x·Wᵀ + bias),   f the identity, relu² or SwiGLU

With few rows the GEMM is a read of W. Our kernels (dense.py) start that read while their
predecessors end, and may split the inner dimension into parts that the next add-norm sums. With
many rows they save f a pass over memory. cuBLAS is a candidate too, except in deterministic mode:
there, every output is summed in one order whatever the rows.
"""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.integers import cdiv, power_of_2
from plait.layers.kernels.gemm.activation import activate_ref
from plait.layers.kernels.gemm.cpu import cpu_linear
from plait.layers.kernels.gemm.dense import CUBLAS, WIDE, Epilogue, Tiles, multiply, multiprocessors
from plait.layers.kernels.gemm.swiglu import swiglu_ref
from plait.layers.kernels.launch import has_tma, triton, uses_triton
from plait.layers.kernels.tuning.checked import checked
from plait.layers.kernels.tuning.tuner import Tuner

TALL = Tiles(m=128, n=128, k=64, warps=4, stages=6, resident=1)
LARGE = Tiles(m=128, n=256, k=64, warps=8, stages=4, resident=1)
THIN = Tiles(m=16, n=16, k=256, warps=1, stages=3)
THIN_ROWS = 8


def matmul_ref(x: Tensor, weight: Tensor, bias: Tensor | None, *, relu2: bool = False) -> Tensor:
    out = F.linear(x, weight, bias)
    return activate_ref(out, gated=False) if relu2 else out


def whole_product(product: Tensor) -> Tensor:
    """[rows, N], from a reference's product or from a kernel's parts."""
    if product.ndim == 2:
        return product
    return product[0] if len(product) == 1 else product.sum(0)


@checked(matmul_ref, noise=("x", "out"), view=whole_product)
def matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tuner: Tuner,
    *,
    relu2: bool = False,
    split: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns [parts, rows, N] in `dtype`, or in `out` [rows, N].

    Only with `split` can there be several parts.
    """
    dtype = out.dtype if out is not None else dtype or x.dtype
    if not uses_triton(x):
        product = cpu_linear(x, weight, bias)
        product = activate_ref(product, gated=False) if relu2 else product
        return (product.to(dtype) if out is None else out.copy_(product))[None]
    epilogue = Epilogue.RELU2 if relu2 else Epilogue.NONE
    target = None if out is None else out[None]
    return _tuned(x, weight, bias, tuner, epilogue, split=split, dtype=dtype, out=target)


def swiglu_matmul_ref(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return swiglu_ref(matmul_ref(x, weight, bias))


@checked(swiglu_matmul_ref, noise=("x",))
def swiglu_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, tuner: Tuner) -> Tensor:
    """SiLU(gate(x))·up(x) [rows, N / 2], for a weight and a bias from `swiglu.interleave`."""
    if not uses_triton(x):
        return swiglu_ref(cpu_linear(x, weight, bias))
    return _tuned(x, weight, bias, tuner, Epilogue.SWIGLU, split=False, dtype=x.dtype, out=None)[0]


def _tuned(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tuner: Tuner,
    epilogue: Epilogue,
    *,
    split: bool,
    dtype: torch.dtype,
    out: Tensor | None,
) -> Tensor:
    """`multiply`, in the configuration that the tuner chooses."""
    rows = 1 if len(x) == 1 else max(power_of_2(len(x)), 16)
    shape = (*weight.shape, x.itemsize, split, epilogue)
    offered = candidates(rows, *shape, tuner.deterministic)
    thin = _thin_first(offered, *weight.shape) if 1 < len(x) <= THIN_ROWS else None
    return tuner.run(
        "matmul",
        (*map(int, shape), dtype.itemsize, int(bias is not None)),
        None if thin else rows,
        thin or offered,
        lambda tiles: multiply(tiles, x, weight, bias, epilogue, dtype, out),
    )


@functools.cache
def _thin_first(offered: tuple[Tiles, ...], N: int, K: int) -> tuple[Tiles, ...] | None:
    """`offered` with the thin tile first, where that is known to win, and else None.

    The tuner times one GEMM after another, but a brief one's cost lies in the gaps to its real
    neighbours. Taking the thin tile untimed makes Qwen3.5-9B's decode 8 faster by 2% on an H100.
    """
    thin = next((tiles for tiles in offered if tiles._replace(parts=1) == THIN), None)
    if thin is None or triton.runtime.driver.active.get_current_target().arch != 90:
        return None
    if K > 4096 or cdiv(N, thin.n) * thin.parts < 3 * multiprocessors():
        return None
    return thin, *(tiles for tiles in offered if tiles != thin)


@functools.cache
def candidates(
    rows: int, N: int, K: int, itemsize: int, split: bool, epilogue: Epilogue, fixed: bool
) -> tuple[Tiles, ...]:
    """The configurations worth trying for a bucket of rows, the likeliest first.

    `split` allows several parts, and `fixed` asks for one order of summation.
    """
    if itemsize > 2 or N % 8 or K % 8 or not has_tma():
        side = 32 if itemsize > 2 else 64
        return (Tiles(m=side, n=side, k=side) if fixed else CUBLAS,)
    if fixed:
        return _in_one_order(rows, N)
    activated, gated = epilogue != Epilogue.NONE, epilogue == Epilogue.SWIGLU
    two, four = (2, 4) if split and K >= 2048 else (1, 1)
    # Left to split by itself, cuBLAS sums the parts in another kernel.
    if rows == 256 and two > 1 and K % 16 == 0:
        return CUBLAS._replace(parts=two), CUBLAS
    if rows > 128:
        return _for_many_rows(rows, N, activated)
    if rows == 128:
        usual = (
            CUBLAS,
            TALL._replace(parts=four),
            Tiles(m=128, n=64, k=64, warps=4, stages=4, parts=four, resident=2),
        )
        return (*usual, LARGE) if gated else usual
    deep = Tiles(m=64, n=64, k=128, warps=4, stages=6, parts=two, tma=1)
    broad = Tiles(m=64, n=128, k=64, warps=4, stages=4, parts=four, tma=1)
    if rows == 64:
        resident = deep._replace(resident=1)
        best = (deep, broad) if two > 1 else (resident, broad) if activated else (broad, deep)
        return (
            *best,
            Tiles(m=64, n=64, k=64, warps=4, stages=4, parts=four, tma=1),
            Tiles(m=64, n=64, k=64, warps=4, stages=6, parts=two),
            CUBLAS,
        )
    m = max(rows, 16)
    narrow = Tiles(m=m, n=32, k=256, warps=4, stages=3, parts=two)
    wide = Tiles(m=m, n=64, k=128, warps=4, stages=3, parts=four)
    first, second = (wide, narrow) if N > 8192 else (narrow, wide)
    if rows == 32:
        return first, second, wide._replace(stages=4), deep, broad, CUBLAS
    if rows == 16:
        thin = (
            Tiles(m=16, n=32, k=64, warps=2, stages=5, parts=four),
            THIN._replace(parts=two),
            Tiles(m=16, n=32, k=128, warps=2, stages=3, parts=four),
        )
        return first, second, wide._replace(stages=4), *thin, CUBLAS
    parts = cdiv(K, 8192) if split else 1
    # Rows of W and warps. SwiGLU needs its rows in pairs.
    sizes = [(2, 2), (2, 4), (4, 8), (2, 1), (4, 4)] if gated else [(2, 1), (1, 2), (4, 8), (1, 4)]
    vectors = [
        Tiles(m=1, n=n, k=256 * warps, warps=warps, stages=1, parts=parts) for n, warps in sizes
    ]
    # Those in 128 registers.
    return *(tiles for tiles in vectors if tiles.n * K / parts / tiles.warps <= 8192), first


def _for_many_rows(rows: int, N: int, activated: bool) -> tuple[Tiles, ...]:
    """cuBLAS, and the tiles that can beat it by applying the activation themselves.

    The tuner's runs are too short to meet the limit on power, so tiles that lose only under it are
    left out.
    """
    if not activated:
        return (CUBLAS,)
    waves = cdiv(rows, WIDE.m) * cdiv(N, WIDE.n) / multiprocessors()
    return CUBLAS, LARGE, WIDE if 0.9 < waves <= 1 else TALL


def _in_one_order(rows: int, N: int) -> tuple[Tiles, ...]:
    """Configurations that give the same bits: on sm_90, each adds 16 columns at a time in order."""
    if triton.runtime.driver.active.get_current_target().arch != 90:
        return (Tiles(m=64, n=64, k=64),)
    if rows <= 16:
        return (Tiles(m=16, n=16, k=256, warps=1, stages=4),)
    if rows <= 32:
        return (Tiles(m=32, n=32, k=128, warps=4, stages=4),)
    if rows <= 128:
        n, k = (32, 128) if N < 8192 else (128, 64)
        return (Tiles(m=64, n=n, k=k, warps=4, stages=4, resident=2),)
    # The second leaves room for a float32 result.
    return TALL if rows <= 512 else LARGE, TALL._replace(stages=3)
