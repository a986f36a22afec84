"""Scores, embeddings and NIM's route, from Python and over HTTP."""

import base64
import io
import random

import jsonschema
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from plait import LLM, SamplingParams
from plait.errors import RequestError
from plait.server.scoring import shared_order
from tests.support.driver import TOLERANCE, expected_logits
from tests.support.evo2 import evo2_outputs, write_evo2
from tests.support.serving import serving

OPTIONS = {"device": "cpu", "dtype": "float32", "kv_cache_memory_bytes": 32 << 20}
NIM = "/biology/arc/evo2/generate"
FORWARD = "/biology/arc/evo2/forward"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_evo2(tmp_path_factory.mktemp("evo2"))


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, **OPTIONS, max_num_batched_tokens=200)


@pytest.fixture(scope="module")
def server(folder):
    with serving(
        folder, "--device", "cpu", "--dtype", "float32", "--served-model-name", "m"
    ) as running:
        yield running


def dna(length, seed=0):
    return "".join(random.Random(seed).choices("ACGT", k=length))


def logprobs(folder, tokens):
    tokens = list(tokens)
    return (
        expected_logits(folder, tokens)[:-1]
        .log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
        .numpy()
    )


@pytest.mark.parametrize("model", ["evo2-tiny", "evo2"])
def test_the_recorded_scores(recorded, model):
    expected = load_file(recorded(model) / "expected.safetensors")
    llm = LLM(recorded(model), **OPTIONS)
    sequence = bytes(expected["ids.130"].tolist()).decode()
    names = [name for name in expected if name.startswith("score.")]
    assert len(names) == 8
    for name in names:
        _, _, reduce, *flags = name.split(".")
        (result,) = llm.score(
            sequence,
            reduce=reduce,
            prepend_bos="bos" in flags,
            average_reverse_complement="rc" in flags,
        )
        assert result.score == pytest.approx(
            expected[name].item(), abs=TOLERANCE * (130 if reduce == "sum" else 1)
        )


def test_both_strands_token_by_token(folder, llm):
    results = llm.score(
        ["AAC\nGNRt", "G"],
        reduce="sum",
        prepend_bos=True,
        average_reverse_complement=True,
        per_token=True,
        keep_case=True,
    )
    for result, strands in zip(
        results, ((b"\0AACGNRt", b"\0aYNCGTT"), (b"\0G", b"\0C")), strict=True
    ):
        forward, reverse = (logprobs(folder, strand) for strand in strands)
        assert result.token_logprobs == pytest.approx(forward, abs=TOLERANCE)
        assert result.reverse_token_logprobs == pytest.approx(reverse, abs=TOLERANCE)
        assert result.score == pytest.approx((forward.sum() + reverse.sum()) / 2, abs=TOLERANCE)


@pytest.mark.parametrize("places", [(320, 320, 320), (330, 70, 500, 200, 450, 140, 270, 400)])
def test_variants_compute_a_shared_prefix_once(folder, llm, places):
    """The window takes several steps, so only branch points found beforehand can leave the
    snapshots.
    """
    window, engine = dna(600, len(places)), llm._session._engine._engine
    sequences = [
        window,
        *(window[:at] + "NRYKMBVD"[i] + window[at + 1 :] for i, at in enumerate(places)),
        window,
    ]
    before = engine.step().stats.real_rows
    results = llm.score(sequences)
    assert engine.step().stats.real_rows - before == 600 + sum(
        600 - (at - 1) // 64 * 64 for at in places
    )
    for index in (0, 1, 2, -2, -1):
        assert results[index].score == pytest.approx(
            logprobs(folder, sequences[index].encode()).mean(), abs=2e-6
        )


