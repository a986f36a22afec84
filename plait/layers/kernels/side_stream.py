"""A second CUDA stream, for work that is too small to fill the GPU and that nothing waits for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from plait.layers.kernels.streams import spare_stream
from plait.layers.kernels.tuning.checked import is_intercepted

MOST_ROWS = 1024
"""With more rows, a GEMM keeps the GPU busy by itself."""


@contextmanager
def beside(work: Callable[[], object], x: Tensor) -> Iterator[None]:
    """Runs `work` on the rows x at the same time as the kernels inside. Both are done afterwards.

    Neither may read what the other writes. `work` must write its results to tensors that exist
    already, since torch would hand memory of the second stream out again too early.
    """
    if not x.is_cuda or len(x) > MOST_ROWS or is_intercepted():
        yield
        work()
        return

    main, side = torch.cuda.current_stream(x.device), spare_stream(x.device.index, urgent=True)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            work()
        yield
    finally:
        main.wait_stream(side)
