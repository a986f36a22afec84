from types import SimpleNamespace

import pytest
import torch

from plait.constants import PAGE
from plait.layers.kernels.moe import route
from plait.layers.kernels.moe.record import record_routes
from tests.support.experts import Gate, Pick, by_row, normal

EARLY = route.FEWEST_ROWS[0]._replace(split=128)  # a tile is half as deep in float32


def assert_exact(gate, x, routes):
    experts, shares = (found[: len(x)] for found in by_row(routes))
    wanted_experts, wanted_shares, margin = gate.exact(x)
    clear = margin > 4e-6  # closer than this, float32 cannot tell
    assert clear.float().mean() > 0.5
    assert torch.equal(experts[clear], wanted_experts[clear])
    torch.testing.assert_close(shares[clear].double(), wanted_shares[clear], rtol=1e-5, atol=0)


@pytest.mark.parametrize("tiles", (*route.FEW_ROWS, EARLY, *route.MANY_ROWS))
@pytest.mark.parametrize(("experts", "top_k", "normalise"), [(6, 2, True), (40, 7, False)])
def test_kernel_and_reference_choose_as_float64_does(
    device, monkeypatch, tiles, experts, top_k, normalise
):
    monkeypatch.setattr(route, "FEWEST_ROWS", (tiles,))
    gate = Gate.random(experts, 328, top_k, device, normalise=normalise)
    x = normal(20, 328, device=device)
    x[17:] = torch.nan
    routes = gate.route(x, real=17)
    ref = route.route_ref(x, gate.router, torch.tensor([17]), torch.empty_like(routes.counts))
    for found in (routes, ref):
        assert_exact(gate, x[:17], found)
        assert found.counts.sum() == 17 * top_k


@pytest.mark.parametrize("normalise", [True, False])
@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(6, 2), (512, 10)])
def test_softmax_with_a_gated_shared_expert(device, reference, experts, top_k, normalise):
    """The second of two ranks lists its half of the experts, and then the shared one."""
    weight, x = normal(experts + 1, 40, device=device, seed=1), normal(4, 40, device=device) / 4
    held, bias = experts // 2, weight.new_zeros(experts)
    router = route.Router(weight[None], bias, top_k, 1.0, normalise, held, True, shared=True)
    counts = torch.full((held + 1,), 99, dtype=torch.int32, device=device)
    arguments = x, router, torch.tensor([3], dtype=torch.int32, device=device), counts
    routes = route.route_ref(*arguments) if reference else route.route(*arguments, Pick(0))

    logits = x[:3].double() @ weight.double().T
    best = logits[:, :-1].softmax(1).topk(top_k)
    routed = best.values / best.values.sum(1, keepdim=True) if normalise else best.values
    wanted_lists = torch.cat([best.indices - held, best.indices.new_full((3, 1), held)], 1)
    wanted_shares = torch.cat([routed, logits[:, -1:].sigmoid()], 1)
    lists, shares = by_row(routes)
    assert torch.equal(lists[:3], wanted_lists.clamp(min=-1)) and (lists[3] == -1).all()
    own = wanted_lists >= 0
    torch.testing.assert_close(shares[:3][own].double(), wanted_shares[own], rtol=1e-5, atol=0)


@pytest.mark.parametrize("real", [1, 0])
@pytest.mark.parametrize(("first", "held"), [(0, 32), (16, 16)])
@pytest.mark.parametrize("shared", [False, True])
def test_a_lone_row_writes_every_count_itself(device, real, first, held, shared):
    """The weight has two terms, and softmax's keys are negative too."""
    terms, x = normal(2, 32 + shared, 40, device=device, seed=1), normal(1, 40, device=device) / 4
    bias = terms.new_full((32,), -1.5)
    router = route.Router(terms, bias, 9, 2.5, True, first, softmax=shared, shared=shared)
    counts = torch.full((held + shared,), 99, dtype=torch.int32, device=device)
    real_rows = counts.new_tensor([real])
    found = route.route(x, router, real_rows, counts, Pick(0))
    wanted = route.route_ref(x, router, real_rows, counts.clone())
    assert torch.equal(found.counts, wanted.counts) and bool(found.counts.any()) == bool(real)
    torch.testing.assert_close(by_row(found), by_row(wanted), equal_nan=True)


def test_an_idle_step_chooses_nothing(device):
    routes = Gate.random(6, 32, 2, device).route(
        torch.full((2, 32), torch.nan, device=device), real=0
    )
    assert routes.counts.tolist() == [0] * 6


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_ties_and_nan_go_to_the_lowest_experts(device, value):
    gate = Gate.random(6, 32, 2, device)
    gate.router.bias.zero_()
    experts, _ = by_row(gate.route(torch.full((3, 32), value, device=device)))
    assert experts.tolist() == [[0, 1]] * 3


def test_bfloat16_terms_hold_a_float32_weight_exactly():
    weight = normal(8, 64, device="cpu", std=0.02)
    assert torch.equal(route.split_weight(weight, torch.bfloat16).double().sum(0), weight.double())


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "hidden", "top_k"), [(128, 2688, 6), (512, 4096, 22)])
@pytest.mark.parametrize("rows", [1, 7, 61, 200, 1000])
def test_real_shapes(device, experts, hidden, top_k, rows):
    gate = Gate.random(experts, hidden, top_k, device, torch.bfloat16)
    x = normal(rows, hidden, device=device, dtype=torch.bfloat16)
    for index in range(len(route.FEW_ROWS if rows <= 256 else route.MANY_ROWS)):
        first, *others = (gate.route(x, tuner=Pick(index)) for _ in range(10))
        assert_exact(gate, x, first)
        for other in others:
            assert all(map(torch.equal, by_row(other), by_row(first)))


def test_a_replicas_rows_of_the_reported_experts_reach_its_pages(device):
    """The second of two replicas has two real rows, and a pad."""
    gate, x = Gate.random(40, 32, 3, device), normal(6, 32, device=device)
    real = torch.tensor([3, 2], dtype=torch.int32, device=device)
    counts = real.new_empty(40)
    routes = route.route(x, gate.router._replace(reports=True), real, counts, Pick(0))
    places = real.new_tensor([PAGE + 5, 2, -1])
    batch = SimpleNamespace(rows=3, real_rows=real[1:], kv_locations=places)
    pages = torch.full((2, 2, PAGE, 3), -1, dtype=torch.int16, device=device)[:, 1]
    record_routes(routes.by_row, pages, batch, 3)

    wanted = torch.full_like(pages, -1)
    wanted[[1, 0], [5, 2]] = gate.exact(x)[0][3:5].short()
    assert torch.equal(pages, wanted)
