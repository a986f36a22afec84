"""Every tuned operation has a candidate that fits each kind of GPU, at real models' shapes."""

import functools
import re
from array import array
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import plait
from plait.constants import PAGE
from plait.layers.kernels.attention.bidirectional import bidirectional_attention
from plait.layers.kernels.attention.decode import decode_attention
from plait.layers.kernels.attention.paged_kv import KVCache
from plait.layers.kernels.attention.prefill import extend_attention
from plait.layers.kernels.delta.decode import DeltaTails, delta_decode
from plait.layers.kernels.delta.prefill import delta_prefill
from plait.layers.kernels.delta.reference import DeltaRule
from plait.layers.kernels.gemm import matmul
from plait.layers.kernels.hyena.fir import gated_fir
from plait.layers.kernels.hyena.modal import Modes, gated_modal
from plait.layers.kernels.mamba2.decode import Tails, ssm_decode
from plait.layers.kernels.mamba2.prefill import ssm_scan
from plait.layers.kernels.mamba2.reference import StateSpace
from plait.layers.kernels.moe import quant_experts
from plait.layers.kernels.moe.route import Router, Routes, route
from plait.layers.kernels.moe.row_experts import run_row_experts
from plait.layers.kernels.quant.format import E4M3, Format, QuantizedWeight
from plait.layers.kernels.quant.matmul import packed_matmul
from plait.layers.kernels.recurrence import tail_length
from plait.layers.kernels.tuning.tuner import Tuner
from plait.layers.runtime import Runtime
from plait.scheduler.policy.plan import SequenceSlice
from plait.scheduler.worker.batch_builder import BatchBuilder
from tests.support.sm90 import SHARED_KILOBYTES, compiling_for_sm90

triton = pytest.importorskip("triton")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for the GPU"),
]

HALF, FLOAT = torch.bfloat16, torch.float32

# Of kernels, by generation: sm_80, 86 and 89 lay out shared memory alike, and differ in how much
# they have.
SIZES = {}


class Fitting(Tuner):
    """Notes the launches for which no candidate fits.

    It starts with one that has fitted, to compile less.
    """

    def __init__(self):
        super().__init__()
        self.unfit, self.files, self.fitted = [], set(), set()

    def run(self, kernel, shape, bucket, candidates, attempt):
        self.files.add(Path(getattr(attempt, "func", attempt).__code__.co_filename))
        # A library's product always fits.
        if any(getattr(config, "m", 1) == 0 for config in candidates):
            return torch.empty(1)
        smallest_first = candidates[::-1]
        for config in sorted(
            smallest_first, key=lambda config: (kernel, config) not in self.fitted
        ):
            try:
                result = attempt(config)
            except triton.OutOfResources:
                continue
            self.fitted.add((kernel, config))
            return result
        self.unfit.append((kernel, shape, bucket, self.deterministic))
        return torch.empty(1)


def empty(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="meta")


