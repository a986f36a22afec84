"""Compiles kernels for an H100 on a machine that has none."""

import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

SHARED_MEMORY = 227 * 1024


@contextmanager
def compiling_for_sm90():
    import triton
    from triton.backends.compiler import GPUTarget

    from plait.layers.kernels import launch

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: {"multiprocessor_count": 132}),
    )
    kernels, run, uses_triton = [], triton.JITFunction.run, launch.uses_triton

    def compile_instead(self, *args, grid, warmup, **options):
        assert grid[0] < 1 << 31 and all(size < 1 << 16 for size in grid[1:]), f"{self} has too large a grid"
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        if kernel.metadata.shared > SHARED_MEMORY:
            raise triton.OutOfResources(kernel.metadata.shared, SHARED_MEMORY, "shared memory")
        kernels.append(kernel)
        return kernel

    def always(tensor):
        return True

    def swap(old, new):
        for name, module in list(sys.modules.items()):
            if name.startswith("plait.") and vars(module).get("uses_triton") is old:
                module.uses_triton = new

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.object(triton.JITFunction, "run", compile_instead))
        swap(uses_triton, always)
        stack.callback(swap, always, uses_triton)  # also in the modules that are first imported meanwhile
        stack.callback(launch.is_hopper.cache_clear)
        yield kernels
