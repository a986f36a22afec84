"""Warm-up, as far as it can be checked with no GPU."""

import dataclasses
import random
from array import array
from unittest import mock

import pytest
import torch

from plait.errors import PlaitError
from plait.layers.kernels.tuning.cache import TuningCache
from plait.layers.kernels.tuning.tuner import Tuner
from plait.model.arena import Layout
from plait.model.light_head import LightHead
from plait.model.loading.load import load_model
from plait.model.trailing import TrailingBlocks
from plait.options import EngineOptions
from plait.scheduler.policy.plan import SequenceSlice
from plait.scheduler.worker.batch_builder import BatchBuilder
from plait.scheduler.worker.shapes import graph_shapes, most_graph_rows
from plait.scheduler.worker.warmup import WarmUp
from plait.scheduler.worker.worker import Worker
from tests.support.checkpoints import write_checkpoint
from tests.support.heads import write_with_head

triton = pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def cpu_products():
    """Only CUDA has a product with a wider result."""
    with mock.patch.object(torch, "mm"):
        yield


def warm_up(folder, kind, max_num_seqs, rows, **options):
    write = write_with_head if kind.endswith("+head") else write_checkpoint
    folder = write(folder, kind.removesuffix("+head"))
    options = EngineOptions(str(folder), device="cpu", dtype="bfloat16", **options)
    # So that quantized matrices stay packed.
    with mock.patch("plait.model.loading.quant_loader.INTERPRETED", True):
        model = load_model(options)
    if model.draft_head is not None:
        model.light_head = LightHead(model.head.weight, model.runtime)
    builder = BatchBuilder(model.runtime, max_num_seqs, rows)
    return WarmUp(model, Layout(model.buffers()), builder, rows, 1 << 24)


@pytest.mark.parametrize(
    ("kind", "max_num_seqs", "rows", "options"),
    [
        ("latent", 40, 3000, {}),
        ("dense", 3, 100, {"speculative_tokens": 4}),
        ("llama", 70, 600, {"max_model_len": 50}),
        pytest.param("qwen moe", 8, 300, {"speculative_tokens": 3}, marks=pytest.mark.slow),
        pytest.param("latent", 40, 3000, {"quantization": "fp8"}, marks=pytest.mark.slow),
        pytest.param("dense", 40, 3000, {"quantization": "fp8"}, marks=pytest.mark.slow),
        pytest.param(
            "moe", 3, 700, {"quantization": "nvfp4", "load_format": "dummy"}, marks=pytest.mark.slow
        ),
    ],
)
def test_serving_launches_no_variant_that_warm_up_has_not_checked(
    sm90, tmp_path, kind, max_num_seqs, rows, options
):
    warm, rng, seen = (
        warm_up(tmp_path, kind, max_num_seqs, rows, **options),
        random.Random(0),
        set(),
    )
    runtime = warm.model.runtime

    def note(self, key, *args):
        seen.add((self.__qualname__, key))
        return mock.Mock(metadata=mock.Mock(shared=0))

    with mock.patch.object(triton.JITFunction, "_do_compile", note):
        for batch in warm.check.batches():
            warm.check.draft(batch, warm.arena.memory)
            hidden = warm.model.forward(batch, warm.arena.memory)
            if batch.rows <= warm.logit_rows:
                warm.model.logits(hidden)
        checked = set(seen)
        for step in warm.steps():
            warm.forward(*step)
        shapes = graph_shapes(runtime, max_num_seqs, rows, most_graph_rows(warm.model))
        model, memory = warm.model, warm.arena.memory
        trailing = TrailingBlocks(model)
        for shape in shapes:  # as they are captured
            batch = warm.builder.build([], [], shape)
            (trailing.run_before if trailing.can_skip_rows(batch) else model.forward)(batch, memory)
        warmed = set(seen)
        for shape in (shape for shape in shapes if shape.extends):  # what follows a replay
            batch = warm.builder.build([], [], shape)
            trailing.run(*trailing.run_before(batch, memory), batch, memory, None)
        begun = trailing.run_before(batch, memory)
        for count in range(max_num_seqs * runtime.decode_width + 1):
            assert (
                len(
                    trailing.run(
                        *begun, batch, memory, warm.builder.logits_rows(batch, range(count))
                    )
                )
                == count
            )
        for _ in range(60):
            decodes = rng.randint(0, max_num_seqs - 1)
            extends = rng.randint(1, min(max_num_seqs - decodes, 9))
            longest = max(
                min((rows - decodes * runtime.decode_width) // extends, runtime.max_model_len), 1
            )
            counts = [rng.randint(1, runtime.decode_width) for _ in range(decodes)]
            counts += [rng.choice((1, rng.randint(1, longest), longest)) for _ in range(extends)]
            slices = [
                SequenceSlice(req_index, count, 0, array("i", [0] * 64), 0)
                for req_index, count in enumerate(counts)
            ]
            hidden = warm.model.forward(
                warm.builder.build(slices[:decodes], slices[decodes:]), warm.arena.memory
            )
            warm.model.logits(hidden[: rng.randint(1, 256)])
    assert len(warmed) > 8 and seen == warmed == checked


@pytest.mark.parametrize(
    ("kind", "max_num_seqs"),
    [("latent+head", 20), pytest.param("qwen+head", 300, marks=pytest.mark.slow)],
)
def test_drafting_launches_no_variant_that_warm_up_has_not_checked(
    sm90, tmp_path, kind, max_num_seqs
):
    warm, seen = warm_up(tmp_path, kind, max_num_seqs, 2048), set()
    model, memory = warm.model, warm.arena.memory

    def note(self, key, *args):
        seen.add((self.__qualname__, key))
        return mock.Mock(metadata=mock.Mock(shared=0))

    with mock.patch.object(triton.JITFunction, "_do_compile", note):
        warm.check.sample()
        for batch in warm.check.batches():
            warm.check.draft(batch, memory)
            model.logits(model.forward(batch, memory)[: warm.logit_rows])
        checked, _ = set(seen), seen.clear()
        for step in warm.steps():
            warm.forward(*step)
        warmed = set(seen)
        for shape in graph_shapes(model.runtime, max_num_seqs, 2048, most_graph_rows(model)):
            batch = warm.builder.build([], [], shape)
            if shape.width > 1:
                warm.drafter.propose(batch, memory, 1, [0])
            model.forward(batch, memory)
    assert seen == warmed <= checked
    assert {"_start_drafts", "_take_drafts", "_ngram_kernel", "_packed_vector", "_shortlist"} <= {
        name for name, _ in warmed
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "llama"])
def test_every_kernel_and_candidate_compiles_for_sm90(sm90, tmp_path, kind):
    def every(self, kernel, shape, bucket, candidates, attempt):
        return [attempt(config) for config in candidates][0]  # noqa: RUF015

    warm = warm_up(tmp_path, kind, 2, 2048 if kind == "dense" else 32)
    with mock.patch.object(Tuner, "run", every):
        for step in warm.steps():
            warm.forward(*step)
    names = {kernel.name for kernel in sm90}
    assert names >= {
        "_gather",
        "_add_norm",
        "_stream",
        "_store_kv",
        "_extend",
        "_split",
        "_merge",
        "_swiglu" if kind == "llama" else "_activate",
    }
    assert kind == "llama" or names >= {
        "_conv",
        "_decays",
        "_vector",
        "_scan",
        "_tail",
        "_checkpoint",
        "_gated_norm",
    }
    assert all(kernel.asm["cubin"] for kernel in sm90)


