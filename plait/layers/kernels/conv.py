"""The causal depthwise convolution, with its history kept in a ring.

out[t] = SiLU(bias + Σ_k weight[k] · x[t − (K − 1) + k]),   x = 0 before position 0

A slot's window holds input t in row t mod its length. It is long enough for a step's new inputs to lie beside the
K − 1 before them, so a rejected draft needs no undoing.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.layers.forward_batch import ForwardBatch
from plait.layers.kernels.launch import cdiv, chain, launch, power_of_2, silu, tl, triton, uses_triton
from plait.layers.kernels.records import CACHED, RECORD, ROW, SLOT, SOURCE, STOPS, TOKENS, find_tile, read_stop


def window_length(taps: int, decode_width: int) -> int:
    return power_of_2(taps - 1 + decode_width)


def causal_conv_twin(x: Tensor, weight: Tensor, bias: Tensor, windows: Tensor, batch: ForwardBatch) -> Tensor:
    taps, ring = len(weight), windows.shape[1]
    wide = torch.promote_types(x.dtype, torch.float32)
    out = x.new_zeros(x.shape)

    def convolve(inputs: Tensor) -> Tensor:  # [..., taps - 1 + tokens, channels]
        inputs, tokens = inputs.to(wide), inputs.shape[-2] - taps + 1
        total = bias.to(wide)
        for k in range(taps):
            total = torch.addcmul(total, weight[k], inputs[..., k : k + tokens, :])
        return F.silu(total).to(x.dtype)

    if batch.decodes.real:
        s = batch.decodes.columns
        step = torch.arange(batch.decode_width, device=x.device)
        new, rows = step < s["tokens"], s["row"] + step
        windows[s["slot"].expand_as(new)[new], (s["cached"] + step)[new] % ring] = x[rows[new]]
        position = s["cached"] + torch.arange(1 - taps, batch.decode_width, device=x.device)
        inputs = torch.where(position[..., None] >= 0, windows[s["slot"], position % ring], 0)
        out[rows[new]] = convolve(inputs)[new]
    before = torch.arange(1 - taps, 0, device=x.device)
    for r, stops in batch.extends.real:
        history = torch.where((r.cached + before >= 0)[:, None], windows[r.source, (r.cached + before) % ring], 0)
        inputs = torch.cat([history, x[r.row : r.row + r.tokens]])
        out[r.row : r.row + r.tokens] = convolve(inputs)
        for position, slot in stops:
            windows[slot, (position + before) % ring] = inputs[position - r.cached :][: taps - 1]
    return out


@triton.jit
def _inputs(x, x_stride, window, cached, i, mask, CHANNELS: tl.constexpr, RING: tl.constexpr):
    """The inputs at offsets i from the sequence's first new token: rows of x, or of the window when i < 0."""
    new = tl.load(x + i.to(tl.int64) * x_stride, mask=mask & (i >= 0), other=0)
    old = tl.load(window + ((cached + i) & (RING - 1)) * CHANNELS, mask=mask & (i < 0) & (cached + i >= 0), other=0)
    return tl.where(i >= 0, new, old)


@triton.jit(do_not_specialize=["sequences"])
def _conv(
    x, weight, bias, windows, out, table, sequences, x_stride, slot_stride,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr, DECODE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, REPEAT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    if DECODE:
        s, tile = tl.program_id(0) // blocks, 0
    else:
        s, tile = find_tile(table, sequences, tl.program_id(0) // blocks, ROW, BLOCK_T * REPEAT, 1)
    record = table + s * RECORD
    row, tokens, cached = tl.load(record + ROW).to(tl.int64), tl.load(record + TOKENS), tl.load(record + CACHED)
    channel = (tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    inside = channel < CHANNELS
    window = windows + tl.load(record + SOURCE).to(tl.int64) * slot_stride + channel
    x += row * x_stride + channel
    offset = tl.load(bias + channel, mask=inside, other=0).to(tl.float32)
    taps = ()
    for k in tl.static_range(TAPS):
        taps += (tl.load(weight + k * CHANNELS + channel, mask=inside, other=0).to(tl.float32),)
    chain(PDL)
    first = tile * BLOCK_T * REPEAT
    if (first < 0) | (first >= tokens):
        return

    for start in range(first, tl.minimum(first + BLOCK_T * REPEAT, tokens), BLOCK_T):
        i = (start + tl.arange(0, BLOCK_T))[:, None]
        mask = inside & (i < tokens)
        total = tl.broadcast_to(offset, [BLOCK_T, BLOCK_C])
        if start < TAPS - 1:
            for k in tl.static_range(TAPS):
                total += taps[k] * _inputs(x, x_stride, window, cached, i + k + 1 - TAPS, mask, CHANNELS, RING)
        else:
            for k in tl.static_range(TAPS):
                total += taps[k] * tl.load(x + (i + k + 1 - TAPS).to(tl.int64) * x_stride, mask=mask, other=0)
        tl.store(out + (row + i) * CHANNELS + channel, silu(total), mask=mask)

    if DECODE:
        i = tl.arange(0, BLOCK_T)[:, None]
        mask = inside & (i < tokens)
        target = windows + tl.load(record + SLOT).to(tl.int64) * slot_stride + channel
        tl.store(target + ((cached + i) & (RING - 1)) * CHANNELS, tl.load(x + i * x_stride, mask=mask), mask=mask)
    elif tile == 0:  # only this program reads the old window, so it alone may replace it
        for stop in range(tl.load(record + STOPS)):
            position, slot = read_stop(record, stop)
            back = tl.arange(0, RING)[:, None]
            kept, last = inside & (back < TAPS - 1), position - 1 - back
            values = _inputs(x, x_stride, window, cached, last - cached, kept, CHANNELS, RING)
            tl.debug_barrier()
            tl.store(windows + slot * slot_stride + channel + (last & (RING - 1)) * CHANNELS, values, mask=kept)


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor, windows: Tensor, batch: ForwardBatch) -> Tensor:
    """x [rows, channels] may be some columns of a wider tensor; weight is [taps, channels]."""
    if not uses_triton(x):
        return causal_conv_twin(x, weight, bias, windows, batch)
    out = x.new_empty(x.shape)
    taps, channels = weight.shape

    def run(table: Tensor, tiles: int, *, block_c: int, **options: int) -> None:
        launch(
            _conv, (tiles * cdiv(channels, block_c),), x, weight, bias, windows, out, table, len(table),
            x.stride(0), windows.stride(0), CHANNELS=channels, TAPS=taps, RING=windows.shape[1], BLOCK_C=block_c,
            **options,
        )  # fmt: skip

    if decodes := len(batch.decodes):
        width = power_of_2(batch.decode_width)
        run(batch.decodes.table, decodes, block_c=512, DECODE=True, BLOCK_T=width, REPEAT=1, num_warps=2)
    if extends := len(batch.extends):
        repeat = max(2, cdiv(taps, 16))
        tiles = batch.rows // (16 * repeat) + extends
        run(batch.extends.table, tiles, block_c=256, DECODE=False, BLOCK_T=16, REPEAT=repeat, num_warps=4)
    return out
