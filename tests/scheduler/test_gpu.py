"""The whole engine on a GPU: bfloat16, Triton kernels, tuning and CUDA graphs."""

import json
import random
import statistics
from unittest import mock

import pytest
import torch

from plait.layers.kernels.gemm import matmul
from tests.support.checkpoints import write_checkpoint
from tests.support.driver import Driver, random_tokens, values
from tests.support.packed import FIXTURES, dequantized_copy
from tests.support.reference import reference_logits

pytestmark = pytest.mark.gpu

MEAN_ERROR = 0.02
GPU = {
    "device": "cuda",
    "dtype": "bfloat16",
    "kv_cache_memory_bytes": 1 << 30,
    "max_model_len": 2048,
    "max_num_seqs": 24,
}

NEMOTRON_H_8B = {
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
}
NANO_4B = {
    "hidden_size": 3136,
    "intermediate_size": 12544,
    "mamba_num_heads": 96,
    "mamba_head_dim": 80,
}
REAL = {
    "ssm_state_size": 128,
    "n_groups": 8,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "hybrid_override_pattern": "M-*M",
}


def mean_errors(folder, replies):
    """Of the prompts' logprobs, which prefill made, and of the outputs', which decode made."""
    prefill, decode = [], []
    for reply in replies:
        assert reply.error is None
        tokens, split = reply.request.prompt + reply.tokens, len(reply.request.prompt)
        wanted = reference_logits(folder, tokens)[:-1].log_softmax(1)[
            range(len(tokens) - 1), tokens[1:]
        ]
        errors = (
            (torch.tensor(values(reply.prompt_logprobs + reply.logprobs)) - wanted).abs().tolist()
        )
        prefill += errors[:split]
        decode += errors[split:]
    print(
        f"mean logprob error: prefill {statistics.fmean(prefill):.4f}, decode "
        f"{statistics.fmean(decode):.4f}"
    )
    return statistics.fmean(prefill), statistics.fmean(decode)


def output_errors(folder, replies):
    """With no prompt scored, only first tokens come from a prefill's narrowed rows, so they are
    judged apart.
    """
    first, later = [], []
    for reply in replies:
        assert reply.error is None
        count = reply.request.sampling.max_tokens
        assert len(reply.tokens) == count
        logits = reference_logits(folder, reply.request.prompt + reply.tokens)[-count - 1 : -1]
        errors = (
            torch.tensor(values(reply.logprobs)) - logits.log_softmax(1)[range(count), reply.tokens]
        ).abs()
        first += errors[:1].tolist()
        later += errors[1:].tolist()
    print(
        f"mean logprob error: first tokens {statistics.fmean(first):.4f}, later "
        f"{statistics.fmean(later):.4f}"
    )
    return statistics.fmean(first), statistics.fmean(later)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("nemotron-h-tiny", {}),
        ("nemotron-3-tiny", {}),
        ("nemotron-h-tiny", {"max_num_batched_tokens": 100, "speculative_tokens": 4}),
        ("dense", {"max_num_batched_tokens": 100, "speculative_tokens": 4}),
    ],
)
def test_recorded_checkpoints(recorded, name, options):
    folder = recorded(name)
    cases, driver = (
        json.loads((folder / "expected.json").read_text()),
        Driver(folder, **GPU | options),
    )
    scored = [
        driver.submit(case["prompt"] + case["greedy"], 0, prompt_logprobs=0) for case in cases
    ]
    driver.drain()
    pairs = [
        zip(values(r.prompt_logprobs), case["logprobs"], strict=True)
        for r, case in zip(scored, cases, strict=True)
    ]
    assert statistics.fmean(abs(a - b) for pair in pairs for a, b in pair) < MEAN_ERROR
    replies = []
    for case in cases:  # one a step, so that prefills mix with decodes
        replies.append(driver.submit(case["prompt"], 40, prompt_logprobs=0))
        driver.step()
    driver.drain()
    assert max(mean_errors(folder, replies)) < MEAN_ERROR
    assert driver.stats.pad_rows > 0 and driver.stats.late_compilations == 0


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("name", ["nemotron-h-tiny", "nemotron-3-tiny", "dense"])
def test_trailing_blocks_on_the_sampled_rows_alone(recorded, name, eager):
    folder, replies = recorded(name), []
    driver = Driver(
        folder, **GPU, max_num_batched_tokens=64, enforce_eager=eager, enable_prefix_caching=False
    )
    trailing = driver.engine.worker.runner.trailing
    with (
        mock.patch.object(trailing, "run_before", wraps=trailing.run_before) as begin,
        mock.patch.object(trailing, "run", wraps=trailing.run) as finish,
    ):
        for case in json.loads((folder / "expected.json").read_text()):
            for more in (0, 5, 10):
                replies.append(driver.submit(case["prompt"] + case["greedy"][:more], 6))
                driver.step()
        driver.drain()
    assert {call.args[-1].batch.rows for call in finish.call_args_list} > {
        0,
        1,
    } and begin.called == eager
    assert max(output_errors(folder, replies)) < MEAN_ERROR
    assert driver.stats.late_compilations == 0


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("dense", REAL | NEMOTRON_H_8B | {"num_attention_heads": 32}),
        ("dense", REAL | NANO_4B | {"num_attention_heads": 40}),
        # Tied, its random logits would be so large that transformers in bfloat16 is itself off by
        # 0.1.
        (
            "llama",
            {
                "hidden_size": 576,
                "intermediate_size": 1536,
                "head_dim": 64,
                "tie_word_embeddings": False,
            },
        ),
    ],
    ids=["8b", "4b", "llama"],
)
def test_real_widths_on_the_tuned_path(tmp_path, kind, shape):
    folder = write_checkpoint(tmp_path, kind, **shape, dtype="bfloat16")
    driver = Driver(folder, **GPU, max_num_batched_tokens=256)
    replies = [
        driver.submit(random_tokens(n, n), 36, prompt_logprobs=0, temperature=1.0)
        for n in (3, 70, 200)
    ]
    driver.drain()
    assert max(mean_errors(folder, replies)) < MEAN_ERROR


