"""Products with a `QuantizedWeight` that decode two codes at a time, straight into bfloat16.

A pair is an int32 that holds two bfloat16 values. Masks move two codes of a word into a pair's low
exponent and mantissa bits, and one packed multiplication scales both. That is 2 to 2.5 instructions
for a weight, where the float32 route of unpack.py takes up to 6.

Tensor cores want the columns of W dealt out among four threads, and a thread has loaded a run of
them. But a sum does not depend on the order of its terms. So each weight stays in the thread that
loaded it, and the columns of x are put in the order that results (`arrange`). Were `_deal` to guess
the compiler's layout wrongly, the product would be slower but still right.
"""

from __future__ import annotations

import torch
from torch import Tensor

from plait.integers import cdiv
from plait.layers.kernels.device_functions import COMPILED, dot
from plait.layers.kernels.gemm.dense import follow
from plait.layers.kernels.launch import is_like_hopper, launch, tl, triton
from plait.layers.kernels.quant.format import NVFP4_GROUP, Format, Matrix, QuantizedWeight
from plait.layers.kernels.quant.unpack import FP8, W4A16, load_codes, load_groups

NVFP4 = tl.constexpr(Format.NVFP4.value)

# An e2m1 code is decoded to 2⁻¹²⁶ of its value. 2¹¹⁸ is the most that an e4m3 scale can take on.
_NVFP4_LIFT = tl.constexpr(2.0**118)
NVFP4_REST = tl.constexpr(2.0**8)
"""What a sum of decoded NVFP4 weights has yet to be multiplied by."""

_ARRANGED_AT_ONCE = 1024


def suits_pairs(weight: Matrix) -> bool:
    """Whether every scale is exact in bfloat16, and there are no zero points."""
    if not isinstance(weight, QuantizedWeight) or weight.zeros is not None:
        return False
    if weight.scales is None:
        return weight.format == Format.FP8
    if weight.format == Format.NVFP4:
        return weight.group == NVFP4_GROUP
    return weight.format == Format.W4A16 and weight.scales.dtype == torch.bfloat16


def decodes_in_pairs(x: Tensor, weight: Matrix) -> bool:
    """Whether a product of these may take the paired kernels, on this GPU."""
    return x.dtype == torch.bfloat16 and suits_pairs(weight) and is_like_hopper()


