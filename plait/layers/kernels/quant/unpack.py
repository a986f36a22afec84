"""The inner loops of GEMMs with a `QuantizedWeight` matrix, which linears and experts share.

A GPU converts integers to floats slowly, so four-bit codes are never converted. A code is masked
where it lies, or moved to where a float32's lowest exponent bits are, and the word is read as a
float32: a tiny one, mostly subnormal, but exactly the code times a power of two. Subnormals
multiply at full speed. `_lift` evens out the powers.
"""

from __future__ import annotations

from torch import Tensor

from plait.layers.kernels.device_functions import dot
from plait.layers.kernels.launch import INTERPRETED, is_like_hopper, tl, triton
from plait.layers.kernels.quant.format import MIDDLE, Format, QuantizedWeight

FP8, W4A16 = tl.constexpr(Format.FP8.value), tl.constexpr(Format.W4A16.value)
_INTERPRETED = tl.constexpr(INTERPRETED)
_MIDDLE = tl.constexpr(float(MIDDLE))
# A code times its lift is so many of `_UNIT`.
_UNIT, _PER_UNIT = tl.constexpr(2.0**-64), tl.constexpr(2.0**64)


def constants(weight: QuantizedWeight) -> dict[str, int]:
    return {"FORMAT": weight.format.value, "GROUP": weight.group, "K": weight.shape[-1]}


def arrives_by_tma(x: Tensor, weight: QuantizedWeight) -> bool:
    """Whether a product of these may take `described_product`, on this GPU."""
    is_plain_fp8 = weight.format == Format.FP8 and weight.scales is None
    return is_plain_fp8 and x.itemsize == 2 and weight.shape[-1] % 16 == 0 and is_like_hopper()


def columns_per_warp(format: int) -> int:
    """In `hold_lines`, where each thread loads 16 bytes of a line."""
    return 512 if format == Format.FP8 else 1024


