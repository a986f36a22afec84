"""The tensors that a model's safetensors files hold, known from their headers alone."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from plait.errors import PlaitError

_LARGEST_HEADER = 100_000_000  # the format's own limit


class Stored(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it


class Weights(NamedTuple):
    tensors: dict[str, Stored]  # by the name that the family asks for
    skipped: list[str]


def list_weights(files: Iterable[Path], rename: Callable[[str], str | None]) -> Weights:
    return name_weights((stored for file in files for stored in _read_header(file)), rename)


def name_weights(found: Iterable[Stored], rename: Callable[[str], str | None]) -> Weights:
    weights = Weights({}, [])
    for stored in found:
        name = rename(stored.name)
        if name is None:
            weights.skipped.append(stored.name)
        elif (first := weights.tensors.setdefault(name, stored)) is not stored:
            raise PlaitError(
                f"a tensor is stored twice: as {first.name} in {first.file} and as {stored.name} in {stored.file}"
            )
    return weights


def some(names: Sequence[str], shown: int = 5) -> str:
    """The first few of `names`, for a message."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def _read_header(file: Path) -> list[Stored]:
    """safetensors refuses a short file without saying what is lost, so the header is read here."""
    try:
        size = file.stat().st_size
        with file.open("rb") as stream:
            prefix = stream.read(8)
            if prefix == b"version ":
                raise PlaitError(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")
            length = int.from_bytes(prefix, "little")
            if length > _LARGEST_HEADER:
                raise PlaitError(f"{file} is not a safetensors file")
            if 8 + length > size:
                raise PlaitError(f"{file} is truncated: it ends inside its header")
            header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        tensors = [Stored(file, name, tuple(entry["shape"]), entry["dtype"]) for name, entry in header.items()]
        lost = [name for name, entry in header.items() if 8 + length + entry["data_offsets"][1] > size]
    except OSError as error:
        raise PlaitError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise PlaitError(f"{file} is not a safetensors file: its header is damaged") from error
    if lost:
        raise PlaitError(f"{file} is truncated: it ends before the end of {some(lost)}")
    return tensors
