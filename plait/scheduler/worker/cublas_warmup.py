"""Has cuBLAS load, before serving, the kernels that it will choose for any number of rows.

It has hundreds, and chooses by the exact size. CUDA loads each at its first use, and waits for the
device to fall idle first, which would stall every stream for a step or two.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from plait.layers.kernels.gemm.matmul import matmul, swiglu_matmul
from plait.layers.kernels.quant.dense import unpack
from plait.layers.kernels.quant.matmul import MOST_PACKED_ROWS
from plait.layers.kernels.streams import capturing, spare_stream
from plait.layers.kernels.tuning.checked import Operation, intercepting

FINE_ROWS = 1024  # up to here every 8 rows are tried, and beyond it every 32


class Gemm(NamedTuple):
    """A call of a GEMM, but for its input and output."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    least_rows: int
    most_rows: int


def row_counts(most: int) -> list[int]:
    """The sizes of GEMM to try, the largest first so that the others reuse its memory."""
    counts = {most, *range(8, min(most, FINE_ROWS), 8), *range(FINE_ROWS, most, 32)}
    return sorted(counts, reverse=True)


def gemms_of(step: Callable[[], object]) -> list[Gemm]:
    """The different 16-bit GEMMs that `step` runs."""
    found: dict[object, Gemm] = {}
    least_rows = 1

    def note(operation: Operation, arguments: dict[str, Any]) -> None:
        nonlocal least_rows
        function = operation.function
        if function in map(inspect.unwrap, (matmul, swiglu_matmul)):
            kept = {name: value for name, value in arguments.items() if name not in ("x", "out")}
            kind = (getattr(value, "shape", value) for value in kept.values())
            found[function, least_rows, *kind] = Gemm(
                function, kept, least_rows, len(arguments["x"])
            )
        # A quantized weight is unpacked for the next GEMM only in long steps.
        least_rows = MOST_PACKED_ROWS + 1 if function is inspect.unwrap(unpack) else 1

    with intercepting(note):
        step()
    return list(found.values())


def launch_each_size(gemms: list[Gemm]) -> None:
    for function, arguments, least_rows, most_rows in gemms:
        weight = arguments["weight"]
        x = weight.new_empty(most_rows, weight.shape[1])
        for rows in row_counts(most_rows):
            if rows >= least_rows:
                function(x[:rows], **arguments)


def load_kernels(gemms: list[Gemm]) -> None:
    """Launches them into a graph that is never run, which loads the kernels all the same."""
    if not gemms:
        return
    torch.cuda.empty_cache()  # a graph has a pool of its own
    with torch.cuda.stream(spare_stream(torch.cuda.current_device())):
        torch.cuda.current_blas_handle()  # allocates the stream's workspace outside the graph
        with capturing():
            launch_each_size(gemms)
