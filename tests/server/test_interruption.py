"""`plait.LLM` after an exception at an arbitrary line of plait's code, as Ctrl-C raises one."""

import contextlib
import random
import sys
import weakref
from pathlib import Path

import pytest

import plait
from plait import SamplingParams
from plait.errors import PlaitError
from tests.support.driver import TOLERANCE, random_tokens

PACKAGE = Path(plait.__file__).parent
GREEDY = {"temperature": 0, "max_tokens": 2, "logprobs": 0}
PROMPTS = [random_tokens(140, 0), [9, 10]]


def interrupted(call, at, within):
    """Raises KeyboardInterrupt at the `at`th line that runs in those folders. Returns the count."""
    lines, folders = 0, tuple(str(PACKAGE / folder) for folder in within)

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.startswith(folders):
            return None
        lines += event == "line"
        if lines == at:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    with contextlib.suppress(KeyboardInterrupt):
        sys.settrace(trace)
        try:
            call()
        finally:
            sys.settrace(before)
    return lines


def check_interruptions(llm, trials, within):
    def generate(salt):
        params = [
            SamplingParams(**GREEDY, cache_salt=salt, prompt_logprobs=0, n=2),
            SamplingParams(**GREEDY, cache_salt=salt, structured_outputs={"regex": "[a-z]{9}"}),
        ]
        results = llm.generate(PROMPTS, params, use_tqdm=False)
        scores = [*results[0].prompt_logprobs[1:]]
        scores += [
            entry for result in results for each in result.outputs for entry in each.logprobs
        ]
        return [number for entry in scores for pair in entry.items() for number in pair]

    wanted, rng = generate(f"{within} cold"), random.Random(0)
    lines = interrupted(lambda: generate(f"{within} counted"), -1, within)
    for trial in range(trials):
        salt = f"{within} {trial}"
        for at in (rng.randint(1, lines), rng.randint(1, 200))[: 1 + trial % 2]:  # Ctrl-C twice
            interrupted(lambda salt=salt: generate(salt), at, within)
        assert generate(salt) == pytest.approx(wanted, abs=TOLERANCE), trial


@pytest.mark.parametrize("trials", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_an_exception_at_any_line_changes_no_later_result(checkpoint, trials):
    with plait.LLM(checkpoint, device="cpu", max_num_seqs=4, max_num_batched_tokens=100) as llm:
        check_interruptions(llm, trials // 2, ["."])
        check_interruptions(llm, trials // 2, ["scheduler"])
        engine = llm._session._engine._engine
        engine.step()
        assert not engine.busy and engine.policy.pool.usage == 0
        engine.policy.pool.audit()


@pytest.mark.slow
def test_several_ranks_outlast_an_exception_at_any_line(checkpoint):
    with plait.LLM(checkpoint, device="cpu", data_parallel_size=2) as llm:
        check_interruptions(llm, 8, ["llm.py", "server/engine_client/session.py"])
        check_interruptions(llm, 40, ["server/engine_client"])


def test_closing_frees_the_model_and_refuses_further_work(checkpoint):
    with plait.LLM(checkpoint, device="cpu", max_num_seqs=1) as llm:
        llm.generate("a", use_tqdm=False)
        weights = weakref.ref(llm._session._engine._engine.worker.model.embedding)
    assert weights() is None
    llm.close()
    with pytest.raises(PlaitError, match="closed"):
        llm.generate("a", use_tqdm=False)