def columns_per_thread(format: int, depth: int) -> int:
    """The run of a line that a thread loads at once: 16 bytes, if the tile is deep enough."""
    return min(depth // 4, 16 if format == Format.FP8 else 32)


@triton.jit
def _floats(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For the interpreter, whose own bfloat16 is wrong."""
    low, high = pairs << 16, pairs & -0x10000
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


@triton.jit
def _pair(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two float32 values, each rounded to the nearest bfloat16."""
    if COMPILED:
        pairs = tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [low, high], tl.int32, True, 1
        )
    else:
        a, b = low.to(tl.int32, bitcast=True), high.to(tl.int32, bitcast=True)
        a, b = a + 0x7FFF + (a >> 16 & 1), b + 0x7FFF + (b >> 16 & 1)
        pairs = a >> 16 & 0xFFFF | b & -0x10000
    return pairs


@triton.jit
def _times(pairs: tl.tensor, factors: tl.tensor) -> tl.tensor:
    if COMPILED:  # as a·b − 0, since only the multiply-add exists before sm_90
        code: tl.constexpr = "{.reg .b32 c; mov.b32 c, 0x80008000; fma.rn.bf16x2 $0, $1, $2, c;}"
        result = tl.inline_asm_elementwise(code, "=r,r,r", [pairs, factors], tl.int32, True, 1)
    else:
        a, b = _floats(pairs), _floats(factors)
        result = _pair(a[0] * b[0], a[1] * b[1])
    return result


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    """The values of each pair, along a new last dimension."""
    if COMPILED:
        low = tl.inline_asm_elementwise(
            "{.reg .b16 other; mov.b32 {$0, other}, $1;}", "=h,r", [pairs], tl.bfloat16, True, 1
        )
        high = tl.inline_asm_elementwise(
            "{.reg .b16 other; mov.b32 {other, $0}, $1;}", "=h,r", [pairs], tl.bfloat16, True, 1
        )
    else:
        low, high = _floats(pairs)
    return tl.join(low, high)


@triton.jit
def _e4m3_pair(words: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """Codes 2·PLACE and 2·PLACE + 1. The code for NaN is read as 480."""
    if COMPILED:  # widens each byte to 16 bits, with its sign
        code: tl.constexpr = "prmt.b32 $0, $1, 0, " + ("0xb3a2;" if PLACE else "0x9180;")
        wide = tl.inline_asm_elementwise(code, "=r,r", [words], tl.int32, True, 1)
    else:
        both = words >> 16 * PLACE
        wide = both << 24 >> 24 & 0xFFFF | both << 16 >> 24 << 16
    tiny = (wide << 4) & -0x780F7810  # 0x87F087F0 keeps the signs, and bits 4 to 10
    return _times(tiny, tl.full(words.shape, 0x7B807B80, tl.int32))  # by 2¹²⁰


@triton.jit
def _int4_pair(words: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """Codes PLACE and PLACE + 4, less 8. In the mantissa of 128, a code adds itself to it."""
    if COMPILED:
        pairs = tl.inline_asm_elementwise(
            """{
            .reg .b32 sum, one, less_136;
            lop3.b32 sum, $1, 0x000f000f, 0x43004300, 0xea;
            mov.b32 one, 0x3f803f80;
            mov.b32 less_136, 0xc308c308;
            fma.rn.bf16x2 $0, sum, one, less_136;
            }""",
            "=r,r",
            [words >> 4 * PLACE],
            tl.int32,
            True,
            1,
        )
    else:
        low, high = _floats(words >> 4 * PLACE & 0x000F000F | 0x43004300)
        pairs = _pair(low - 136, high - 136)
    return pairs


@triton.jit
def _e2m1_pair(words: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """Codes PLACE and PLACE + 4, times 2⁻¹²⁶.

    One multiplication copies a code to bits 6 and 12, and 0x81C0 keeps the magnitude of the first
    copy and the sign of the second.
    """
    codes = (words >> PLACE // 2 * 8) & (0x000F000F << PLACE % 2 * 4)
    return codes * (0x1040 >> PLACE % 2 * 4) & -0x7E3F7E40


@triton.jit
def _deal(tile: tl.tensor, EACH: tl.constexpr, HAND: tl.constexpr) -> tl.tensor:
    """Interleaves every four runs of EACH columns, HAND columns at a time."""
    lines: tl.constexpr = tile.shape[0]
    columns: tl.constexpr = tile.shape[1]
    runs = tile.reshape(lines, columns // (4 * EACH), 4, EACH // HAND, HAND)
    return runs.permute(0, 1, 3, 2, 4).reshape(lines, columns)


@triton.jit
def arrange(
    rows: tl.tensor, FORMAT: tl.constexpr, EACH: tl.constexpr, HAND: tl.constexpr
) -> tl.tensor:
    """A tile of x, with its columns in the order of `decode`."""
    if FORMAT != FP8:
        words = rows.reshape(rows.shape[0], rows.shape[1] // 8, 2, 4)
        rows = words.permute(0, 1, 3, 2).reshape(rows.shape[0], rows.shape[1])
    return _deal(rows, EACH, HAND)


@triton.jit
def decode(
    words: tl.tensor,
    scales: tl.tensor,
    FORMAT: tl.constexpr,
    EACH: tl.constexpr,
    HAND: tl.constexpr,
) -> tl.tensor:
    """bfloat16 [lines, columns] of W, without row scales or `NVFP4_REST`.

    `scales` is [lines, groups], and None for FP8. A thread has loaded EACH columns in a row, and
    the tensor cores take HAND neighbouring ones from it.
    """
    lines: tl.constexpr = words.shape[0]
    width: tl.constexpr = words.shape[1]
    if FORMAT == FP8:
        pairs = tl.join(_e4m3_pair(words, 0), _e4m3_pair(words, 1))
        tile = _halves(pairs).reshape(lines, width * 4)
    else:
        groups: tl.constexpr = scales.shape[1]
        scale = scales.to(tl.float32) * (1.0 if FORMAT == W4A16 else _NVFP4_LIFT)
        factors = _pair(scale, scale)[:, :, None].broadcast_to(lines, groups, width // groups)
        four: tl.tuple = ()
        for place in tl.static_range(4):
            codes = _int4_pair(words, place) if FORMAT == W4A16 else _e2m1_pair(words, place)
            four += (_times(codes, factors.reshape(lines, width)),)
        pairs = tl.join(tl.join(four[0], four[2]), tl.join(four[1], four[3]))
        tile = _halves(pairs).reshape(lines, width * 8)
    return _deal(tile, EACH, HAND)


@triton.jit
def _arrange_rows(
    x: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    PADDED: tl.constexpr,
    FORMAT: tl.constexpr,
    EACH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    follow(PDL)  # a product that started earlier would crowd onto the first SMs to fall idle
    piece = tl.load(x + row * K + k, k < K, 0.0)
    tl.store(out + row * PADDED + k, arrange(piece, FORMAT, EACH, 2), k < PADDED)


def arrange_rows(x: Tensor, format: Format, each: int) -> Tensor:
    """`arrange` as a pass of its own, which pays where many rows meet each tile of W.

    Zeros pad the rows to a multiple of 4·`each`.
    """
    rows, K = x.shape
    out = x.new_empty(rows, cdiv(K, 4 * each) * 4 * each)
    launch(
        _arrange_rows,
        (rows, cdiv(K, _ARRANGED_AT_ONCE)),
        x=x,
        out=out,
        K=K,
        PADDED=out.shape[1],
        FORMAT=format.value,
        EACH=each,
        BLOCK=_ARRANGED_AT_ONCE,
    )
    return out


@triton.jit
def paired_product(
    inputs: tl.tensor,
    real: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    lines: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    X_WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EACH: tl.constexpr,
    ARRANGED: tl.constexpr,
) -> tl.tensor:
    """As `tile_product`. ARRANGED rows are those of `arrange_rows`."""
    height: tl.constexpr = inputs.shape[0]
    span: tl.constexpr = min(GROUP, BLOCK_K)
    # Whether scales are fetched a block early by hand, rather than by the compiler.
    early: tl.constexpr = FORMAT == W4A16 or (FORMAT == NVFP4 and height >= 32)
    # Eight rows go to the older instruction, whose layout follows the narrowest load before it.
    hand: tl.constexpr = 2 if height > 8 or ARRANGED else (4 if FORMAT == FP8 or early else 8)

    k, words = tl.arange(0, BLOCK_K)[None, :], codes.to(tl.pointer_type(tl.int32))
    acc = tl.zeros([lines.shape[0], height], tl.float32)
    if early:
        coming = load_groups(scales, lines, first, K, BLOCK_K, GROUP, span)
    for block in range(first, last):
        at = block * BLOCK_K + k
        rows = tl.load(inputs[:, None] + at, real[:, None] & (at < X_WIDTH), 0.0)
        if not ARRANGED:
            rows = arrange(rows, FORMAT, EACH, hand)
        w = load_codes(words, lines, block, K, BLOCK_K, FORMAT)
        if FORMAT == FP8:
            tile = decode(w, None, FORMAT, EACH, hand)
        elif early:
            tile = decode(w, coming, FORMAT, EACH, hand)
            coming = load_groups(scales, lines, block + 1, K, BLOCK_K, GROUP, span)
        else:
            scale = load_groups(scales, lines, block, K, BLOCK_K, GROUP, span)
            tile = decode(w, scale, FORMAT, EACH, hand)
        acc = dot(tile.to(rows.dtype), rows.T, acc)
    return acc * NVFP4_REST if FORMAT == NVFP4 else acc
