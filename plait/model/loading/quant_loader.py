"""The loader of quantized matrices: a checkpoint's own, or those that --quantization rounds."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from plait.errors import PlaitError
from plait.layers.kernels.launch import INTERPRETED
from plait.layers.kernels.quant.format import (
    LARGEST_GROUP,
    NVFP4_GROUP,
    WORD,
    Format,
    Matrix,
    QuantizedWeight,
    join,
    pack,
    packed_bytes,
)
from plait.layers.loader import Loader
from plait.model.loading.device import check_formats
from plait.model.loading.index import Stored
from plait.model.loading.loaders import MetaLoader
from plait.model.loading.quant_config import QuantConfig
from plait.model.loading.quant_layouts import LayoutReader, Reading, Rows
from plait.options import EngineOptions

log = logging.getLogger(__name__)

_UNUSED = (
    "activation_scale",
    "input_global_scale",
    "input_scale",
    "input_zero_point",
    "k_zero_point",
    "q_scale",
    "v_zero_point",
    "weight_shape",
)
_PACKED_AT_ONCE = 1 << 26  # weights, which bounds the scratch memory of rounding
# The part of a name that differs between the matrices that layers join into one GEMM.
_JOINED = re.compile(
    r"(?<=\.experts\.)\d+"
    r"|(?<=\.)([qkv]|gate|up)(?=_proj\.weight$)"
    r"|(?<=\.in_proj_)(qkv|z)(?=\.weight$)"
)


def is_activation_scale(name: str) -> bool:
    return name.rpartition(".")[2] in _UNUSED


def without_activation_scales(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Where plait rounds activations, it scales each row as it comes."""
    return {name: tensor for name, tensor in stored.items() if not is_activation_scale(name)}


def skip_unused_kv_scales(survey: MetaLoader) -> None:
    """Lets a model leave KV scales unread, as it does unless its KV cache is FP8."""
    if count := survey.excuse((".k_scale", ".v_scale")):
        log.info("Skipping the checkpoint's %d FP8 KV scales: KV is in the model's dtype", count)


def choose_quantization(
    options: EngineOptions, settings: QuantConfig | None, device: torch.device
) -> Callable[[Loader, Mapping[str, Stored] | None], Loader]:
    """What to put between a loader, with its stored tensors, and the layers."""
    target = Format[options.quantization.upper()] if options.quantization else None
    if settings is not None and options.load_format == "dummy":
        settings = None
        if target is None:
            log.info(
                "Random weights are not quantized as the config says: --quantization chooses "
                "their format"
            )
    elif settings is not None:
        flag = f", so --quantization {options.quantization} changes nothing"
        log.info(
            "The checkpoint was quantized by %s%s; it %s",
            settings.producer,
            "" if target is None else flag,
            "stays packed" if device.type == "cuda" else "is dequantized for the CPU",
        )
        target = None
    elif target not in (None, Format.FP8) and options.load_format != "dummy":
        raise PlaitError(
            f"--quantization {options.quantization} is only for --load-format dummy: four bits "
            "need calibration, which `plait quantize` does"
        )
    if settings is None and target is None:
        return lambda loader, stored: loader
    return lambda loader, stored: QuantizedLoader(loader, device, target, stored, settings)


