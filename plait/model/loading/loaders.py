"""The sources of a model's tensors: the meta device, a checkpoint's files, and random numbers."""

from __future__ import annotations

import dataclasses
import zlib
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from plait.errors import PlaitError
from plait.layers.loader import Dummy, Loader
from plait.layers.runtime import Runtime
from plait.model.loading.index import Stored, some
from plait.model.loading.staging import copy_staged

FLOATS = ("BF16", "F16", "F32", "F64")
# The dtypes of quantized codes, which are never converted.
_CODES = {torch.float8_e4m3fn: ("F8_E4M3",), torch.uint8: ("U8",), torch.int32: ("I32",)}
_SHORTEST_CENTRED_ROW = 16  # shorter rows are convolution taps


class TensorRequest(NamedTuple):
    """What a layer asked of `Loader.tensor`."""

    name: str
    shape: tuple[int, ...]
    dummy: Dummy
    keep: Sequence[range] | None
    dim: int

    def kept_shape(self) -> list[int]:
        kept = list(self.shape)
        if self.keep is not None:
            kept[self.dim] = sum(map(len, self.keep))
        return kept

    def copy_kept(self, whole: Any, out: Tensor) -> None:
        """Fills `out` from a tensor or a safetensors slice, touching only the kept ranges."""
        if not out.ndim:
            out.copy_(whole[...])
            return
        dim, filled = self.dim % out.ndim, 0
        for part in [range(out.shape[dim])] if self.keep is None else self.keep:
            if part:
                index = (slice(None),) * dim + (slice(part.start, part.stop, part.step),)
                copy_staged(whole[index], out.narrow(dim, filled, len(part)))
                filled += len(part)


class FillingLoader(Loader):
    """A loader that allocates each tensor, has it filled, and tells `advance` its bytes.

    So a tensor is never a view of a mapped file, which would be unaligned and could change.
    """

    def __init__(
        self, runtime: Runtime, advance: Callable[[int], None] = lambda size: None
    ) -> None:
        super().__init__(runtime)
        self._advance = advance

    @abstractmethod
    def _fill(self, out: Tensor, request: TensorRequest) -> None: ...

    def tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        *,
        dummy: Dummy = Dummy.MATRIX,
        dtype: torch.dtype | None = None,
        keep: Sequence[range] | None = None,
        dim: int = 0,
    ) -> Tensor:
        request = TensorRequest(name, tuple(shape), dummy, keep, dim)
        out = torch.empty(
            request.kept_shape(), dtype=dtype or self.runtime.dtype, device=self.runtime.device
        )
        self._fill(out, request)
        self._advance(out.nbytes)
        return out


class MetaLoader(FillingLoader):
    """A survey on the meta device: it weighs the model, and compares it with `stored` if given."""

    def __init__(self, runtime: Runtime, stored: Mapping[str, Stored] | None = None) -> None:
        super().__init__(dataclasses.replace(runtime, device=torch.device("meta")))
        self.parameters = 0
        self.bytes = 0
        self.growth = 0  # of `bytes`, once matrices have been quantized or dequantized
        self._stored = stored
        self._asked: dict[str, tuple[int, ...]] = {}
        self._dtypes: dict[str, tuple[str, ...]] = {}

    def has(self, name: str) -> bool:
        return self._stored is not None and name in self._stored

    def _fill(self, out: Tensor, request: TensorRequest) -> None:
        self._asked[request.name] = request.shape
        self._dtypes[request.name] = _CODES.get(out.dtype, FLOATS)
        self.parameters += out.numel()
        self.bytes += out.nbytes

    def grow(self, size: int) -> None:
        self.growth += size

    def excuse(self, endings: tuple[str, ...]) -> int:
        """Forgets the stored tensors with these endings that nothing asked for, and counts them."""
        assert self._stored is not None
        before = len(self._stored)
        self._stored = {
            name: tensor
            for name, tensor in self._stored.items()
            if name in self._asked or not name.endswith(endings)
        }
        return before - len(self._stored)

    def faults(self) -> list[str]:
        """Every way in which the stored tensors differ from those that were asked for."""
        assert self._stored is not None
        found = [
            (self._stored[name], shape)
            for name, shape in self._asked.items()
            if name in self._stored
        ]
        mistyped = [
            s
            for name, s in self._stored.items()
            if s.dtype not in self._dtypes.get(name, (s.dtype,))
        ]
        kinds = {
            "of the wrong type": [f"{s.name} ({s.dtype})" for s in mistyped],
            "missing": [name for name in self._asked if name not in self._stored],
            "unexpected": [
                stored.name for name, stored in self._stored.items() if name not in self._asked
            ],
            "misshapen": [
                f"{s.name} is {list(s.shape)}, not {list(shape)}"
                for s, shape in found
                if s.shape != shape
            ],
        }
        return [f"{kind}: {some(names)}" for kind, names in kinds.items() if names]


