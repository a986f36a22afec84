"""Mamba-2's output norm: the gate comes first, and each group of channels is normalised alone.

g = y · SiLU(z),   out = weight · g / √(mean over the group (g²) + ε)
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.layers.kernels.launch import chain, launch, power_of_2, silu, tl, triton, uses_triton


def gated_norm_twin(y: Tensor, z: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    wide = torch.promote_types(y.dtype, torch.float32)
    gated = (y.to(wide) * F.silu(z.to(wide))).unflatten(1, (groups, -1))
    return (F.rms_norm(gated, gated.shape[-1:], eps=eps).flatten(1) * weight).to(y.dtype)


@triton.jit
def _gated_norm(
    y, z, weight, out, z_stride, eps, GROUPS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    row, group = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(0) % GROUPS
    inside = tl.arange(0, BLOCK) < SIZE
    channel = group * SIZE + tl.arange(0, BLOCK)
    scale = tl.load(weight + channel, mask=inside, other=0).to(tl.float32)
    chain(PDL)
    at = row * GROUPS * SIZE + channel
    gated = tl.load(y + at, mask=inside, other=0).to(tl.float32)
    gated *= silu(tl.load(z + row * z_stride + channel, mask=inside, other=0).to(tl.float32))
    tl.store(out + at, gated * tl.rsqrt(tl.sum(gated * gated) / SIZE + eps) * scale, mask=inside)


def gated_norm(y: Tensor, z: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    """y is contiguous; z may be some columns of a wider tensor."""
    if not uses_triton(y):
        return gated_norm_twin(y, z, weight, groups, eps)
    out, size = torch.empty_like(y), y.shape[1] // groups
    block = power_of_2(size)
    launch(
        _gated_norm, (len(y) * groups,), y, z, weight, out, z.stride(0), eps,
        GROUPS=groups, SIZE=size, BLOCK=block, num_warps=min(max(block // 512, 1), 16),
    )  # fmt: skip
    return out
