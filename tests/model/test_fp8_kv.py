"""--kv-cache-dtype fp8, against the float64 reference with its keys and values rounded alike."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from plait.errors import PlaitError
from plait.layers.mixers.attention import Attention
from plait.model.loading.device import check_fp8_kv
from plait.model.loading.load import load_model
from plait.options import EngineOptions
from tests.support import reference
from tests.support.checkpoints import write_checkpoint
from tests.support.driver import Driver, random_tokens, values
from tests.support.packed import FIXTURES, dequantized_copy
from tests.support.ranks import on_ranks

SCALES = {"k": 0.004, "v": 0.03}  # some keys saturate
LAYER = "backbone.layers.1.mixer"


def reference_logprobs(folder, tokens, scales=None):
    """With `scales`, a plain emulation of FP8 KV for a model without RoPE."""
    linear = reference._Reference.linear

    def rounded(self, name, x):
        y = linear(self, name, x)
        if scales and name.endswith((".k_proj", ".v_proj")):
            scale = scales[name.removesuffix("_proj")[-1]]
            y = (y / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale
        return y

    with mock.patch.object(reference._Reference, "linear", rounded):
        logits = reference.reference_logits(folder, tokens)
    return logits[:-1].log_softmax(1)[range(len(tokens) - 1), tokens[1:]]


def serve(ranks, folder, options):
    """A prompt in chunks, then decodes with drafts. Returns all tokens and their logprobs."""
    sizes = {"max_num_batched_tokens": 43, "max_num_seqs": 2, "speculative_tokens": 2}
    driver = Driver(folder, ranks, **sizes | options)
    prompt = random_tokens(9, 0, vocab=32) * 11
    reply = driver.run(prompt, 8, prompt_logprobs=0, logit_bias={prompt[0]: 20})
    return prompt + reply.tokens, values(reply.prompt_logprobs + reply.logprobs)


def assert_emulated(folder, tokens, logprobs, scales):
    """A value near a tie may round the other way, so the comparison is of mean errors."""
    emulated = reference_logprobs(folder, tokens, scales)
    rounding = (emulated - reference_logprobs(folder, tokens)).abs().mean()
    assert (torch.tensor(logprobs) - emulated).abs().mean() < rounding / 20


def with_scales(folder, scales):
    """ModelOpt's FP8 checkpoint, with other KV scales."""
    folder.mkdir()
    source = FIXTURES / "modelopt-fp8"
    for file in source.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    tensors = load_file(source / "model.safetensors")
    tensors |= {f"{LAYER}.{x}_proj.{x}_scale": torch.tensor(scale) for x, scale in scales.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_without_scales_in_the_checkpoint(tmp_path):
    folder = write_checkpoint(tmp_path)
    assert_emulated(folder, *serve(None, folder, {"kv_cache_dtype": "fp8_e4m3"}), {"k": 1, "v": 1})


def test_with_the_checkpoint_s_scales(tmp_path):
    folder = with_scales(tmp_path / "scaled", SCALES)
    plain = dequantized_copy(FIXTURES / "modelopt-fp8", tmp_path)
    assert_emulated(plain, *serve(None, folder, {"kv_cache_dtype": "fp8"}), SCALES)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["tensor_parallel_size", "context_parallel_size"])
def test_on_two_ranks(tmp_path, flag):
    folder, options = write_checkpoint(tmp_path), {flag: 2}
    for result in on_ranks(options, serve, folder, options | {"kv_cache_dtype": "fp8"}):
        assert_emulated(folder, *result, {"k": 1, "v": 1})


def attention(folder, kv_cache_dtype):
    model = load_model(EngineOptions(str(folder), device="cpu", kv_cache_dtype=kv_cache_dtype))
    return next(block.mixer for block in model.blocks if isinstance(block.mixer, Attention))


def test_auto_keeps_the_model_s_dtype_whatever_the_checkpoint_has():
    auto, fp8 = (attention(FIXTURES / "modelopt-fp8", name) for name in ("auto", "fp8"))
    assert auto.buffers()["kv"].dtype == auto.runtime.dtype and auto.kv_scales == (1, 1)
    assert auto.cost().kv_bytes == fp8.cost().kv_bytes * auto.runtime.dtype.itemsize


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.nan, torch.inf])
def test_a_scale_that_cannot_be_used(tmp_path, scale):
    with pytest.raises(PlaitError, match=f"KV scales of {LAYER} .* --kv-cache-dtype auto"):
        attention(with_scales(tmp_path / "bad", {"v": scale}), "fp8")


def test_empty_scales_are_refused(tmp_path):
    with pytest.raises(PlaitError, match=f"KV scales of {LAYER}"):
        attention(with_scales(tmp_path / "bad", {"k": [], "v": []}), "fp8")


@pytest.mark.parametrize("part", "kv")
def test_one_scale_without_the_other_is_refused(tmp_path, part):
    folder = with_scales(tmp_path / "half", {})
    tensors = load_file(FIXTURES / "modelopt-fp8" / "model.safetensors")
    del tensors[f"{LAYER}.{part}_proj.{part}_scale"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(PlaitError, match=f"missing: {LAYER}.{part}_proj.{part}_scale"):
        attention(folder, "fp8")


def test_a_gpu_without_fp8_is_refused():
    with (
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(8, 0)),
        mock.patch.object(torch.cuda, "get_device_name", return_value="A100"),
        pytest.raises(PlaitError, match=r"--kv-cache-dtype fp8 needs .* not A100"),
    ):
        check_fp8_kv(torch.device("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"deterministic": True, "speculative_tokens": 0}])
def test_on_a_gpu_the_error_is_the_emulation_s(tmp_path, options):
    folder = write_checkpoint(tmp_path, hybrid_override_pattern="**", head_dim=128)
    gpu = {"device": "cuda", "dtype": "bfloat16", "autotune": "off", "max_num_batched_tokens": 64}
    tokens, logprobs = serve(None, folder, gpu | options | {"kv_cache_dtype": "fp8"})
    exact = reference_logprobs(folder, tokens)
    emulated = (reference_logprobs(folder, tokens, {"k": 1, "v": 1}) - exact).abs().mean()
    served = (torch.tensor(logprobs) - exact).abs().mean()
    print(f"mean logprob error: served {served:.4f}, emulated {emulated:.4f}")
    assert served < 1.5 * emulated + 0.02  # the second term is bfloat16's, as in test_gpu.py
