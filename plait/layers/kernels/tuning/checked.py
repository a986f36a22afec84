"""The decorator that ties an operation's kernels to its reference, for warm-up to compare them.

    @checked(ssm_scan_ref, noise=("xbc", "dt", "out"), writes=("states", "out"))
    def ssm_scan(space, xbc, dt, states, out, batch, tuner): ...

Outside warm-up it only passes the call on. The comparison itself is in checker.py.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Operation:
    """A function that launches kernels, with all that `checked` was told about it."""

    function: Callable[..., Any]
    ref: Callable[..., Any]
    noise: tuple[str, ...]
    writes: tuple[str, ...]
    view: Callable[..., Any] | None
    collective: bool

    @property
    def name(self) -> str:
        return self.function.__name__.lstrip("_")


Interceptor = Callable[[Operation, dict[str, Any]], None]

_interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


def checked(
    ref: Callable[..., Any],
    *,
    noise: tuple[str, ...] = (),
    writes: tuple[str, ...] = (),
    view: Callable[..., Any] | None = None,
    collective: bool = False,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Has warm-up compare an operation with `ref`, which does the same in plain PyTorch.

    ref: is given those of the operation's arguments that it names.
    noise: the arguments that the check fills with standard normal values. List the activations
        and any buffer for the output, but no weights and no state.
    writes: the arguments that change in place, each a tensor or a tuple of them. They are compared
        whole, besides the result. A name may have attributes, as in "batch.tokens".
    view: turns a result into the tensors to compare, where not all of it is meaningful. It is
        given the result, then the arguments that it names. Without one, the result of an
        operation that takes a `batch` is compared in the real rows.
    collective: all ranks make the call together, so that none may skip a check.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        operation = Operation(function, ref, noise, writes, view, collective)
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            interceptor = _interceptor.get()
            if interceptor is None:
                return function(*args, **kwargs)

            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            with intercepting(None):  # operations within this one are judged by its result
                interceptor(operation, bound.arguments)
                return function(*args, **kwargs)

        return call

    return decorate


@contextmanager
def intercepting(interceptor: Interceptor | None) -> Iterator[None]:
    """Inside, `interceptor` sees each checked operation and its arguments just before it runs."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


def is_intercepted() -> bool:
    """Whether operations are being checked, which overwrites their inputs."""
    return _interceptor.get() is not None