@pytest.mark.parametrize(("max_num_seqs", "rows"), [(40, 79), (40, 7), (1, 50)])
def test_activations_are_measured_on_the_largest_step(tmp_path, max_num_seqs, rows):
    warm = warm_up(tmp_path, "llama", max_num_seqs, rows)
    warm.compile, warm.check.run, warm.forward = mock.Mock(), mock.Mock(), mock.Mock()
    with mock.patch.object(torch, "cuda", mock.MagicMock()):
        warm.run()
    assert sum(span.count for span in warm.forward.call_args.args[1]) == rows


def test_a_verdict_is_kept_for_the_launches_that_passed(tmp_path):
    warm = warm_up(tmp_path, "llama", 3, 100)
    warm.steps = lambda: ()

    def start(launches, fault=None):
        tuner = Tuner(cache=TuningCache(tmp_path / "gpu.json"))
        warm.model.runtime = dataclasses.replace(warm.model.runtime, tuner=tuner)
        warm.compile, warm.check.run = mock.Mock(side_effect=launches), mock.Mock(side_effect=fault)
        warm._tune()
        return warm.check.run.call_count

    def drop_once():
        warm.model.runtime.tuner.dropped = 1

    with pytest.raises(PlaitError):
        start(["a"], PlaitError("wrong"))
    assert [start(["a"]), start(["a"]), start(["b"]), start(["a"])] == [1, 0, 1, 0]
    assert start(["c", "c without one"], drop_once) == 2
    assert [start(["c without one"]), start(["c"])] == [0, 1]


def test_a_gpu_too_small_for_a_step_names_the_flags(tmp_path):
    warm = warm_up(tmp_path, "llama", 3, 100)
    warm.compile = mock.Mock(side_effect=torch.OutOfMemoryError)
    with pytest.raises(
        PlaitError, match="100 tokens or 3 requests: lower --max-num-batched-tokens"
    ):
        warm.run()


def test_the_default_pool_on_a_cpu_heeds_a_container_s_limit(tmp_path):
    options = EngineOptions(str(write_checkpoint(tmp_path)), device="cpu")
    with mock.patch("plait.model.loading.device.Path") as limit:
        limit().read_text.return_value = f"{64 << 20}\n"
        assert 15 << 20 < Worker(options).runner.arena.blocks.nbytes <= 16 << 20