def test_the_order_leaves_each_prompt_its_longest_shared_prefix():
    rng = random.Random(0)
    for _ in range(100):
        prompts = list(
            {bytes(rng.choices(b"ab", k=rng.randint(1, 6))) for _ in range(rng.randint(1, 20))}
        )
        kept, computed = {b""}, 0
        for index, branches in shared_order(prompts):
            prompt = prompts[index]
            computed += len(prompt) - max(
                len(prefix) for prefix in kept if prompt.startswith(prefix)
            )
            kept |= {prompt[:length] for length in branches}
        assert computed == len(
            {prompt[:end] for prompt in prompts for end in range(1, len(prompt) + 1)}
        )


def test_the_logits_of_a_sequence(folder):
    llm, sequence = LLM(folder, **OPTIONS, max_num_batched_tokens=300), dna(400)
    rows = expected_logits(folder, list(sequence.encode())).numpy()
    for pooling, wanted in (("none", rows), ("mean", rows.mean(0)), ("last", rows[-1])):
        (logits,) = llm.embed(sequence, layer="logits", pooling=pooling, use_tqdm=False)
        np.testing.assert_allclose(logits, wanted, atol=TOLERANCE)


def test_nims_forward_route(folder, server):
    body = {"sequence": "GATTACA", "output_layers": ["unembed", "output_layer", "blocks.2.mlp.l3"]}
    arrays = np.load(io.BytesIO(base64.b64decode(server.ok(FORWARD, body)["data"])))
    expected = evo2_outputs(folder, list(b"GATTACA"))
    for name, wanted in {
        "unembed.output": expected["logits"][None],
        "output_layer.output": expected["logits"][:, None],
        "blocks.2.mlp.l3.output": expected["blocks.2.mlp.l3"][None],
    }.items():
        assert arrays[name].shape == wanted.shape
        np.testing.assert_allclose(arrays[name], wanted, atol=TOLERANCE)
    for field, change in (("output_layers", ["blocks.99"]), ("sequence", "A" * 70_000)):
        assert server.post(FORWARD, body | {field: change}).json()["error"]["param"] == field


def test_a_text_model_is_scored_and_embedded(checkpoint):
    llm, tokens = LLM(checkpoint, **OPTIONS), [20, 300, 41, 9]
    assert llm.score(tokens, prepend_bos=True)[0].score == pytest.approx(
        logprobs(checkpoint, [1, *tokens]).mean(), abs=TOLERANCE
    )
    head = load_file(checkpoint / "model.safetensors")["lm_head.weight"].float()
    logits = torch.tensor(llm.embed(tokens, pooling="none")[0]) @ head.T
    torch.testing.assert_close(
        logits.double(), expected_logits(checkpoint, tokens), rtol=0, atol=TOLERANCE
    )


PASTED = ">chr1:5-14 soft-masked\r\nGATTa\r\ncaNNT\r\n"
READINGS = [({}, b"GATTACANNT"), ({"keep_case": True}, b"GATTacaNNT")]


@pytest.mark.parametrize(("fields", "read"), READINGS)
def test_python_reads_dna_one_way(folder, llm, fields, read):
    assert llm.score(PASTED, **fields)[0].score == pytest.approx(
        logprobs(folder, read).mean(), abs=2e-6
    )
    np.testing.assert_allclose(llm.embed(PASTED, **fields), llm.embed(list(read)), atol=2e-6)
    assert llm.generate(PASTED, SamplingParams(max_tokens=1), **fields)[0].prompt_token_ids == list(
        read
    )


@pytest.mark.slow
@pytest.mark.parametrize(("fields", "read"), READINGS)
def test_every_route_reads_dna_one_way(folder, server, fields, read):
    def ask(path, **body):
        return server.ok(path, body | fields)

    score = ask("/v1/score", sequences=PASTED)["data"][0]["score"]
    assert score == pytest.approx(logprobs(folder, read).mean(), abs=2e-6)
    vector = ask("/v1/embeddings", input=PASTED)["data"][0]["embedding"]
    assert vector == pytest.approx(
        evo2_outputs(folder, list(read))["norm"].mean(0).tolist(), abs=TOLERANCE
    )
    assert ask("/tokenize", prompt=PASTED)["tokens"] == list(read)
    (echo,) = ask("/v1/completions", prompt=PASTED, max_tokens=0, echo=True, logprobs=0)["choices"]
    assert echo["text"] == "".join(echo["logprobs"]["tokens"]) == read.decode()
    (logits,) = ask(NIM, sequence=PASTED, num_tokens=1, enable_logits=True)["logits"]
    assert logits == pytest.approx(
        expected_logits(folder, list(read))[-1].log_softmax(0).tolist(), abs=TOLERANCE
    )