def packed(kind, *shape):
    *lines, columns = shape
    words, by_row = empty(*lines, columns // 8, dtype=torch.int32), empty(*lines, 1, dtype=FLOAT)
    if kind == "fp8":
        return QuantizedWeight(Format.FP8, empty(*shape, dtype=E4M3), row_scales=by_row)
    if kind == "nvfp4":
        return QuantizedWeight(
            Format.NVFP4, words, empty(*lines, columns // 16, dtype=E4M3), None, by_row, 16
        )
    groups = (*lines, columns // 64)
    return QuantizedWeight(
        Format.W4A16, words, empty(*groups), empty(*groups, dtype=torch.uint8), group=64
    )


def step(width):
    builder, pages = (
        BatchBuilder(Runtime(torch.device("cpu"), HALF, 256, decode_width=width), 2, 256),
        array("i", [0]),
    )
    with mock.patch("plait.scheduler.worker.batch_builder.gather"):
        return builder.build(
            [SequenceSlice(0, width, 5, pages, 0)], [SequenceSlice(1, 48, 0, pages, 1)]
        )


def attention(tuner, dtype, heads, kv_heads, size, width, kv_dtype=None):
    batch = step(width)
    q = empty(batch.rows, heads, size, dtype=dtype)
    cache = KVCache(empty(2, 2, kv_heads, PAGE, size, dtype=kv_dtype or dtype))
    for attend in (decode_attention, extend_attention):
        attend(q, cache, 1.0, q, batch, tuner)


def mamba(tuner, dtype, heads, size, state, groups):
    batch, length, rows = step(1), tail_length(1), functools.partial(empty, 49, dtype=dtype)
    space = StateSpace(*(empty(heads, dtype=FLOAT) for _ in range(3)), size, state, groups)
    inputs = (
        space,
        rows(heads * size + 2 * groups * state),
        rows(heads),
        empty(2, heads, size, state, dtype=FLOAT),
    )
    widths = (heads * size, dtype), (groups * state, dtype), (heads, FLOAT)
    tails = Tails(*(empty(2, length, width, dtype=kind) for width, kind in widths))
    ssm_scan(*inputs, rows(heads * size), batch, tuner)
    ssm_decode(*inputs, tails, rows(heads * size), batch, tuner)


def delta(tuner, dtype, heads, width):
    """Qwen3.5's shapes."""
    batch, length = step(width), tail_length(width)
    rows = functools.partial(empty, batch.rows, dtype=dtype)
    rule = DeltaRule(empty(heads, dtype=FLOAT), empty(heads, dtype=FLOAT), 16, 128, 128)
    inputs = rule, rows((32 + heads) * 128), rows(2 * heads), empty(2, heads, 128, 128, dtype=FLOAT)
    tails = DeltaTails(
        k=empty(2, length, 16, 128, dtype=dtype),
        u=empty(2, length, heads, 128, dtype=dtype),
        g=empty(2, length, heads, dtype=FLOAT),
    )
    delta_prefill(*inputs, rows(heads * 128), batch, tuner)
    delta_decode(*inputs, tails, rows(heads * 128), batch, tuner)


def hyena(tuner, dtype):
    batch, u, bias = step(1), empty(49, 4096, dtype=dtype), empty(4096, dtype=dtype)
    gated_fir(
        u, u, empty(256, 128, dtype=dtype), bias, empty(2, 256, 128, 16, dtype=dtype), batch, tuner
    )
    modes = Modes(empty(16, 4096, dtype=FLOAT), empty(16, 4096, dtype=FLOAT), bias)
    gated_modal(
        u, u, modes, empty(2, 16, 4096, dtype=FLOAT), empty(2, 16, 4096, dtype=dtype), batch, tuner
    )


def one_row(tuner, kinds):
    """Nemotron 3 Nano's routed and shared experts."""
    ints = functools.partial(empty, dtype=torch.int32)
    routes = Routes(ints(128), ints(128, 1), empty(128, 1, dtype=FLOAT), 6, by_row=ints(1, 6))
    for kind in set(kinds) - {"w4a16"}:
        weights = functools.partial(packed, kind) if kind else empty
        routed = weights(128, 1856, 2688), weights(128, 2688, 1856)
        shared = weights(3712, 2688), weights(2688, 3712)
        run_row_experts(empty(1, 2688), routed, shared, routes, ints(1), 0, tuner)


def products(tuner, dtype, kinds, buckets):
    """Nemotron 3 Nano's shapes.

    The last product of each bucket is a head's, with a float32 result.
    """
    for rows in buckets:
        x, counts = empty(rows, 2688, dtype=dtype), empty(128, dtype=torch.int32)
        router = Router(
            empty(3 if dtype == HALF else 1, 128, 2688, dtype=dtype),
            empty(128, dtype=FLOAT),
            6,
            1.0,
            True,
        )
        route(x, router, empty(1, dtype=torch.int32), counts, tuner)
        routes = Routes(
            counts, empty(128, rows, dtype=torch.int32), empty(128, rows, dtype=FLOAT), 6
        )
        for kind in kinds:
            weights = (
                functools.partial(packed, kind) if kind else functools.partial(empty, dtype=dtype)
            )
            inner = empty(6 * rows, 1856, dtype=dtype)  # the other projection has the same tiles
            quant_experts.project(x, weights(128, 1856, 2688), routes, inner, tuner, up=True)
            multiply = packed_matmul if kind else matmul.matmul
            multiply(x, weights(10304, 2688), None, tuner, split=True)
            if kind is None:  # the MLP of Qwen3.5-4B
                inputs = empty(rows, 2560, dtype=dtype)
                matmul.swiglu_matmul(inputs, weights(2 * 9216, 2560), None, tuner)
            if rows <= 256 and kind is None:
                multiply(x, weights(131072, 2688), None, tuner, dtype=FLOAT)


@pytest.fixture
def sizes_only(tmp_path):
    """Stops each compilation once its memory is allotted, which spares the lowering to machine
    code.
    """
    from triton.backends.nvidia import compiler

    class Allotted(Exception):
        pass

    passes = compiler.nvidia.passes.ttnvgpuir
    allot, lower, compile = (
        passes.add_allocate_tensor_memory,
        compiler.CUDABackend.make_llir,
        triton.compile,
    )

    def measure(backend, module, *rest):
        def allot_and_stop(manager):
            allot(manager)
            manager.run(module, "allot")
            raise Allotted(
                module.get_int_attr("ttg.shared"),
                module.get_int_attr("ttg.tensor_memory_size") or 0,
            )

        with mock.patch.object(passes, "add_allocate_tensor_memory", allot_and_stop):
            lower(backend, module, *rest)

    def do_compile(kernel, key, signature, device, constexprs, options, attrs, warmup):
        target = kernel.device_caches[device][2]
        entry = kernel, key, target.arch // 10
        if entry not in SIZES:
            source = kernel.ASTSource(kernel, signature, constexprs, attrs)
            with pytest.raises(Allotted) as stop:
                compile(source, target=target, options=options.__dict__)
            SIZES[entry] = SimpleNamespace(shared=stop.value.args[0], tmem_size=stop.value.args[1])
        return SimpleNamespace(metadata=SIZES[entry])

    matmul.candidates.cache_clear()
    with (
        mock.patch.object(compiler.CUDABackend, "make_llir", measure),
        mock.patch.object(triton.JITFunction, "_do_compile", do_compile),
        mock.patch.dict("os.environ", TRITON_CACHE_DIR=str(tmp_path)),
    ):
        yield
    matmul.candidates.cache_clear()


@pytest.mark.parametrize("arch", SHARED_KILOBYTES)
def test_every_tuned_operation_has_a_candidate_that_fits(sizes_only, arch):
    tuner, kinds = Fitting(), (None, "w4a16", *(("fp8", "nvfp4") if arch >= 89 else ()))
    with compiling_for_sm90(arch):
        for dtype in (HALF, FLOAT):
            attention(tuner, dtype, 32, 2, 128, 9)  # Nemotron 3 Nano, with the most drafts
            attention(tuner, dtype, 16, 2, 256, 1)  # Qwen3.5
            if arch >= 89:
                attention(tuner, dtype, 16, 2, 256, 9, kv_dtype=E4M3)
            mamba(tuner, dtype, 128, 80, 128, 8)  # Nemotron Nano 9B
            mamba(tuner, dtype, 32, 128, 256, 1)  # Falcon-H1
            delta(tuner, dtype, 48, 9)  # Qwen3.5-27B, with the most drafts
            hyena(tuner, dtype)
            bidirectional_attention(empty(256, 3 * 16, 72, dtype=dtype), tuner)  # its vision tower
        one_row(tuner, kinds)
        products(tuner, HALF, kinds, (32, 64, 128, 256, 8192))
        products(tuner, FLOAT, kinds[:3], (16, 8192))
        tuner.deterministic = True
        products(tuner, HALF, kinds[:2], (32, 128, 8192))
    assert not tuner.unfit, "\n".join(map(str, tuner.unfit))

    tuned = {
        file
        for file in Path(plait.__file__).parent.rglob("*.py")
        if re.search(r"tuner\.run\(", file.read_text())
    }
    missed = {file.name for file in tuned - tuner.files}
    assert missed <= (set() if arch >= 89 else {"fp8_matmul.py"}), (
        "add these operations to this test"
    )
