"""A quantized matrix as the GPU holds it, whichever checkpoint format it came from.

W[n, k] = (code[n, k] − zero[n, k // group]) · scale[n, k // group] · row_scale[n]

Four-bit codes lie eight to an int32, the first in the lowest bits. Experts add a leading dimension
to everything.
"""

from __future__ import annotations

import dataclasses
import enum
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

log = logging.getLogger(__name__)

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
WORD = 8  # four-bit codes in an int32, and so the least width of a group or of a rank's columns
MIDDLE = 8  # the zero of symmetric int4 codes
LARGEST_GROUP = 128
NVFP4_GROUP = 16
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # a code's fourth bit is its sign


class Format(enum.IntEnum):
    """What a matrix's codes are."""

    FP8 = 0  # e4m3
    W4A16 = 1  # integers from 0 to 15
    NVFP4 = 2  # e2m1, with e4m3 scales


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix of codes, with the scales and zero points that give them their values.

    A missing scale is 1. Missing zeros are `MIDDLE` for integer codes, and 0 for the others.
    """

    format: Format
    codes: Tensor  # e4m3 [N, K], or int32 [N, K / 8]
    scales: Tensor | None = None  # [N, groups]
    zeros: Tensor | None = None  # uint8 [N, groups]
    row_scales: Tensor | None = None  # float32 [N, 1]
    group: int = LARGEST_GROUP  # once through `columns`, a power of two that divides K

    @property
    def shape(self) -> tuple[int, ...]:
        return (
            *self.codes.shape[:-1],
            self.codes.shape[-1] * (1 if self.format == Format.FP8 else WORD),
        )

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.codes, self.scales, self.zeros, self.row_scales

    @property
    def arguments(self) -> dict[str, Tensor | None]:
        """The tensors, by the names that kernels give them."""
        return dict(zip(("codes", "scales", "zeros", "row_scales"), self.tensors, strict=True))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)

    @property
    def kind(self) -> tuple[int, ...]:
        """What a kernel is compiled for, besides the shape."""
        return (
            self.format.value,
            self.group,
            0 if self.scales is None else self.scales.itemsize,
            self.zeros is not None,
        )

    def numel(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: int | slice | None) -> QuantizedWeight:
        return self._each(lambda tensor: tensor[index])

    def columns(self, kept: range) -> QuantizedWeight:
        """Some of the inputs.

        Groups that the cut would break become smaller ones with the same scale.
        """
        group = math.gcd(self.group, kept.start, kept.stop, LARGEST_GROUP)
        assert group >= WORD
        step = 1 if self.format == Format.FP8 else WORD
        codes = self.codes[..., kept.start // step : kept.stop // step].contiguous()
        owners = torch.arange(kept.start, kept.stop, group, device=codes.device) // self.group

        def regroup(table: Tensor | None) -> Tensor | None:
            if table is None:
                return None
            # torch cannot index e4m3 everywhere.
            as_bytes = table.contiguous()[..., None].view(torch.uint8)
            return as_bytes[..., owners, :].contiguous().view(table.dtype)[..., 0]

        return QuantizedWeight(
            self.format, codes, regroup(self.scales), regroup(self.zeros), self.row_scales, group
        )

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.format == Format.FP8:
            values = self.codes.float()
        elif self.format == Format.W4A16:
            values = split_words(self.codes).float() - (
                MIDDLE if self.zeros is None else self._spread(self.zeros)
            )
        else:
            magnitudes = torch.tensor(_E2M1, device=self.codes.device)
            values = torch.cat([magnitudes, -magnitudes])[split_words(self.codes)]
        if self.scales is not None:
            values *= self._spread(self.scales)
        if self.row_scales is not None:
            values *= self.row_scales
        return values.to(dtype)

    def _spread(self, of_groups: Tensor) -> Tensor:
        return of_groups.float().repeat_interleave(self.group, -1)[..., : self.shape[-1]]

    def _each(self, change: Callable[[Tensor], Tensor]) -> QuantizedWeight:
        codes, scales, zeros, row_scales = self.tensors
        rest = (
            None if tensor is None else change(tensor) for tensor in (scales, zeros, row_scales)
        )
        return QuantizedWeight(self.format, change(codes), *rest, group=self.group)  # type: ignore[arg-type, misc]


Matrix = Tensor | QuantizedWeight


def dequantized(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """A quantized matrix's values in `dtype`, or a plain one as it is."""
    return matrix.dequantize(dtype) if isinstance(matrix, QuantizedWeight) else matrix