class QuantizedLoader(Loader):
    """A wrapper that gives `inner`'s matrices packed for a GPU, and dequantized for a CPU.

    `stored` and `settings` describe a quantized checkpoint. `target` is the format that plain
    matrices are rounded to.
    """

    def __init__(
        self,
        inner: Loader,
        device: torch.device,
        target: Format | None,
        stored: Mapping[str, Stored] | None = None,
        settings: QuantConfig | None = None,
    ) -> None:
        super().__init__(inner.runtime)
        self._inner, self._device, self._target = inner, device, target
        self._survey = inner if isinstance(inner, MetaLoader) else None
        self._stored = stored if stored and settings else {}
        self._layouts = LayoutReader(inner, self._stored, settings or QuantConfig(""))
        # In a survey, for each joined GEMM: its parts' kinds, and the bytes that packing saves.
        self._products: dict[str, tuple[set[object], int]] = {}

    def has(self, name: str) -> bool:
        return self._inner.has(name) or self._layouts.is_quantized(name)

    def grow(self, size: int) -> None:
        self._inner.grow(size)

    def tensor(self, name: str, shape: tuple[int, ...], **options: Any) -> Tensor:
        """Some producers quantize a router or a gate too, which layers want as plain numbers."""
        if len(shape) != 2 or not self._layouts.is_quantized(name):
            return self._inner.tensor(name, shape, **options)
        dtype = options.get("dtype") or self.runtime.dtype
        plain = self._matrix(name, shape, options.get("keep"), options.get("dim", 0), dtype)
        assert isinstance(plain, Tensor)
        return plain

    def matrix(
        self,
        name: str,
        shape: tuple[int, ...],
        *,
        keep: Rows = None,
        dim: int = 0,
        convert: bool = True,
    ) -> Matrix:
        rounds = self._target is not None and convert and shape[-1] % NVFP4_GROUP == 0
        if rounds or self._layouts.is_quantized(name):
            return self._matrix(name, shape, keep, dim)
        if keep != []:
            self._weigh_product(name, None, 0)
        return self._inner.tensor(name, shape, keep=keep, dim=dim)

    def kv_scales(self, name: str) -> Tensor | None:
        # As compressed-tensors names them, and as ModelOpt does.
        for pattern in ("{0}.{1}_scale", "{0}.{1}_proj.{1}_scale"):
            names = [pattern.format(name, part) for part in "kv"]
            # If it has only one, asking for both makes the survey name the other as missing.
            if found := [each for each in names if each in self._stored]:
                shape = self._stored[found[0]].shape
                scales = torch.empty(
                    2, math.prod(shape), dtype=torch.float32, device=self.runtime.device
                )
                for row, each in zip(scales, names, strict=True):
                    row.copy_(self._inner.tensor(each, shape, dtype=torch.float32).view(-1))
                return scales
        return None

    def _matrix(
        self,
        name: str,
        shape: tuple[int, ...],
        keep: Rows,
        dim: int,
        plain_dtype: torch.dtype | None = None,
    ) -> Matrix:
        """A rank's share of a quantized matrix. With `plain_dtype` it is always dequantized."""
        # Columns are cut after packing, so that a rank has the very codes that a lone one would.
        if keep is None or dim % len(shape) == 0:
            rows, columns = keep, range(shape[-1])
        else:
            rows, (columns,) = None, keep
        height = shape[0] if rows is None else sum(map(len, rows))
        kept_shape, dtype = (height, *shape[1:-1], len(columns)), plain_dtype or self.runtime.dtype

        survey = self._survey
        parameters_before, bytes_before = (survey.parameters, survey.bytes) if survey else (0, 0)
        if self._layouts.is_quantized(name):
            reading = self._layouts.read(name, shape, rows)
        else:
            reading = self._round(name, shape, rows)
        check_formats([reading.format.name], self._device)

        unit = math.gcd(reading.group, columns.start, columns.stop)
        whole_words = columns.step == 1 and unit % WORD == 0
        has_kernels = self._device.type == "cuda" or INTERPRETED
        stays_packed = whole_words and has_kernels and plain_dtype is None

        if survey:
            plain = torch.empty(kept_shape, dtype=dtype, device="meta")
            size = plain.numel() * reading.row_bytes // shape[-1] if stays_packed else plain.nbytes
            self.grow(size - (survey.bytes - bytes_before))
            survey.parameters = parameters_before + plain.numel()
            if height:
                kind = (reading.format, math.gcd(reading.group, LARGEST_GROUP))
                self._weigh_product(name, kind, plain.nbytes - size)
            return plain
        if not height:
            return torch.empty(kept_shape, dtype=dtype, device=self._device)
        if stays_packed:
            return reading.convert().columns(columns)
        if not whole_words:
            log.info(
                "Dequantizing %s: its groups or this rank's columns are not multiples of %d",
                name,
                WORD,
            )
        whole = reading.convert().dequantize(dtype)
        return whole[..., columns.start : columns.stop : columns.step].contiguous()

    def _round(self, name: str, shape: tuple[int, ...], rows: Rows) -> Reading:
        target = self._target
        assert target is not None
        weight = self._inner.tensor(name, shape, keep=rows)

        def convert() -> QuantizedWeight:
            pieces = weight.split(max(_PACKED_AT_ONCE // math.prod(shape[1:]), 1))
            packed = join([pack(piece, target) for piece in pieces], weight.dtype)
            assert isinstance(packed, QuantizedWeight)
            return packed

        return Reading(target, NVFP4_GROUP, packed_bytes(target, 1, shape[-1]), convert)

    def _weigh_product(self, name: str, kind: object, saved: int) -> None:
        """Takes back the saving of a GEMM whose parts differ in kind, which `join` dequantizes."""
        if self._survey is None:
            return
        product = _JOINED.sub("", name)
        kinds, earlier = self._products.get(product, (set(), 0))
        kinds, saved = kinds | {kind}, saved + earlier
        if len(kinds) > 1:
            self.grow(saved)
            saved = 0
        self._products[product] = kinds, saved