def test_a_prefill_under_a_graph_at_real_widths(tmp_path):
    shape = REAL | NEMOTRON_H_8B | {"num_attention_heads": 32, "hybrid_override_pattern": "M-*"}
    folder = write_checkpoint(tmp_path, "dense", **shape, dtype="bfloat16")
    driver = Driver(folder, **GPU, max_num_batched_tokens=512, autotune="off")
    with mock.patch.object(matmul, "multiply", wraps=matmul.multiply) as multiply:
        reply = driver.run(random_tokens(500, 0), 4, temperature=1.0, seed=0, prompt_logprobs=0)
    assert not any(call.args[4] for call in multiply.call_args_list), "the MLP ran outside a graph"
    assert mean_errors(folder, [reply])[0] < MEAN_ERROR


@pytest.mark.parametrize("name", ["nemotron-3-tiny", "dense"])
def test_long_prefills_under_graphs_beside_decodes(recorded, name):
    folder, replies = recorded(name), []
    driver = Driver(folder, **GPU, max_num_batched_tokens=2048, max_token_gap="off")
    cases = json.loads((folder / "expected.json").read_text())
    text = [token for case in cases for token in case["prompt"] + case["greedy"]] * 20
    runner = driver.engine.worker.runner
    with mock.patch.object(runner, "forward", wraps=runner.forward) as forward:
        for start, length in enumerate((1100, 1400, 1700, 2000)):
            replies.append(driver.submit(text[start : start + length], 12, prompt_logprobs=0))
            driver.step()
        driver.drain()

    replayed = {call.args[0].rows for call in forward.call_args_list if not call.kwargs["eager"]}
    assert replayed >= {1152, 1408, 1792, 2048}
    assert max(mean_errors(folder, replies)) < MEAN_ERROR
    assert driver.stats.late_compilations == 0