def split_words(words: Tensor) -> Tensor:
    """int32 [..., n] to its codes [..., 8n]."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).flatten(-2)


def join_words(codes: Tensor) -> Tensor:
    """The inverse of `split_words`."""
    codes = codes.to(torch.uint8)
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)


def join(parts: Sequence[Matrix], dtype: torch.dtype) -> Matrix:
    """Joins along the first dimension.

    Parts of different formats cannot share a kernel, so they become `dtype`.
    """
    if len(parts) == 1:
        return parts[0]
    packed = [part for part in parts if isinstance(part, QuantizedWeight)]
    kinds = {
        (part.format, part.group, None if part.scales is None else part.scales.dtype)
        for part in packed
    }
    if len(packed) < len(parts) or len(kinds) > 1:
        if packed:
            log.warning(
                "Dequantizing %d matrices (%s weights) that share a GEMM with ones of another "
                "format: they will take more memory and time",
                len(packed),
                f"{sum(part.numel() for part in packed):,}",
            )
        return concatenate([dequantized(part, dtype) for part in parts])
    if any(part.zeros is not None for part in packed):
        packed = [_with_zeros(part) for part in packed]
    joined = (
        None if same[0] is None else concatenate(same)
        for same in zip(*(p.tensors for p in packed), strict=True)
    )
    return QuantizedWeight(packed[0].format, *joined, group=packed[0].group)  # type: ignore[arg-type, misc]


def _with_zeros(part: QuantizedWeight) -> QuantizedWeight:
    if part.zeros is not None or part.scales is None:
        return part
    return dataclasses.replace(part, zeros=torch.full_like(part.scales, MIDDLE, dtype=torch.uint8))


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """By copies, which unlike torch.cat cost nothing on the meta device."""
    sizes = [len(part) for part in parts]
    joined = torch.empty(
        sum(sizes), *parts[0].shape[1:], dtype=parts[0].dtype, device=parts[0].device
    )
    for place, part in zip(joined.split(sizes), parts, strict=True):
        place.copy_(part)
    return joined


def pack(weight: Tensor, format: Format) -> QuantizedWeight:
    """Rounds to the nearest code, with scales from the largest magnitude. K is a multiple of 16."""
    weight = weight.float()
    if format == Format.FP8:
        row_scales = _scale_of(weight, E4M3_MAX)
        return QuantizedWeight(format, _to_e4m3(weight / row_scales), row_scales=row_scales)
    if format == Format.W4A16:
        groups = weight.unflatten(-1, (-1, math.gcd(weight.shape[-1], LARGEST_GROUP)))
        scales = _scale_of(groups, 7.5).bfloat16()
        codes = (groups / scales).round_().add_(MIDDLE).clamp_(0, 15)
        return QuantizedWeight(
            format, join_words(codes.flatten(-2)), scales[..., 0], group=groups.shape[-1]
        )
    row_scales = _scale_of(weight, _E2M1[-1] * E4M3_MAX)
    groups = (weight / row_scales).unflatten(-1, (-1, NVFP4_GROUP))
    scales = _to_e4m3(_scale_of(groups, _E2M1[-1]))
    magnitudes = torch.tensor(_E2M1, device=weight.device)
    sizes = groups.abs() / F.threshold(scales.float(), 0, 1)
    codes = torch.bucketize(sizes, (magnitudes[1:] + magnitudes[:-1]) / 2, out_int32=True).add_(
        groups < 0, alpha=8
    )
    return QuantizedWeight(
        format, join_words(codes.flatten(-2)), scales[..., 0], None, row_scales, NVFP4_GROUP
    )


def packed_bytes(format: Format, rows: int, columns: int) -> int:
    """The size of what `pack` returns."""
    if format == Format.FP8:
        return rows * (columns + 4)
    if format == Format.W4A16:
        return rows * (columns // 2 + 2 * columns // math.gcd(columns, LARGEST_GROUP))
    return rows * (columns // 2 + columns // NVFP4_GROUP + 4)


def _scale_of(values: Tensor, largest_code: float) -> Tensor:
    return (values.abs().amax(-1, keepdim=True) / largest_code).clamp_(min=1e-30)


def _to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)
