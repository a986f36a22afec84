"""Pacing, on a make-believe device whose steps cost exactly what the pacer is told."""

import pytest

from plait.scheduler.policy.pacing import HOST_MARGIN, LEAST_CHUNK, ROW_UNIT, Pacer, PrefillCosts
from tests.support.simulation import Simulation, make_limits, text

COSTS = PrefillCosts(step=5, token=0.025, pair=1e-6, decode=0.5)
LIMITS = make_limits(blocks=400, budget=8192, max_num_seqs=64)


def milliseconds(plan):
    tokens = sum(extend.count for extend in plan.extends)
    pairs = sum(extend.count * (extend.num_computed + extend.count / 2) for extend in plan.extends)
    return COSTS.step + COSTS.token * tokens + COSTS.pair * pairs + COSTS.decode * len(plan.decodes)


def prefill_plans(pacer, prompts, streams=3, cached=(), **settings):
    """The steps that prefill these prompts, which arrive together while others are decoding."""
    sim = Simulation(LIMITS, pacer=pacer, **settings)
    for prompt in cached:
        sim.run(prompt)
    running = [sim.submit(text(5, seed), 1000, group=seed) for seed in range(streams)]
    sim.step()
    requests = [sim.submit(prompt, 2, group=streams + n) for n, prompt in enumerate(prompts)]
    plans = []
    while not all(request.done for request in requests):
        plans.append(sim.step())
    assert all(list(request.tokens) == sim.cold(request) for request in requests)
    assert not any(request.done for request in running)
    return [plan for plan in plans if plan.extends]


def chunks(plans):
    return [sum(extend.count for extend in plan.extends) for plan in plans]


@pytest.mark.parametrize("lengths", [[32_000], [900] * 20, [24_000, 500, 700, 3000]])
def test_the_longest_gap_is_halved_in_not_many_more_steps(lengths):
    prompts = [text(length, 10 + n) for n, length in enumerate(lengths)]
    unpaced, paced = prefill_plans(Pacer(), prompts), prefill_plans(Pacer(COSTS), prompts)
    longest = max(map(milliseconds, unpaced))
    assert 0.35 * longest < max(map(milliseconds, paced)) < 0.55 * longest
    assert len(paced) <= 2.5 * len(unpaced)


@pytest.mark.parametrize("deterministic", [False, True])
def test_chunks_shrink_with_depth_to_keep_a_given_gap(deterministic):
    plans = prefill_plans(Pacer(COSTS, 120), [text(30_000, 9)], deterministic=deterministic)
    assert max(map(milliseconds, plans)) <= 120
    assert chunks(plans)[0] > 1.9 * chunks(plans)[-2]
    assert deterministic or (chunks(plans)[0] + 3) % ROW_UNIT == 0


def test_the_rows_of_drafts_count_towards_a_given_gap():
    decodes, drafts, budget = 60, 60 * 7, 7000
    pacer = Pacer(COSTS, 105)
    pacer.begin_step(decodes, decodes + drafts, budget)
    tokens = pacer.affordable(0, 20_000, budget)
    assert 80 < COSTS.step + COSTS.decode * decodes + COSTS.token * (drafts + tokens) <= 105


def chunk_beside_decodes(costs, decodes=90, drafts=3):
    pacer, rows = Pacer(costs), decodes * (1 + drafts)
    pacer.begin_step(decodes, rows, 8192 - rows)
    return pacer.affordable(0, 1500, 8192 - rows), rows - decodes


@pytest.mark.parametrize(("decodes", "drafts"), [(8, 0), (90, 3), (256, 3)])
@pytest.mark.parametrize("token", [0.012, 0.028])
def test_a_paced_step_outlasts_its_launch_but_no_more_than_it_must(decodes, drafts, token):
    costs = PrefillCosts(step=5, token=token, pair=0, decode=0.06)
    usual, _ = chunk_beside_decodes(costs, decodes, drafts)
    for launch in range(1, 80):
        tokens, rows = chunk_beside_decodes(costs._replace(launch=launch), decodes, drafts)
        step_ms = costs.step + token * (tokens + rows) + costs.decode * decodes
        assert step_ms >= HOST_MARGIN * launch
        assert tokens == usual or step_ms - token * ROW_UNIT < HOST_MARGIN * launch


def test_costs_that_a_slow_host_has_flattened_do_not_starve_prompts():
    """Timed while the device waited for launches, a step seems to be all fixed cost."""
    tokens, _ = chunk_beside_decodes(PrefillCosts(step=44, token=0.0026, pair=0, decode=0.057))
    assert tokens > 7000


def test_a_cache_hit_is_priced_at_its_depth():
    document = text(20_000, 9)
    plans = prefill_plans(Pacer(COSTS, 100), [document + text(3000, 8)], cached=[document])
    assert sum(chunks(plans)) < 3100 and max(map(milliseconds, plans)) <= 100


def test_nothing_is_shortened_while_nobody_decodes():
    assert chunks(prefill_plans(Pacer(COSTS, 1), [text(9000, 9)], streams=0)) == [8192, 808]


def test_in_a_gap_too_short_for_anything_a_long_and_a_short_prompt_both_advance():
    plans = prefill_plans(Pacer(COSTS, 1), [text(900, 9), text(200, 8)], deterministic=True)
    assert max(chunks(plans)) == LEAST_CHUNK and len(plans[0].extends) == 2