def test_tokens_are_bytes_and_a_grammar_can_use_them(llm):
    params = SamplingParams(max_tokens=12, structured_outputs={"regex": "ATG[ACGT]{6}"})
    (result,) = llm.generate("|d__é N|\nac", params)
    assert result.prompt_token_ids == list("|D__É N|AC".encode())
    (output,) = result.outputs
    assert (
        len(output.text) == 9 and output.text.startswith("ATG") and set(output.text) <= set("ACGT")
    )


@pytest.mark.parametrize(
    ("method", "given", "fields", "message"),
    [
        ("score", ["ACGT", "A"], {}, r"sequences\[1\]: has one token"),
        ("score", [""], {"prepend_bos": True}, "is empty"),
        ("score", "A" * 1024, {"prepend_bos": True}, "1025 tokens"),
        ("score", "AC|D__X|GT", {"average_reverse_complement": True}, r"'\|', at offset 2"),
        ("score", ["AC", "ACGU"], {}, r"sequences\[1\]: line 1, column 4: 'U'"),
        ("embed", "a protein", {}, r"input\[0\]: .* is not a base"),
        ("score", [65, 2**40], {}, "out of vocabulary"),
        ("score", "ACGT", {"reduce": "max"}, "reduce: should be 'mean' or 'sum'"),
        ("score", "ACGT", {"reduce_method": "sum"}, "reduce_method: is not one of"),
        ("embed", "ACGT", {"layer": "blocks.4"}, r"blocks\.N\.mlp\.l3.*from 0 to 3"),
        ("embed", [""], {}, r"input\[0\]: has no tokens"),
        ("embed", None, {}, "input: should be a string"),
    ],
)
def test_mistakes_name_their_field(llm, method, given, fields, message):
    with pytest.raises(RequestError, match=message):
        getattr(llm, method)(given, **fields)


@pytest.mark.slow
def test_scores_over_http(folder, server):
    sequences = [dna(150), "GATTACA", dna(150)[:140] + "N"]
    reply = server.ok("/v1/score", {"sequences": sequences})
    wanted = [
        pytest.approx(logprobs(folder, each.encode()).mean(), abs=TOLERANCE) for each in sequences
    ]
    assert reply["data"] == [{"index": index, "score": score} for index, score in enumerate(wanted)]
    assert reply["usage"] == {
        "prompt_tokens": 298,
        "total_tokens": 298,
        "prompt_tokens_details": {"cached_tokens": 128},
    }


@pytest.mark.slow
def test_embeddings_through_the_openai_client(folder, server):
    import openai

    rows = evo2_outputs(folder, list(b"GATTACA"))["blocks.2.mlp.l3"].numpy()
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    for pooling, wanted in (("mean", rows.mean(0)), ("last", rows[-1])):
        extra = {"layer": "blocks.2.mlp.l3", "pooling": pooling}
        reply = client.embeddings.create(model="m", input=["AC", "GATTACA"], extra_body=extra)
        assert (
            reply.data[1].embedding == pytest.approx(wanted, abs=TOLERANCE)
            and reply.usage.prompt_tokens == 9
        )
    body = {"input": "GATTACA", "layer": "blocks.2.mlp.l3", "pooling": "none"}
    nested = server.ok("/v1/embeddings", body)["data"][0]["embedding"]
    np.testing.assert_allclose(nested, rows, atol=TOLERANCE)
    packed = server.ok("/v1/embeddings", body | {"encoding_format": "base64"})["data"][0][
        "embedding"
    ]
    assert base64.b64decode(packed) == np.array(nested, "<f4").tobytes()