class StoredLoader(FillingLoader):
    """A reader of a checkpoint whose tensors a `MetaLoader` has checked."""

    def __init__(
        self, runtime: Runtime, stored: Mapping[str, Stored], advance: Callable[[int], None]
    ) -> None:
        super().__init__(runtime, advance)
        self._stored = stored

    @abstractmethod
    def _open(self, stored: Stored) -> Any:
        """The whole tensor, or something that reads its slices."""

    def has(self, name: str) -> bool:
        return name in self._stored

    def _fill(self, out: Tensor, request: TensorRequest) -> None:
        request.copy_kept(self._open(self._stored[request.name]), out)


class SafetensorsLoader(StoredLoader):
    """A reader of safetensors files, which touches only the slices that a rank keeps."""

    def __init__(
        self,
        runtime: Runtime,
        stored: Mapping[str, Stored],
        advance: Callable[[int], None] = lambda size: None,
    ) -> None:
        super().__init__(runtime, stored, advance)
        self._files: dict[Path, Any] = {}
        for file in {tensor.file for tensor in stored.values()}:
            try:
                self._files[file] = safetensors.safe_open(file, framework="pt")
            except (safetensors.SafetensorError, OSError) as error:
                raise PlaitError(f"cannot read {file}: {error}") from error

    def _open(self, stored: Stored) -> Any:
        return self._files[stored.file].get_slice(stored.name)


class DummyLoader(FillingLoader):
    """Random weights, drawn on the device and seeded by name, so that runs and ranks agree."""

    def has(self, name: str) -> bool:
        return False

    def _fill(self, out: Tensor, request: TensorRequest) -> None:
        generator = torch.Generator(out.device).manual_seed(zlib.crc32(request.name.encode()))
        whole = out if request.keep is None else out.new_empty(request.shape)
        _draw(whole, request.dummy, generator)
        if whole is not out:
            request.copy_kept(whole, out)


def _draw(tensor: Tensor, dummy: Dummy, generator: torch.Generator) -> None:
    match dummy:
        case Dummy.MATRIX:
            tensor.normal_(0, tensor.shape[-1] ** -0.5, generator=generator)
            if tensor.shape[-1] >= _SHORTEST_CENTRED_ROW:
                # relu² and SiLU have a positive mean. Rows that sum to zero keep it out of the
                # residual stream, where it would grow with depth and tilt every token towards the
                # same experts.
                tensor -= tensor.mean(-1, keepdim=True)
        case Dummy.EMBEDDING:
            tensor.normal_(generator=generator)
        case Dummy.ONES:
            tensor.fill_(1)
        case Dummy.ZEROS:
            tensor.zero_()
        case Dummy.LOG_DECAY:
            tensor.uniform_(1, 16, generator=generator).log_()
        case Dummy.LOG_POLE:
            tensor.uniform_(-2, -0.01, generator=generator)
        case Dummy.STEP_BIAS:
            tensor.fill_(-4)
