"""Sums each row's experts, for a latent MoE, which projects the sum before the residual stream sees it.

out = Σ parts[rank], in float32 and in order of rank
"""

from __future__ import annotations

from torch import Tensor

from plait.layers.kernels.launch import cdiv, chain, launch, tl, triton, uses_triton

_BLOCK = 512


def sum_experts_twin(parts: Tensor) -> Tensor:
    total = parts[0].float()
    for part in parts[1:]:
        total = total + part
    return total.to(parts.dtype)


@triton.jit
def _sum_kernel(
    parts: tl.tensor, out: tl.tensor, PARTS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    chain(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(PARTS):
        total += tl.load(parts + (rank * rows + row) * SIZE + columns, columns < SIZE, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + columns, total, columns < SIZE)


def sum_experts(parts: Tensor) -> Tensor:
    """[top_k, rows, size] to [rows, size]."""
    if not uses_triton(parts):
        return sum_experts_twin(parts)
    assert parts.is_contiguous()
    count, rows, size = parts.shape
    out = parts.new_empty(rows, size)
    launch(_sum_kernel, (rows, cdiv(size, _BLOCK)), parts, out, PARTS=count, SIZE=size, BLOCK=_BLOCK, num_warps=2)
    return out
