"""The GEMM with a quantized matrix.

out = f(x·Wᵀ + bias),   f the identity or relu²

One row is multiplied with lines of W that a program holds in registers. A few rows meet W on the
tensor cores, unpacked tile by tile. With many, unpacking W once for each tile of rows would cost
more than the product: FP8 then rounds the rows to FP8 too, and the other formats are unpacked once,
into scratch memory, for the 16-bit product. This file chooses, and the kernels are in dense.py.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from plait.integers import cdiv, power_of_2
from plait.layers.kernels.gemm.activation import activate
from plait.layers.kernels.gemm.dense import multiprocessors
from plait.layers.kernels.gemm.matmul import matmul, matmul_ref, whole_product
from plait.layers.kernels.launch import is_cramped, uses_triton
from plait.layers.kernels.quant.chunks import PIECE
from plait.layers.kernels.quant.dense import QuantTiles, multiply, slabs, unpack
from plait.layers.kernels.quant.format import Format, QuantizedWeight
from plait.layers.kernels.quant.fp8_matmul import FEWEST_ROWS, fp8_product, round_rows, suits_fp8
from plait.layers.kernels.quant.pairs import decodes_in_pairs
from plait.layers.kernels.quant.unpack import arrives_by_tma, columns_per_warp
from plait.layers.kernels.tuning.checked import checked
from plait.layers.kernels.tuning.tuner import Tuner

MOST_PACKED_ROWS = 256
LONG_LINE = 8192  # inputs, beyond which a split product gets two programs on each SM


def packed_matmul_ref(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, *, relu2: bool = False
) -> Tensor:
    products = [
        matmul_ref(
            x, weight[slab].dequantize(x.dtype), None if bias is None else bias[slab], relu2=relu2
        )
        for slab in slabs(weight)
    ]
    return torch.cat(products, 1)


@functools.cache
def candidates(
    rows: int, K: int, format: Format, itemsize: int, split: bool, fixed: bool
) -> tuple[QuantTiles, ...]:
    """The configurations to try for a bucket of rows.

    `split` allows split-K, and `fixed` asks for one order of summation.
    """
    if fixed or (itemsize > 2 and rows > 1):
        return (QuantTiles(64, 64, 256 // itemsize),)
    if rows == 1:
        vectors = []
        # Lines, warps, and the pieces of a line that a thread holds if the product may be split.
        fp8 = ((4, 2, 4), (4, 4, 2), (8, 8, 1), (2, 1, 8))
        four_bit = ((8, 2, 2), (8, 4, 1), (4, 1, 4), (4, 2, 2))
        for n, warps, pieces in fp8 if format == Format.FP8 else four_bit:
            k = warps * columns_per_warp(format)
            tiles = QuantTiles(1, n, k, warps, 1, cdiv(K, k * pieces) if split else 1)
            if n * cdiv(K, k * tiles.parts) <= 32:  # in 128 registers
                vectors.append(tiles)
        return tuple(vectors) or candidates(16, K, format, itemsize, split, fixed)
    m = min(rows, 128)
    parts = 1
    if split and K >= 2048:
        parts = 8 if rows <= 32 else 4 if rows == 64 else 2
    return (
        QuantTiles(m, 64, 128, 4, 4, parts),
        QuantTiles(m, 64, 256, 4, 3, cdiv(parts, 2)),
        QuantTiles(m, 128, 128, 8, 3, parts),
    )


def _parts(N: int, K: int, split: bool, each: int) -> int:
    """The parts of the inner dimension that give each SM up to `each` tiles of 64 lines.

    A product's programs are placed as its predecessor's end, so on the first SMs to have room. They
    are spread evenly only if they need all the room there is.
    """
    most = each * multiprocessors() // cdiv(N, 64)
    return max(min(most, K // 512, 8), 1) if split else 1


@functools.cache
def paired_candidates(
    rows: int, N: int, K: int, format: Format, split: bool
) -> tuple[QuantTiles, ...]:
    """Those that decode four-bit codes in pairs. They gain most at 2 to 16 rows."""
    if rows == 1:
        parts = cdiv(K, 4 * PIECE) if split else 1
        fitting = (n for n in (4, 2) if n * cdiv(K, PIECE * parts) <= 16)  # in 128 registers
        vectors = tuple(QuantTiles(1, n, PIECE, 1, 1, parts, paired=1) for n in fitting)
        return vectors if format == Format.NVFP4 else ()
    if rows == 8 and format == Format.NVFP4:
        two, four = (2, 4) if split and K >= 2048 else (1, 1)
        return (
            QuantTiles(8, 16, 512, 1, 3, two, paired=1),
            QuantTiles(8, 32, 256, 1, 3, four, paired=1),
        )
    parts = _parts(N, K, split, each=2)
    if rows <= 16:
        return (QuantTiles(16, 64, 256, 4, 4, parts, paired=1),)
    return (QuantTiles(rows, 64, 128, 4, 4, parts, paired=1, arranged=1),) if rows <= 64 else ()


@functools.cache
def fp8_tiles(rows: int, N: int, K: int, split: bool, paired: bool) -> QuantTiles:
    """The launch for an FP8 matrix without groups and 2 to 64 rows, on a GPU like Hopper.

    It is not timed: the tuner runs one product after another, and a brief one's cost depends on
    where its real predecessor leaves room. These won in whole steps on an H100.
    """
    if rows == 8 and paired:
        return QuantTiles(8, 16, 512, 1, 3, _parts(N, K, split, each=1), paired=1)
    m, tiles_each = max(rows, 16), cdiv(N, 64 * multiprocessors())
    if split and K > LONG_LINE:  # two programs on an SM keep more of it in flight
        stages = {16: 8, 32: 6, 64: 4}[m]
        return QuantTiles(m, 64, 128, 4, stages, _parts(N, K, split, each=2), tma=1)
    if m == 64 and tiles_each > 1:  # shallow enough that an SM holds all its tiles at once
        return QuantTiles(m, 64, 128, 4, 4 if tiles_each == 2 else 3, tma=1)
    return QuantTiles(m, 64, 256, 4, 3, _parts(N, K, split, each=1), tma=1)


def rounds_rows(weight: QuantizedWeight, rows: int, tuner: Tuner) -> bool:
    """Whether a product with so many rows rounds them to FP8, which takes a pass over them."""
    return rows >= FEWEST_ROWS and suits_fp8(weight, tuner)


@checked(packed_matmul_ref, noise=("x", "out"), view=whole_product)
def _packed_product(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    tuner: Tuner,
    relu2: bool,
    split: bool,
    dtype: torch.dtype,
    out: Tensor | None,
) -> Tensor:
    """The product [parts, rows, N] by a kernel that unpacks W as it goes."""
    rows = 1 if len(x) == 1 else max(power_of_2(len(x)), 16)
    target = None if out is None else out[None]
    options = candidates(rows, x.shape[1], weight.format, x.itemsize, split, tuner.deterministic)
    if rows > 64 and x.itemsize == 2 and not tuner.deterministic and is_cramped():
        options += (options[0]._replace(k=64), options[0]._replace(m=64, stages=3))

    bucket: int | None = 8 if 1 < len(x) <= 8 else rows
    paired, aligned = decodes_in_pairs(x, weight), x.data_ptr() % 16 == x.stride(0) % 8 == 0
    if tuner.deterministic:
        bucket = rows
    elif 1 < len(x) <= 64 and aligned and arrives_by_tma(x, weight):
        options, bucket = (fp8_tiles(bucket, *weight.shape, split, paired), *options), None
    elif paired and weight.format != Format.FP8:
        options = paired_candidates(bucket, *weight.shape, weight.format, split) + options
    return tuner.run(
        "packed_matmul",
        tuple(
            map(int, (*weight.shape, *weight.kind, split, relu2, dtype.itemsize, bias is not None))
        ),
        bucket,
        options,
        lambda tiles: multiply(tiles, x, weight, bias, relu2, dtype, target),
    )


def packed_matmul(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    tuner: Tuner,
    *,
    relu2: bool = False,
    relu2_first: bool = False,
    split: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As `matmul`. With `relu2_first` the input is relu²(x), and x may be overwritten."""
    dtype = out.dtype if out is not None else dtype or x.dtype
    if uses_triton(x) and rounds_rows(weight, len(x), tuner) and dtype == x.dtype:
        out = x.new_empty(len(x), weight.shape[0]) if out is None else out
        fp8_product(*round_rows(x, relu2=relu2_first), weight, bias, out, tuner, relu2=relu2)
        return out[None]
    if relu2_first:
        x = activate(x, gated=False)
    if not uses_triton(x):
        product = packed_matmul_ref(x, weight, bias, relu2=relu2)
        return (product.to(dtype) if out is None else out.copy_(product))[None]
    # A head is too large to unpack.
    if len(x) > MOST_PACKED_ROWS and dtype == x.dtype and not tuner.deterministic:
        return matmul(x, unpack(weight, dtype), bias, tuner, relu2=relu2, split=split, out=out)
    return _packed_product(x, weight, bias, tuner, relu2, split, dtype, out)
