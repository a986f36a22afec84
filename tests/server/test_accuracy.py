"""Whole servers against outside references."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tests.support.serving import serving, tool

pytestmark = pytest.mark.slow

CPU = ("--device", "cpu", "--dtype", "float32")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED = ("nemotron-h-tiny", "nemotron-3-tiny")
SETTINGS = ("default", "16 a step", "100 a step", "small pool")
SMALL_POOLS = {"nemotron-h-tiny": 2_400_000, "nemotron-3-tiny": 1_400_000, "dense": 800_000}


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        *itertools.product(TRAINED, SETTINGS),
        ("moe", "100 a step"),
        ("dense", "small pool"),
        *itertools.product(["qwen3.5-tiny"], [*SETTINGS[:3], "drafts on two ranks"]),
        ("qwen", "16 a step"),
    ],
)
def test_tiny_checkpoints_reproduce_their_references(recorded, name, setting):
    flags = {
        "default": (),
        "16 a step": ("--max-num-batched-tokens", 16),
        "100 a step": ("--max-num-batched-tokens", 100),
        "small pool": ("--kv-cache-memory-bytes", SMALL_POOLS.get(name), "--max-model-len", 768),
        "drafts on two ranks": ("--speculative-tokens", 3, "--tensor-parallel-size", 2),
    }[setting]
    folder = recorded(name)
    cases = json.loads((folder / "expected.json").read_text())
    with serving(folder, *CPU, *flags) as server:

        def check(batch, echo, salt):
            fields = {
                "temperature": 0,
                "max_tokens": 40,
                "ignore_eos": True,
                "logprobs": 0,
                "return_token_ids": True,
            }
            reply = server.complete(
                [case["prompt"] for case in batch], echo=echo, cache_salt=salt, **fields
            )
            for case, choice in zip(batch, reply["choices"], strict=True):
                assert choice["token_ids"] == case["greedy"]
                expected = case["logprobs"] if echo else case["logprobs"][-40:]
                assert choice["logprobs"]["token_logprobs"][echo:] == pytest.approx(
                    expected, abs=2e-4
                )
            usage = reply["usage"]
            assert usage["prompt_tokens"] == sum(len(case["prompt"]) for case in batch)
            assert usage["completion_tokens"] == 40 * len(batch)
            assert usage["prompt_tokens_details"]["cached_tokens"] < usage["prompt_tokens"]

        check(cases, True, "together")
        # At once again, on separate connections, with cache hits.
        with ThreadPoolExecutor(len(cases)) as pool:
            list(pool.map(lambda case: check([case], False, "together"), cases))
        if setting != "small pool":
            assert server.metric("prefix_cache_hits_total") > 0
        if setting == "drafts on two ranks":
            drafted = server.metric("spec_decode_num_draft_tokens_total")
            assert 0 < server.metric("spec_decode_num_accepted_tokens_total") < drafted
        if setting == "default":
            for number, case in enumerate(cases):
                check([case], True, f"alone {number}")
        if setting == "small pool":
            check(cases[::-1], True, "reversed")
            check(cases * 2, True, "twice")
            # Those may or may not preempt, by the order in which they arrive. These are alike:
            # they fill the pool with a page each, and then all need another.
            nearly_a_page = min(cases, key=lambda case: abs(len(case["prompt"]) - 63))
            check([nearly_a_page] * 16, True, "crowd")
            assert server.metric("num_preemptions_total") > 0
        server.wait_until_idle()


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        (("--kv-cache-memory-bytes", 930_000, "--speculative-tokens", 0), 80),
        # Drafts let one request run ahead, and it must not end before the others need a block.
        (("--kv-cache-memory-bytes", 2_100_000), 240),
    ],
    ids=["plain", "with its MTP head"],
)
def test_a_preempted_qwen_goes_on_as_if_it_had_run_alone(recorded, flags, tokens):
    """No case outgrows a block of 128 tokens within its record, so these run on past it."""
    folder = recorded("qwen3.5-tiny")
    cases = json.loads((folder / "expected.json").read_text())
    cases = [case for case in cases if 63 <= len(case["prompt"]) <= 65]
    fields = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0}
    with serving(folder, *CPU, "--max-model-len", 768, *flags) as server:

        def logprobs(batch):
            reply = server.complete([case["prompt"] for case in batch], **fields)
            return [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]]

        together = logprobs(cases)
        assert server.metric("num_preemptions_total") > 0
        for case, found in zip(cases, together, strict=True):
            assert found[:40] == pytest.approx(case["logprobs"][-40:], abs=2e-4)
            assert found == pytest.approx(logprobs([case])[0], abs=2e-4)
        server.wait_until_idle()


@pytest.fixture(scope="module")
def smol():
    """SmolLM2's tokenizer and model in transformers, and an SDK client of plait serving it."""
    transformers = pytest.importorskip("transformers", minversion="5.26")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{SMOL} cannot be downloaded: {error}")
    with (
        serving(SMOL, *CPU) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):
        yield tokenizer, model, client


@pytest.mark.parametrize(
    "question", ["What is the capital of France?", "Write a Python function that adds two numbers."]
)
def test_smollm2_chats_as_in_transformers(smol, question):
    tokenizer, model, client = smol
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=24)[
        0, inputs["input_ids"].shape[1] :
    ]
    request = {"model": SMOL, "messages": messages, "temperature": 0, "max_tokens": 24}
    (choice,) = client.chat.completions.create(
        **request, extra_body={"return_token_ids": True}
    ).choices
    assert choice.token_ids == expected.tolist()
    streamed = "".join(
        c.choices[0].delta.content or ""
        for c in client.chat.completions.create(**request, stream=True)
    )
    assert (
        choice.message.content == streamed == tokenizer.decode(expected, skip_special_tokens=True)
    )


def test_smollm2_makes_a_forced_call_though_its_template_has_no_tools(smol):
    messages = [{"role": "user", "content": "What time is it in Oslo?"}]
    request = {"model": SMOL, "messages": messages, "temperature": 0, "max_tokens": 60}
    (choice,) = (
        smol[2].chat.completions.create(**request, tools=[tool()], tool_choice="required").choices
    )
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"city": "Oslo"}
