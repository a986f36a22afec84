"""The tensors that a caller in this process gives, checked before any of them is written.

They are not copied, since a second model may not fit. So a generator that gathers each tensor into
one buffer, or frees each after its turn, has spoilt them by the time that they are read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from plait.errors import PlaitError
from plait.model.update.incoming import Incoming

NamedTensors = Iterable[tuple[str, Tensor]]

_SAMPLES = 4  # along each dimension
_NOT_PAIRS = "weights should be names with tensors, such as a model's named_parameters()"


def readable(tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """The pairs, one at a time and detached. Raises PlaitError at one that has no plain values."""
    if not isinstance(tensors, Iterable):
        raise PlaitError(_NOT_PAIRS)
    for pair in tensors:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise PlaitError(_NOT_PAIRS)
        name, tensor = pair
        if not isinstance(tensor, Tensor):
            raise PlaitError(f"{name} is of type {type(tensor).__name__}, not a torch.Tensor")
        if tensor.is_meta:
            raise PlaitError(f"{name} is on the meta device, so it has no values")
        if tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):  # a DTensor
            raise PlaitError(f"{name} is sparse or sharded: give its to_dense() or full_tensor()")
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise PlaitError(f"the memory of {name} has been freed: give a copy")
        yield name, tensor.detach()


def in_memory(tensors: NamedTensors) -> list[Incoming]:
    """All the tensors. Raises PlaitError if making a later one has spoilt an earlier one.

    torch does not count the writes of a collective or of inference mode. So where tensors share
    their memory, some values of each are compared with those that it came with.
    """
    pairs, samples, offered = [], [], []
    for name, tensor in readable(tensors):
        pairs.append((name, tensor))
        samples.append(_sample(tensor))
        offered.append(Incoming.of(name, tensor))

    users = Counter(tensor.untyped_storage().data_ptr() for _, tensor in readable(pairs))
    for (name, tensor), sample in zip(pairs, samples, strict=True):
        is_shared = users[tensor.untyped_storage().data_ptr()] > 1
        if is_shared and not torch.equal(_sample(tensor), sample):
            raise PlaitError(f"{name} was overwritten before it was read: give a copy")
    return offered


def _sample(tensor: Tensor) -> Tensor:
    """A copy of a grid of its values, as bytes, so that NaN equals itself."""
    grid = tensor[tuple(slice(None, None, max(size // _SAMPLES, 1)) for size in tensor.shape)]
    return grid.new_empty(grid.shape).copy_(grid).view(-1).view(torch.uint8)