@triton.jit
def _tiny(words: tl.tensor, PLACE: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """An integer code times 2⁻¹⁴⁹·16^PLACE, with places 6 and 7 moved to 4 and 5, or an e2m1 code
    times 2⁻¹²⁶.
    """
    if FORMAT == W4A16:
        bits = words & (15 << 4 * PLACE) if PLACE < 6 else (words >> 8) & (15 << 4 * (PLACE - 2))
    else:  # the arithmetic shift leaves the sign in bit 31, and the rest in bits 22 to 24
        bits = ((words << (28 - 4 * PLACE)) >> 6) & -0x7E400000
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _lift(SIZE: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    place = tl.arange(0, SIZE) % 8
    exponents = (
        85 - 4 * (place - place // 6 * 2) if FORMAT == W4A16 else tl.full([SIZE], 62, tl.int32)
    )
    return ((127 + exponents) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _widen(words: tl.tensor) -> tl.tensor:
    """The four e4m3 values of each word, as float32.

    Triton's own conversion spends as long again on moving bytes.
    """
    if _INTERPRETED:
        values: tl.tuple = ()
        for i in tl.static_range(4):
            values += (
                (words >> 8 * i).to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float32),
            )
    else:
        values = tl.inline_asm_elementwise(
            """{
            .reg .b16 low, high, a, b, c, d;
            .reg .b32 ab, cd;
            mov.b32 {low, high}, $4;
            cvt.rn.f16x2.e4m3x2 ab, low;
            cvt.rn.f16x2.e4m3x2 cd, high;
            mov.b32 {a, b}, ab;
            mov.b32 {c, d}, cd;
            cvt.f32.f16 $0, a;
            cvt.f32.f16 $1, b;
            cvt.f32.f16 $2, c;
            cvt.f32.f16 $3, d;
            }""",
            "=f,=f,=f,=f,r",
            [words],
            (tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=True,
            pack=1,
        )
    return values


@triton.jit
def _values(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """float32 [lines, columns]. Joins keep a word's codes in the thread that loaded it."""
    if codes.dtype != tl.int32:
        values = codes.to(tl.float32)
    elif FORMAT == FP8:
        a, b, c, d = _widen(codes)
        values = tl.join(tl.join(a, c), tl.join(b, d)).reshape(codes.shape[0], codes.shape[1] * 4)
    else:
        quarters: tl.tuple = ()
        for place in tl.static_range(4):
            quarters += (tl.join(_tiny(codes, place, FORMAT), _tiny(codes, place + 4, FORMAT)),)
        joined = tl.join(tl.join(quarters[0], quarters[2]), tl.join(quarters[1], quarters[3]))
        values = joined.reshape(codes.shape[0], codes.shape[1] * 8)
    return values


@triton.jit
def load_codes(
    codes: tl.tensor,
    lines: tl.tensor,
    block: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    each: tl.constexpr = codes.dtype.element_ty.primitive_bitwidth // (8 if FORMAT == FP8 else 4)
    place = block * (BLOCK_K // each) + tl.arange(0, BLOCK_K // each)[None, :]
    entries = codes + lines[:, None] * (K // each) + place
    return tl.load(entries, place < K // each, 0.0, eviction_policy="evict_first")


@triton.jit
def load_groups(
    table: tl.tensor,
    lines: tl.tensor,
    block: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """The entry of each `SPAN` columns, which lie within one group."""
    place = (block * (BLOCK_K // SPAN) + tl.arange(0, BLOCK_K // SPAN)[None, :]) // (GROUP // SPAN)
    return tl.load(table + lines[:, None] * (K // GROUP) + place, place < K // GROUP, 0.0)


@triton.jit
def _load_row(
    x: tl.tensor, block: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, EACH: tl.constexpr
) -> tl.tensor:
    """float32 [BLOCK_K], loaded 16 bytes at a time so that each thread gets `EACH` columns in a
    row.
    """
    k = block * BLOCK_K + tl.arange(0, BLOCK_K // EACH)[:, None] * EACH + tl.arange(0, 8)[None, :]
    eights: tl.tuple = ()
    for i in tl.static_range(EACH // 8):
        eights += (tl.load(x + k + 8 * i, k + 8 * i < K, 0.0).to(tl.float32),)
    if EACH == 16:
        row = tl.join(eights[0], eights[1]).permute(0, 2, 1)
    else:
        row = tl.join(tl.join(eights[0], eights[2]), tl.join(eights[1], eights[3])).permute(
            0, 2, 3, 1
        )
    return row.reshape(BLOCK_K)


@triton.jit
def hold_lines(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    lines: tl.tensor,
    first: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """Loads `PIECES` blocks from the `first`, of some lines of W: their codes, scales and zeros."""
    span: tl.constexpr = min(GROUP, 16 if FORMAT == FP8 else 32)
    words = codes.to(tl.pointer_type(tl.int32))
    held: tl.tuple = ()
    for i in tl.static_range(PIECES):
        piece: tl.tuple = (load_codes(words, lines, first + i, K, BLOCK_K, FORMAT),)
        if scales is not None:
            piece += (load_groups(scales, lines, first + i, K, BLOCK_K, GROUP, span),)
        if zeros is not None:
            piece += (load_groups(zeros, lines, first + i, K, BLOCK_K, GROUP, span),)
        held += (piece,)
    return held


@triton.jit
def times_lines(
    x: tl.tensor,
    held: tl.tuple,
    first: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """One row times each of the lines that `hold_lines` gave, without row scales.

    Scales and zeros apply to sums, so a weight costs its unpacking and one multiply-add.
    """
    each: tl.constexpr = 16 if FORMAT == FP8 else 32
    span: tl.constexpr = min(GROUP, each)
    lines: tl.constexpr = held[0][0].shape[0]
    acc = tl.zeros([lines, BLOCK_K // span], tl.float32)
    for i in tl.static_range(len(held)):
        piece = held[i]
        row = _load_row(x, first + i, K, BLOCK_K, each).reshape(1, BLOCK_K // span, span)
        values = _values(piece[0], FORMAT).reshape(lines, BLOCK_K // span, span)
        sums = tl.sum(
            values * (row if FORMAT == FP8 else row * _lift(span, FORMAT)[None, None, :]), 2
        )
        if len(piece) == 3:
            sums -= piece[2].to(tl.float32) * (tl.sum(row, 2) * _UNIT)
        elif FORMAT == W4A16:
            sums -= tl.sum(row, 2) * (_MIDDLE * _UNIT)
        if len(piece) > 1:
            sums *= piece[1].to(tl.float32)
        acc += sums
    return tl.sum(acc, 1) * (1.0 if FORMAT == FP8 else _PER_UNIT)


@triton.jit
def _scaled(
    codes: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    lines: tl.tensor,
    block: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    values = _values(codes, FORMAT)
    BLOCK_K: tl.constexpr = values.shape[1]
    span: tl.constexpr = BLOCK_K // scale.shape[1]
    spans = values.reshape(lines.shape[0], BLOCK_K // span, span)
    factor = scale.to(tl.float32)[:, :, None]
    if FORMAT == FP8:
        spans *= factor
    else:
        spans = spans * _lift(span, FORMAT)[None, None, :] * (factor * _PER_UNIT)
    if zeros is not None:
        spans -= (
            load_groups(zeros, lines, block, K, BLOCK_K, GROUP, span).to(tl.float32)[:, :, None]
            * factor
        )
    elif FORMAT == W4A16:
        spans -= _MIDDLE * factor
    return spans.reshape(lines.shape[0], BLOCK_K)


@triton.jit
def load_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    lines: tl.tensor,
    block: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """float32 [lines, BLOCK_K] of W, without row scales."""
    w = load_codes(codes, lines, block, K, BLOCK_K, FORMAT)
    if scales is None:
        tile = w.to(tl.float32)
    else:
        scale = load_groups(scales, lines, block, K, BLOCK_K, GROUP, min(GROUP, 32))
        tile = _scaled(w, scale, zeros, lines, block, FORMAT, GROUP, K)
    return tile


@triton.jit
def tile_product(
    inputs: tl.tensor,
    real: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    lines: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[lines, rows]: lines of W times the `real` rows that `inputs` point to, over some blocks,
    without row scales.

    W is the left operand, which tensor cores take from registers. The rows are 16-bit, or e4m3 if W
    is too.
    """
    span: tl.constexpr = min(GROUP, 32)
    k = tl.arange(0, BLOCK_K)[:, None]
    acc = tl.zeros([lines.shape[0], inputs.shape[0]], tl.float32)
    # Too narrow for the compiler to fetch ahead, so they are fetched a block early.
    if scales is not None:
        coming = load_groups(scales, lines, first, K, BLOCK_K, GROUP, span)
    for block in range(first, last):
        rows = tl.load(
            inputs[None, :] + block * BLOCK_K + k, real[None, :] & (block * BLOCK_K + k < K), 0.0
        )
        w = load_codes(codes, lines, block, K, BLOCK_K, FORMAT)
        if scales is not None:
            tile = _scaled(w, coming, zeros, lines, block, FORMAT, GROUP, K)
            coming = load_groups(scales, lines, block + 1, K, BLOCK_K, GROUP, span)
            acc = dot(tile.to(rows.dtype), rows, acc)
        elif rows.dtype == w.dtype:
            acc = tl.dot(w, rows, acc)
        else:
            acc = dot(w.to(tl.float32).to(rows.dtype), rows, acc)
    return acc


@triton.jit
def described_product(
    inputs: tl.tensor,
    real: tl.tensor,
    x_tiles: tl.tensor,
    top: tl.tensor,
    w_tiles: tl.tensor,
    edge: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.constexpr,
) -> tl.tensor:
    """As `tile_product`, for the lines from `edge` on of an FP8 matrix that arrives by TMA.

    Triton's own copy would fetch its codes only 8 bytes at a time. With `x_tiles`, the rows from
    `top` on arrive by TMA too.
    """
    depth: tl.constexpr = w_tiles.block_shape[1]
    k = tl.arange(0, depth)[:, None]
    height: tl.constexpr = w_tiles.block_shape[0]
    acc = tl.zeros([height, inputs.shape[0]], tl.float32)
    for block in range(first, last):
        at = block * depth
        if x_tiles is None:
            rows = tl.load(inputs[None, :] + at + k, real[None, :] & (at + k < K), 0.0)
        else:
            rows = x_tiles.load([top, at]).T
        acc = dot(w_tiles.load([edge, at]).to(tl.float32).to(rows.dtype), rows, acc)
    return acc
