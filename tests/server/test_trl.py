"""TRL's own vLLM client, against a live server."""

import pytest

from tests.support.driver import TOLERANCE, random_tokens
from tests.support.reference import reference_logits
from tests.support.serving import serving

PROMPT = random_tokens(150, 0)
TEMPERATURE = 0.7


@pytest.mark.slow
def test_it_generates_scores_and_resets(checkpoint, monkeypatch):
    pytest.importorskip("trl", minversion="1.20")
    from trl.generation import vllm_client

    def assert_equal_the_reference(logprobs, tokens, temperature):
        logits = reference_logits(checkpoint, PROMPT + tokens)[len(PROMPT) - 1 : -1]
        wanted = (logits / temperature).log_softmax(1)[range(len(tokens)), tokens].tolist()
        assert [value for (value,) in logprobs] == pytest.approx(wanted, abs=TOLERANCE)

    def cached_tokens():
        usage = server.complete(PROMPT, max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    # Only its weight transfer uses the vllm package.
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda **_: True)
    flags = "--enable-control-api", "--logprobs-mode", "processed_logprobs", "--max-logprobs", -1
    with serving(checkpoint, "--device", "cpu", *flags) as server:
        client = vllm_client.VLLMClient(server.url)
        with client.session:
            assert client.get_world_size() == 1
            assert client.get_server_info()["weight_transfer_config"] == {"backend": "nccl"}

            group = client.generate([PROMPT], n=3, temperature=TEMPERATURE, max_tokens=8)
            assert group["prompt_ids"] == [PROMPT] and len(group["completion_ids"]) == 3
            for tokens, logprobs in zip(group["completion_ids"], group["logprobs"], strict=True):
                assert_equal_the_reference(logprobs, tokens, TEMPERATURE)

            scored = client.get_sequence_logprobs([PROMPT + tokens], [len(PROMPT)])
            assert_equal_the_reference(scored["actual_logprobs"][0], tokens, temperature=1)

            assert cached_tokens()
            client.reset_prefix_cache()
            assert not cached_tokens()
