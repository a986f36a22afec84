"""The activations of an MLP, for when no matrix product has absorbed them.

relu²(x) = max(x, 0)²,   swiglu([gate, up]) = SiLU(gate) · up
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from plait.layers.kernels.launch import cdiv, chain, launch, silu, tl, triton, uses_triton

BLOCK = 2048


def activate_twin(x: Tensor, *, gated: bool) -> Tensor:
    if gated:
        gate, up = x.chunk(2, 1)
        return F.silu(gate).mul_(up)
    return x.relu_().square_()


@triton.jit
def relu2(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x * x)  # unlike a maximum, this lets a NaN through to be reported


@triton.jit
def _activate(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    chain(PDL)
    if GATED:
        gate = x + row * 2 * WIDTH + column
        value = silu(tl.load(gate, mask=inside).to(tl.float32)) * tl.load(gate + WIDTH, mask=inside).to(tl.float32)
    else:
        value = relu2(tl.load(x + row * WIDTH + column, mask=inside).to(tl.float32))
    tl.store(out + row * WIDTH + column, value, mask=inside)


def activate(x: Tensor, *, gated: bool) -> Tensor:
    """SwiGLU if `gated`, else relu² in place. x is contiguous."""
    if not uses_triton(x):
        return activate_twin(x, gated=gated)
    out = x.new_empty(len(x), x.shape[1] // 2) if gated else x
    rows, width = out.shape
    launch(_activate, (rows * cdiv(width, BLOCK),), x, out, WIDTH=width, GATED=gated, BLOCK=BLOCK)
    return out
