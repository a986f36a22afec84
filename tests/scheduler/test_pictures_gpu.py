"""Pictures on a GPU: the tower's kernel at Qwen3.5's sizes, and the engine under CUDA graphs."""

import functools
import statistics

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import plait
from plait.layers.kernels.attention.bidirectional import (
    CANDIDATES,
    bidirectional_attention,
    bidirectional_attention_ref,
)
from plait.layers.kernels.tuning.tuner import Tuner
from tests.support.driver import values
from tests.support.pictures import noise, recorded_chats, reference_logprobs, save_seeing_qwen
from tests.support.viewer import Viewer

pytestmark = pytest.mark.gpu

# In bfloat16 on a CPU, transformers errs by 0.036 over these prompts. Wrong positions give 0.11.
MEAN_ERROR = 0.06

TEXT_HEADS = {
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}
TOWER_HEADS = {"hidden_size": 144, "intermediate_size": 208}  # of 72 channels, as in Qwen3.5


def milliseconds(run):
    from triton.testing import do_bench

    return f"{do_bench(run, warmup=2, rep=10):.3f} ms"


def test_every_candidate_of_the_towers_attention_at_a_screenshots_size():
    torch.manual_seed(0)
    qkv, tuner = torch.randn(8160, 48, 72, device="cuda", dtype=torch.bfloat16), Tuner()
    qkv[:, :16] *= 3  # so that a few keys matter
    wanted = bidirectional_attention_ref(qkv.float())
    for config in CANDIDATES:
        with tuner.trying({"bidirectional_attention": config}):
            found = bidirectional_attention(qkv, tuner)
            print(config, milliseconds(functools.partial(bidirectional_attention, qkv, tuner)))
        torch.testing.assert_close(found.float(), wanted, atol=0.02, rtol=0.02)
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel([backend, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
            print(backend, milliseconds(functools.partial(bidirectional_attention_ref, qkv)))


def test_the_trained_checkpoint_sees_in_bfloat16(shared):
    folder, errors = shared / "checkpoints/qwen3.5-tiny", {"prefill": [], "decode": []}
    options = {"max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 64}
    options |= {"kv_cache_memory_bytes": 1 << 28, "autotune": "off", "speculative_tokens": 2}
    params = plait.SamplingParams(temperature=0, max_tokens=20, logprobs=0, prompt_logprobs=0)
    cases, chats = zip(*recorded_chats(folder), strict=True)
    with plait.LLM(folder, device="cuda", dtype="bfloat16", **options) as llm:
        results = llm.chat(chats, params)

    for case, result in zip(cases, results, strict=True):
        output, prompt = result.outputs[0], case["prompt"]
        tokens, scores = prompt[1:] + case["greedy"], result.prompt_logprobs[1:] + output.logprobs
        for index, (token, score) in enumerate(zip(tokens, scores, strict=True)):
            if token not in score:  # rounding broke a near tie the other way
                break
            error = abs(score[token].logprob - case["logprobs"][index])
            errors["prefill" if index < len(prompt) else "decode"].append(error)
    means = {phase: statistics.fmean(each) for phase, each in errors.items()}
    print(f"mean logprob error: {means}")
    assert len(errors["decode"]) > 10 and max(means.values()) < MEAN_ERROR


def test_a_random_checkpoint_sees_about_as_exactly_in_bfloat16_as_transformers(tmp_path):
    folder = save_seeing_qwen(tmp_path, TEXT_HEADS, TOWER_HEADS, torch.bfloat16)
    options = {"max_model_len": 768, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    options |= {"kv_cache_memory_bytes": 1 << 28, "autotune": "off", "speculative_tokens": 2}
    viewer = Viewer(folder, device="cuda", dtype="bfloat16", **options)
    sampling = {"max_tokens": 80, "prompt_logprobs": 0, "temperature": 1.0, "seed": 0}
    first = ["look", noise(61, 43, 1), "what is open"]
    replies = [
        viewer.chat(first, **sampling),
        viewer.chat([noise(10, 50, 2), noise(3, 5, 3), "and", noise(130, 90, 4)], **sampling),
    ]
    viewer.drain()
    replies.append(viewer.chat(first, [noise(40, 24, 5), "and now"], **sampling))
    viewer.drain()
    assert not any(reply.error for reply in replies) and viewer.stats.late_compilations == 0
    assert replies[-1].cached_tokens and viewer.encode.call_count == 5

    rows = {"prefill": [], "decode": []}
    for reply in replies:
        tokens, split = reply.request.prompt + reply.tokens, len(reply.request.prompt)
        wanted, theirs = (
            torch.tensor(reference_logprobs(folder, tokens, reply.images, dtype))
            for dtype in (torch.float32, torch.bfloat16)
        )
        ours = torch.tensor(values(reply.prompt_logprobs + reply.logprobs))
        errors = (torch.stack([ours, theirs], 1) - wanted[:, None]).abs()
        rows["prefill"].append(errors[:split])
        rows["decode"].append(errors[split:])
    means = {phase: torch.cat(parts).mean(0).tolist() for phase, parts in rows.items()}
    print(f"mean logprob error, of plait and of transformers in bfloat16: {means}")
    assert all(ours < 1.5 * theirs for ours, theirs in means.values())
