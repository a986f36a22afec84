"""Prompt embeddings in the engine. Placeholders stand for tokens that the reference sees."""

import pytest

from plait.scheduler.messages import Embeds, NewRequest, Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.driver import PLACEHOLDER, Driver, random_tokens


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Driver(write_checkpoint(tmp_path_factory.mktemp("embeds")), max_num_batched_tokens=37)


def test_rows_find_their_places_across_chunks_and_requests(driver):
    plain = driver.submit(random_tokens(5, 0), 9)
    scattered = driver.submit(random_tokens(120, 1), embed=[0, 31, 32, 33, 34, 119])
    whole = driver.submit(random_tokens(50, 2), embed=range(50))
    driver.drain()
    driver.check(plain, scattered, whole)


def test_the_cache_tells_embeddings_apart(driver):
    prompt = random_tokens(140, 3)
    changed = [*prompt[:10], prompt[10] + 1, *prompt[11:]]
    replies = [driver.run(tokens, embed=[10, 130]) for tokens in (prompt, prompt, changed)]
    assert [reply.cached_tokens for reply in replies] == [0, 128, 0]
    driver.check(*replies)


def test_a_generated_placeholder_is_an_ordinary_token_after_preemption(driver):
    reply = driver.submit(random_tokens(6, 4), 8, embed=[2], logit_bias={PLACEHOLDER: 100})
    while len(reply.tokens) < 3:
        driver.step()
    driver.policy.preempt(driver.policy.running[0])
    driver.drain()
    assert reply.tokens == [PLACEHOLDER] * 8
    driver.check(reply)


def test_a_wrong_count_fails_only_its_request(driver):
    driver.engine.submit(NewRequest(-1, [3, 3], Sampling(1), embeds=Embeds(bytes(4 * 64), 3)))
    (output,) = driver.engine.step().outputs
    assert output.finish_reason == "error" and "each placeholder" in output.error
