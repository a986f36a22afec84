"""The kernels for quantized experts that decode in pairs, take FP8 tiles or take one row."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from plait.layers.kernels.moe import fp8_experts, quant_experts
from plait.layers.kernels.moe.route import route
from plait.layers.kernels.moe.row_experts import run_row_experts
from plait.layers.kernels.quant.format import E4M3, Format
from plait.layers.kernels.quant.fp8_matmul import round_rows_ref
from plait.layers.kernels.quant.pairs import suits_pairs
from plait.layers.kernels.tuning.checker import Checker
from plait.layers.kernels.tuning.tuner import Tuner
from plait.layers.mixers.moe import MoE
from plait.layers.runtime import Runtime
from plait.model.loading.loaders import DummyLoader
from plait.model.loading.quant_loader import QuantizedLoader
from tests.support.experts import Gate, Pick, by_row, exact_experts, normal
from tests.support.packed import paired_weights, random_packed

PAIRED = [
    (format.name.lower(), tiles)
    for format, buckets in quant_experts.PAIRED.items()
    for tiles in dict.fromkeys(tiles for _, candidates in buckets for tiles in candidates)
]
NANO, QWEN = (1856, 2688, False), (512, 2048, True)  # width, size, and whether gated


def exact_projection(x, weights, routes, *, up, gated=False):
    """float64 [choices, outputs], and NaN where nothing is to be written."""
    rows, start = routes.choices.shape[1], 0
    out = weights.new_full((routes.top_k * rows, weights.shape[1] // (1 + gated)), torch.nan)
    for expert, count in enumerate(routes.counts.tolist()):
        choices, between = routes.choices[expert, :count].long(), slice(start, start + count)
        product = x[choices % rows if up else between].double() @ weights[expert].T
        if not up:
            out[choices] = product * routes.shares[expert, :count, None]
        elif gated:
            gate, value = product.chunk(2, 1)
            out[between] = gate * gate.sigmoid() * value
        else:
            out[between] = product.relu().square()
        start += count
    return out


def row_error(found, exact):
    """Of the worst row. Rows that are not to be written must still be NaN."""
    assert torch.equal(found.isnan(), exact.isnan())
    written = ~exact[:, 0].isnan()
    return float(((found - exact).norm(dim=1) / exact.norm(dim=1))[written].max())


def crowded_routes(experts, rows, device):
    """The last two rows are pads. Every other chooses expert 2, and none chooses expert 1."""
    gate = Gate.random(experts, 32, 2, device)
    gate.router.bias[1], gate.router.bias[2] = -2, 2
    return gate.route(normal(rows, 32, device=device), real=rows - 2)


def paired_error(kind, tiles, outputs, inputs, up, dtype, device):
    weights, exact = paired_weights(kind, 4, outputs, inputs, device=device)
    rows = tiles.rows + 5
    routes = crowded_routes(4, rows, device)
    x = normal(rows if up else 2 * rows, inputs, device=device, dtype=dtype)
    x[-2:] = torch.nan
    out = x.new_full((2 * rows, outputs), torch.nan, dtype=torch.float32)
    quant_experts._launch(x, None, weights, routes, out, tiles, up=up, gated=False)
    return row_error(out, exact_projection(x, exact, routes, up=up))


@pytest.mark.parametrize("kind", ["fp8", "w4a16", "nvfp4"])
@pytest.mark.parametrize(("rows", "depth", "arranged"), [(8, 256, 0), (16, 128, 0), (32, 128, 1)])
def test_pairs_with_ragged_edges(device, kind, rows, depth, arranged):
    tiles = quant_experts.QuantExpertTiles(rows, 16, depth, 4, 2, 1, arranged)
    assert paired_error(kind, tiles, 24, 320, rows == 16, torch.float32, device) < 1e-5


@pytest.mark.parametrize("up", [True, False])
def test_fp8_by_tma_with_ragged_edges(device, up):
    tiles = quant_experts.QuantExpertTiles(16, 64, 128, 4, 2, tma=1)
    assert paired_error("fp8", tiles, 72, 320, up, torch.float32, device) < 1e-5


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_pairs_are_exact_for_every_code_and_scale(device, kind):
    weights, _ = random_packed(kind, 1, 256, 16, device=device)
    every = torch.arange(256, dtype=torch.uint8, device=device)
    every[every % 128 == 127] = 0  # NaN
    if kind == "fp8":
        changes = {"codes": every.repeat(16).roll(1).view(1, 16, 256).mT.contiguous().view(E4M3)}
    else:
        codes = every.new_tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]).repeat(1, 256, 1)
        changes = {"codes": codes.view(torch.int32), "scales": every.view(1, 256, 1).view(E4M3)}
    weights = dataclasses.replace(weights, row_scales=None, **changes)
    x = torch.eye(16, device=device, dtype=torch.bfloat16 if device.type == "cuda" else None)
    routes = Gate.random(1, 16, 1, device).route(x.float())
    out = x.new_empty(16, 256, dtype=torch.float32)
    tiles = quant_experts.QuantExpertTiles(16, 64, 128, 4, 4, paired=1)
    quant_experts._launch(x, None, weights, routes, out, tiles, up=True, gated=True)
    assert torch.equal(out, weights.dequantize(torch.float32)[0].T[routes.choices[0].long()])


@pytest.mark.parametrize("kind", ["fp8-block", "w4a16", "w4a16-asym"])
def test_scales_that_bfloat16_would_round_are_not_paired(kind):
    assert not suits_pairs(random_packed(kind, 8, 64)[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "tiles"), PAIRED, ids=str)
def test_every_paired_candidate_at_the_shape_of_nemotron_3_nano(device, kind, tiles):
    for outputs, inputs, up in ((1856, 2688, True), (2688, 1856, False)):
        assert paired_error(kind, tiles, outputs, inputs, up, torch.bfloat16, device) < 1e-4


def fp8_error(tiles, width, size, gated, up, rows, dtype, device):
    outputs, inputs = (width * (1 + gated), size) if up else (size, width)
    weights, exact = random_packed("fp8", 4, outputs, inputs, device=device)
    routes = crowded_routes(4, rows, device)
    x = normal(rows if up else 2 * rows, inputs, device=device)
    x[-2:] = torch.nan
    codes, scales = round_rows_ref(x)
    out = x.new_full((2 * rows, width if up else size), torch.nan, dtype=dtype)
    fp8_experts.project(codes, scales, weights, routes, out, tiles, up=up, gated=gated and up)
    rounded = codes.float().double() * scales
    return row_error(out, exact_projection(rounded, exact, routes, up=up, gated=gated and up))


@pytest.mark.parametrize(("up", "gated"), [(True, False), (True, True), (False, False)])
def test_fp8_tiles_that_are_whole_short_and_narrow(device, up, gated):
    tiles = fp8_experts.CANDIDATES[1]
    # Sums keep 14 bits.
    assert fp8_error(tiles, 144, 176, gated, up, 140, torch.float32, device) < 2e-3


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [NANO, QWEN], ids=["nano", "qwen"])
@pytest.mark.parametrize("tiles", fp8_experts.CANDIDATES, ids=str)
def test_every_fp8_candidate_at_real_shapes(device, shape, tiles):
    for up in (True, False):
        # A rounding to bfloat16, and long sums of 14 bits, whose error the activation doubles.
        assert fp8_error(tiles, *shape, up, 300, torch.bfloat16, device) < 2**-6


def random_matrix(kind, *shape, dtype, device, seed):
    if kind is not None:
        return random_packed(kind, *shape, device=device, seed=seed)
    plain = normal(*shape, device=device, dtype=dtype, std=shape[-1] ** -0.5, seed=seed)
    return plain, plain.double()


def one_row(kind, sizes, dtype, device, *, first=0, held=4, real=1, choice=0):
    """The parts from the kernels, and their exact routed parts and shared sum."""
    width, size, shared_width = sizes
    shapes = (4, width, size), (4, size, width), (shared_width, size), (size, shared_width)
    made = [
        random_matrix(kind, *shape, dtype=dtype, device=device, seed=i)
        for i, shape in enumerate(shapes)
    ]
    (up, down, *shared), (exact_up, exact_down, shared_up, shared_down) = zip(*made, strict=True)
    router = Gate.random(4, size, 3, device, dtype).router._replace(reports=True, first=first)
    x, real_rows = (
        normal(1, size, device=device, dtype=dtype),
        torch.tensor([real]).int().to(device),
    )
    routes = route(x, router, real_rows, real_rows.new_empty(held), Tuner())
    if not real:
        routes.by_row.fill_(first)  # what an earlier step may have left there
        routes.shares.fill_(1)
    own = slice(first, first + held)
    parts = run_row_experts(x, (up[own], down[own]), shared, routes, real_rows, first, Pick(choice))
    routed = exact_experts(x, exact_up[own], exact_down[own], *by_row(routes))
    return parts.double(), routed, (x.double() @ shared_up.T).relu().square() @ shared_down.T


@pytest.mark.parametrize(
    ("kind", "shared_width", "first", "held", "real"),
    [
        ("nvfp4", 1040, 0, 4, 1),
        ("nvfp4", 16, 2, 2, 1),
        ("nvfp4", 16, 0, 2, 0),
        ("fp8", 1040, 0, 4, 1),
        (None, 1040, 0, 4, 1),
    ],
)
def test_one_row(device, kind, shared_width, first, held, real):
    """With the shared expert in two slices, on the second of two ranks, and as a pad row."""
    parts, routed, shared = one_row(
        kind, (32, 16, shared_width), torch.float32, device, first=first, held=held, real=real
    )
    torch.testing.assert_close(parts[-3:], routed.nan_to_num(), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(parts[:-3].sum(0), shared, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", [None, "fp8"])
def test_one_row_by_several_warps(device, kind):
    parts, routed, shared = one_row(kind, (32, 16, 48), torch.float32, device, choice=1)
    torch.testing.assert_close(parts, torch.cat([shared[None], routed]), rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [None, "fp8", "nvfp4"])
@pytest.mark.parametrize("choice", range(2))
def test_one_row_at_the_shape_of_nemotron_3_nano(device, kind, choice):
    parts, routed, shared = one_row(kind, (1856, 2688, 3712), torch.bfloat16, device, choice=choice)
    # Two roundings to bfloat16, each about 2^-9 in the mean square.
    assert row_error(parts[-3:, 0], routed[:, 0]) < 2**-8
    assert row_error(parts[:-3].sum(0), shared) < 2**-8


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "gated", "rows"),
    [
        *((format, False, 1) for format in (None, *Format)),
        (Format.NVFP4, False, 8),
        (Format.FP8, True, 300),
    ],
    ids=str,
)
def test_a_layer_passes_the_checks_of_warm_up_and_replays_in_a_graph(device, format, gated, rows):
    runtime = Runtime(device, torch.bfloat16, 64)
    loader = QuantizedLoader(DummyLoader(runtime), device, format)
    shared_width = None if gated else 1280
    layer = MoE(
        loader, "moe", 512, experts=8, top_k=2, width=320, shared_width=shared_width, gated=gated
    )
    x = normal(rows, 512, device=device, dtype=torch.bfloat16)
    batch = SimpleNamespace(dp_rows=torch.tensor([rows], dtype=torch.int32, device=device))
    with Checker(runtime.tuner, device).checking(rows):
        layer.forward(x, batch, {})
    assert runtime.tuner.dropped == 0

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = layer.forward(x, batch, {}).parts
    for seed in range(4):
        x.copy_(normal(rows, 512, device=device, seed=seed))
        graph.replay()
        assert torch.equal(replayed, layer.forward(x, batch, {}).parts)
