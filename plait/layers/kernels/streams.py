"""CUDA streams other than the main one, and the capture of a graph on one."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch


@functools.cache
def spare_stream(device: int, *, urgent: bool = False) -> torch.cuda.Stream:
    """A second stream on the device. The kernels of an `urgent` one go before the main stream's.

    It is always the same, since cuBLAS keeps a workspace for every stream that it has seen.
    """
    return torch.cuda.Stream(device, priority=-1 if urgent else 0)


@contextmanager
def capturing(pool: tuple[int, int] | None = None) -> Iterator[torch.cuda.CUDAGraph]:
    """A graph of what is launched inside, which must not be on the main stream.

    It shares the memory of the graphs in `pool`. `torch.cuda.graph` would also wait for the device
    and empty the allocator's cache, each time.
    """
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
    try:
        yield graph
    except BaseException:
        # The stream must stop capturing. A spoilt capture's error would hide its cause.
        with suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()