def test_a_prefill_under_a_graph_beside_more_than_64_decodes(recorded):
    folder = recorded("nemotron-3-tiny")
    driver = Driver(folder, **GPU | {"max_num_seqs": 100}, max_token_gap="off")
    cases = json.loads((folder / "expected.json").read_text())
    text = [token for case in cases for token in case["prompt"] + case["greedy"]] * 20
    replies = [driver.submit(text[start : start + 9], 12) for start in range(70)]
    driver.step()
    runner = driver.engine.worker.runner
    with mock.patch.object(runner, "forward", wraps=runner.forward) as forward:
        for length in (300, 1200):
            replies.append(driver.submit(text[length : 2 * length], 6))
            driver.step()
    driver.drain()

    steps = [(len(call.args[0].decodes), call.kwargs["eager"]) for call in forward.call_args_list]
    assert steps == [(100, False)] * 2
    assert max(output_errors(folder, replies)) < MEAN_ERROR


def test_narrowed_rows_and_the_wide_tile_at_real_widths(tmp_path):
    """One step of 480 rows, for which the tuner may pick the wide tile in Nano-4B's MLP.

    Here it has no other.
    """
    shape = REAL | NANO_4B | {"num_attention_heads": 40, "hybrid_override_pattern": "M-*-"}
    folder, candidates = (
        write_checkpoint(tmp_path, "dense", **shape, dtype="bfloat16"),
        matmul.candidates,
    )
    if matmul.WIDE not in candidates(
        512, shape["intermediate_size"], shape["hidden_size"], 2, False, True, False
    ):
        pytest.skip("the wide tile does not fit this GPU")

    def only_wide(*shape):
        return (matmul.WIDE,) if matmul.WIDE in candidates(*shape) else candidates(*shape)

    with mock.patch.object(matmul, "candidates", only_wide):
        driver = Driver(
            folder,
            **GPU,
            max_num_batched_tokens=512,
            enable_prefix_caching=False,
            enforce_eager=True,
        )
        with mock.patch.object(matmul, "multiply", wraps=matmul.multiply) as multiply:
            replies = [
                driver.submit(random_tokens(40, seed), 4, temperature=1.0, seed=seed)
                for seed in range(12)
            ]
            driver.drain()
    ups = [(call.args[0], len(call.args[1])) for call in multiply.call_args_list if call.args[4]]
    assert ups[0] == (matmul.WIDE, 480) and ups[1][1] <= 16
    assert max(output_errors(folder, replies)) < MEAN_ERROR


@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-nvfp4", "auto-round-w4a16-asym"])
def test_packed_weights_against_their_dequantized_copy(tmp_path, name):
    # FP8 experts round their inputs from 17 rows on, and a graph would pad to 32.
    rows = (
        {"max_num_batched_tokens": 16, "enforce_eager": True}
        if "fp8" in name
        else {"max_num_batched_tokens": 64}
    )
    driver = Driver(FIXTURES / name, **GPU, **rows)
    prompts = [random_tokens(n, n, driver.engine.ready.vocab_size) for n in (3, 70, 200)]
    replies = [
        driver.submit(prompt, 20 + len(prompt) // 10, prompt_logprobs=0, temperature=1.0)
        for prompt in prompts
    ]
    driver.drain()
    assert max(mean_errors(dequantized_copy(FIXTURES / name, tmp_path), replies)) < MEAN_ERROR


@pytest.mark.parametrize("autotune", ["runtime", "100,1000", "off"])
def test_nothing_compiles_or_tunes_once_ready(tmp_path, autotune):
    driver, rng = (
        Driver(write_checkpoint(tmp_path, "moe"), **GPU, autotune=autotune),
        random.Random(0),
    )
    tuner = driver.engine.worker.model.runtime.tuner
    measured = tuner.measured
    for length in (1, 16, 17, 64, 65, 2000, *(rng.randint(1, 1500) for _ in range(60))):
        for _ in range(rng.choice((1, 1, 6))):
            settings = rng.choice(
                ({}, {"temperature": 1.0, "top_p": 0.9}, {"prompt_logprobs": 2, "logprobs": 3})
            )
            driver.submit(random_tokens(length, rng.randrange(4)), rng.randint(1, 40), **settings)
        driver.step()
    driver.drain()
    assert driver.stats.prefix_hits > 0
    assert (driver.stats.late_compilations, tuner.measured) == (0, measured)