@pytest.mark.slow
def test_the_openapi_description_fits(server):
    description = server.http.get("/openapi.json").json()
    bodies = {
        "/v1/score": {"sequences": ["AC"], "per_token": True},
        "/v1/embeddings": {"input": [65]},
    }
    for path, body in (bodies | {NIM: {"sequence": "A", "num_tokens": 1}}).items():
        operation = description["paths"][path]["post"]
        for value, part in (
            (body, operation["requestBody"]),
            (server.ok(path, body), operation["responses"]["200"]),
        ):
            schema = part["content"]["application/json"]["schema"]
            jsonschema.validate(value, schema | {"components": description["components"]})


@pytest.mark.slow
def test_the_nim_route(folder, server):
    flags = {
        "enable_logits": True,
        "enable_sampled_probs": True,
        "enable_elapsed_ms_per_token": True,
    }
    reply = server.ok(NIM, {"sequence": "acgt", "num_tokens": 8, "top_k": 1, **flags})
    tokens = np.argmax(reply["logits"], 1).tolist()
    wanted = expected_logits(folder, [*b"ACGT", *tokens])[3:-1].log_softmax(1)
    np.testing.assert_allclose(reply["logits"], wanted, atol=TOLERANCE)
    assert reply["sequence"] == "".join(chr(max(token, 32)) for token in tokens)
    assert reply["sampled_probs"] == pytest.approx(wanted.amax(1).exp().tolist(), abs=TOLERANCE)
    assert (
        len(reply["elapsed_ms_per_token"]) == 8
        and abs(sum(reply["elapsed_ms_per_token"]) - reply["elapsed_ms"]) <= 5
    )
    assert server.http.get("/v1/health/ready").json() == {"status": "ready"}
    first, same, other = (
        server.ok(NIM, {"sequence": "ACGT", "top_k": 0, "random_seed": seed}) for seed in (1, 1, 2)
    )
    assert first["sequence"] == same["sequence"] != other["sequence"]
    assert len(first["sequence"]) == 100 and first["logits"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/score", {}, "sequences"),
        ("/v1/score", {"sequences": []}, "sequences"),
        ("/v1/score", {"sequences": ["AC", 5]}, "sequences"),
        ("/v1/score", {"sequences": ["AC"] * 2049}, "sequences"),
        ("/v1/score", {"sequences": "AC", "reduce_method": "sum"}, "reduce_method"),
        ("/v1/embeddings", {"input": "AC", "layer_names": ["blocks.1"]}, "layer_names"),
        ("/v1/embeddings", {"input": "AC", "output_layers": ["blocks.1"]}, "output_layers"),
        ("/v1/embeddings", {"input": "AC", "layer": "nowhere"}, "layer"),
        ("/v1/embeddings", {"input": "AC", "dimensions": 8}, "dimensions"),
        ("/v1/embeddings", {"input": ["A" * 1000] * 400, "pooling": "none"}, "input"),
        ("/v1/score", {"sequences": ["AC", ">a\nAC\n>b\nGT"]}, "sequences[1]"),
        ("/v1/embeddings", {"input": "AC-GT"}, "input[0]"),
        ("/v1/completions", {"prompt": "Hello"}, "prompt"),
        ("/tokenize", {"prompt": "Hello"}, "prompt"),
        (NIM, {"sequence": "Hello"}, "sequence"),
        (NIM, {"sequence": ""}, "sequence"),
        (NIM, {"sequence": "AC", "num_tokens": 5000}, "num_tokens"),
    ],
)
def test_mistakes_over_http(server, path, body, param):
    response = server.post(path, body)
    assert response.status_code == 400 and response.json()["error"]["param"] == param
