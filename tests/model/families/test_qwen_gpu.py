"""The Qwen families on a GPU: Triton kernels, tuning and CUDA graphs."""

import json
import statistics

import pytest
import torch

from plait.model.loading.load import load_model
from plait.options import EngineOptions
from plait.testing import check_model
from tests.support.checkpoints import write_checkpoint
from tests.support.driver import Driver, random_tokens, values
from tests.support.hybrids import QWENS, save_hybrid
from tests.support.reference import reference_logits

pytestmark = pytest.mark.gpu

MEAN_ERROR = 0.02
GPU = {
    "device": "cuda",
    "dtype": "bfloat16",
    "kv_cache_memory_bytes": 1 << 30,
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 100,
}
# The heads of Qwen3.5-4B and 9B.
REAL_HEADS = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def assert_close(driver, pairs):
    """Each pair is a reply and the right logprobs of its prompt and of some of its output."""
    errors = {"prefill": [], "decode": []}
    for reply, wanted in pairs:
        assert reply.error is None
        found, split = values(reply.prompt_logprobs + reply.logprobs), len(reply.request.prompt)
        gaps = [abs(a - b) for a, b in zip(found[: len(wanted)], wanted, strict=True)]
        errors["prefill"] += gaps[:split]
        errors["decode"] += gaps[split:]
    means = {phase: statistics.fmean(gaps) for phase, gaps in errors.items()}
    print(f"mean logprob error: {means}")
    assert len(errors["decode"]) > 100 and max(means.values()) < MEAN_ERROR
    assert driver.stats.late_compilations == 0


def serve(driver, prompts):
    """One arrives each step, so that prefills mix with decodes."""
    replies = []
    for prompt in prompts:
        replies.append(driver.submit(prompt, 40, prompt_logprobs=0))
        driver.step()
    driver.drain()
    return replies


@pytest.mark.parametrize("drafts", [0, 3])
def test_the_trained_checkpoint_in_bfloat16(shared, drafts):
    folder = shared / "checkpoints/qwen3.5-tiny"
    cases = json.loads((folder / "expected.json").read_text())
    driver = Driver(folder, **GPU, speculative_tokens=drafts)
    pairs = []
    for case, reply in zip(cases, serve(driver, [case["prompt"] for case in cases]), strict=True):
        # Rounding may break a near tie the other way, and the record ends there.
        same = next((i for i in range(40) if reply.tokens[i] != case["greedy"][i]), 40)
        pairs.append((reply, case["logprobs"][: len(case["prompt"]) - 1 + same]))
    assert_close(driver, pairs)


def test_real_heads_in_bfloat16(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen", **REAL_HEADS, dtype="bfloat16")
    driver, pairs = Driver(folder, **GPU), []
    for reply in serve(driver, [random_tokens(length, length) for length in (3, 70, 200)]):
        tokens = reply.request.prompt + reply.tokens
        logprobs = reference_logits(folder, tokens).log_softmax(1)
        pairs.append((reply, logprobs[range(len(tokens) - 1), tokens[1:]].tolist()))
    assert_close(driver, pairs)


def test_chunks_that_skip_the_last_attention_layer(tmp_path):
    layers = ["linear_attention", "full_attention", "full_attention"]
    folder = write_checkpoint(tmp_path, "qwen", layer_types=layers)
    driver = Driver(folder, **GPU | {"dtype": "float32"}, enforce_eager=True, autotune="off")
    replies = [driver.submit(random_tokens(length, length), 40) for length in (30, 350, 220)]
    driver.drain()
    driver.check(*replies)
    assert driver.stats.late_compilations == 0


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_moe"])
def test_a_qwen_conforms_in_float32(tmp_path, name):
    reference = save_hybrid(tmp_path, QWENS[name])
    check_model(tmp_path, reference, ranks=1, device="cuda", kv_cache_memory_bytes=1 << 26)


def test_loading_stacks_of_experts_strands_no_memory(tmp_path):
    wide = {"hidden_size": 2048, "num_experts": 256, "moe_intermediate_size": 512}
    config = QWENS["qwen3_5_moe"] | wide | {"shared_expert_intermediate_size": 512}
    config |= {"num_hidden_layers": 3, "vocab_size": 256}
    transformers = pytest.importorskip("transformers")
    transformers.AutoConfig.for_model(**config).save_pretrained(tmp_path)

    def stranded():
        return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    torch.cuda.empty_cache()
    before = stranded()
    model = load_model(EngineOptions(str(tmp_path), load_format="dummy", dtype="bfloat16"))
    assert stranded() - before < model.blocks[-1].mixer.down.nbytes / 2
