import pytest
import torch

from plait.layers.kernels.moe.quant_experts import run_packed_experts
from plait.layers.kernels.quant import matmul as linear
from plait.layers.kernels.quant.dense import QuantTiles, multiply, unpack
from plait.layers.kernels.quant.fp8_matmul import round_rows, round_rows_ref
from plait.layers.kernels.quant.matmul import packed_matmul
from plait.layers.kernels.tuning.tuner import Tuner
from tests.support.experts import Gate, Pick, by_row, exact_experts, normal
from tests.support.packed import KINDS, paired_weights, random_packed

FP8_ROUNDING = 0.04  # three bits of mantissa give an RMS error of 2.7%


def error(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rows", "tiles"),
    [(1, QuantTiles(1, 8, 1024, 1, 1, 2)), (19, QuantTiles(32, 64, 256, 4, 2, 2))],
)
def test_products_with_ragged_edges(device, kind, rows, tiles):
    weight, exact = random_packed(kind, 13, 2112 if rows == 1 else 576, device=device, group=64)
    x, bias = normal(rows, exact.shape[1], device=device), normal(13, device=device, seed=1)
    parts = multiply(tiles, x, weight, bias, False, torch.float32, None)
    torch.testing.assert_close(
        parts.sum(0).double(), x.double() @ exact.T + bias, rtol=0, atol=2e-5
    )


@pytest.mark.parametrize(
    ("kind", "rows", "bucket"),
    [
        *(("nvfp4", *sizes) for sizes in [(1, 1), (5, 8), (13, 16), (19, 32)]),
        *(("w4a16", *sizes) for sizes in [(5, 8), (19, 32)]),
    ],
)
def test_pairs_with_ragged_edges(device, monkeypatch, kind, rows, bucket):
    monkeypatch.setattr(linear, "multiprocessors", lambda: 132)
    columns = 4176 if rows == 1 else 2064 if kind == "nvfp4" else 1088
    weight, exact = paired_weights(kind, 13, columns, device=device)
    x, bias = normal(rows, exact.shape[1], device=device), normal(13, device=device, seed=1)
    candidates = linear.paired_candidates(bucket, *exact.shape, weight.format, True)
    assert candidates
    for tiles in candidates:
        # Deep float32 tiles would outgrow a GPU's shared memory.
        parts = multiply(tiles._replace(stages=2), x, weight, bias, False, torch.float32, None)
        assert len(parts) > 1
        torch.testing.assert_close(
            parts.sum(0).double(), x.double() @ exact.T + bias, rtol=0, atol=2e-5
        )


@pytest.mark.parametrize(
    ("rows", "tiles"),
    [(19, QuantTiles(16, 64, 128, 4, 2, 2, tma=1)), (5, QuantTiles(8, 16, 512, 1, 2, 2, paired=1))],
    ids=["tma", "pairs"],
)
def test_a_few_rows_of_fp8_with_ragged_edges(device, rows, tiles):
    weight, exact = random_packed("fp8", 77, 592, device=device)
    x, bias = normal(rows, 592, device=device), normal(77, device=device, seed=1)
    parts = multiply(tiles, x, weight, bias, False, torch.float32, None)
    torch.testing.assert_close(
        parts.sum(0).double(), x.double() @ exact.T + bias, rtol=0, atol=2e-5
    )


@pytest.mark.parametrize("kind", KINDS)
def test_unpacking(device, kind):
    weight, exact = random_packed(kind, 11, 528, device=device, group=8)
    torch.testing.assert_close(unpack(weight, torch.float32).double(), exact, rtol=1e-6, atol=0)


@pytest.mark.parametrize("rows", [1, 3, linear.MOST_PACKED_ROWS + 1])
def test_activations_and_a_given_output(device, rows):
    weight, exact = random_packed("w4a16", 8, 48, device=device, group=8)
    x, out = normal(rows, 48, device=device), torch.full((rows, 8), torch.nan, device=device)
    expected = (x.double().relu().square() @ exact.T).relu().square()
    packed_matmul(x, weight, None, Tuner(), relu2=True, relu2_first=True, out=out)
    assert error(out, expected) < 1e-6


def test_rows_are_rounded_each_by_itself(device):
    x = normal(4, 1200, device=device) * torch.tensor(
        [[1e-3], [1e3], [0], [torch.nan]], device=device
    )
    (codes, scales), (_, ref_scales) = round_rows(x, relu2=True), round_rows_ref(x, relu2=True)
    torch.testing.assert_close(scales[:3], ref_scales[:3], atol=0, rtol=1e-6)
    assert not codes[2].float().any() and codes[:2].float().amax(1).tolist() == [448, 448]


def test_many_rows_meet_fp8_weights_in_fp8(device):
    weight, exact = random_packed("fp8", 136, 144, device=device)
    x, bias = normal(65, 144, device=device), normal(136, device=device, seed=1)
    codes, scales = round_rows(x)
    expected = (codes.float().double() * scales @ exact.T + bias).relu().square()
    # Sums keep 14 bits.
    assert error(packed_matmul(x, weight, bias, Pick(1), relu2=True)[0], expected) < 1e-3


@pytest.mark.parametrize(
    ("kinds", "rows"), [(("fp8", "nvfp4"), 1), (("w4a16-asym", "nvfp4"), 5), (("fp8", None), 5)]
)
def test_experts(device, kinds, rows):
    up, exact_up = random_packed(kinds[0], 3, 16, 32, device=device, group=16)
    down, exact_down = random_packed(kinds[1] or "fp8", 3, 32, 16, device=device, seed=1)
    x, out = normal(rows, 32, device=device), torch.full((2, rows, 32), torch.nan, device=device)
    routes = Gate.random(3, 32, 2, device).route(x, real=max(rows - 1, 1))
    run_packed_experts(x, up, down if kinds[1] else exact_down.float(), routes, out, Pick(1))
    expected = exact_experts(x, exact_up, exact_down, *by_row(routes))
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize(("kind", "rows"), [("w4a16", 1), ("fp8", 5), (None, 2)])
def test_gated_experts(device, kind, rows):
    up, exact_up = random_packed(kind or "fp8", 3, 32, 32, device=device, group=16)
    down, exact_down = random_packed("nvfp4", 3, 32, 16, device=device, seed=1)
    x, out = normal(rows, 32, device=device), torch.full((2, rows, 32), torch.nan, device=device)
    routes = Gate.random(3, 32, 2, device).route(x)
    run_packed_experts(x, up if kind else exact_up.float(), down, routes, out, Pick(1))
    chosen, shares = by_row(routes)
    gate, value = torch.einsum("rkwh,rh->rkw", exact_up[chosen], x.double()).chunk(2, -1)
    expected = torch.einsum(
        "rk,rkhw,rkw->krh", shares.double(), exact_down[chosen], gate * gate.sigmoid() * value
    )
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fp8", "w4a16", "nvfp4"])
@pytest.mark.parametrize("rows", [1, 8, 13, 24, 50, 100, 600])
def test_linears_in_bfloat16(device, kind, rows):
    weight, exact = random_packed(kind, 1040, 2688, device=device, group=128)
    x = normal(rows, 2688, device=device, dtype=torch.bfloat16)
    rounded = kind == "fp8" and rows > 64
    for choice in [*range(6)] * 2:  # every candidate that tuning may pick, repeatedly
        found = packed_matmul(x, weight, None, Pick(choice), split=True).float().sum(0)
        assert error(found, x.double() @ exact.T) < (FP8_ROUNDING if rounded else 4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(10304, 2688), (18560, 1024), (1040, 21504)], ids=str)
def test_a_few_rows_of_fp8_in_every_kind_of_launch(device, shape, dtype):
    weight, exact = random_packed("fp8", *shape, device=device)
    for rows in (7, 13, 24, 50):
        x = normal(rows, shape[1], device=device, dtype=dtype)
        found = packed_matmul(x, weight, None, Tuner(), split=True).float().sum(0)
        assert error(found, x.double() @ exact.T) < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [7, 24, 50])
def test_int4_in_pairs_in_bfloat16(device, rows):
    weight, exact = paired_weights("w4a16", 1040, 2688, device=device, group=128)
    x = normal(rows, 2688, device=device, dtype=torch.bfloat16)
    found = packed_matmul(x, weight, None, Tuner(), split=True).float().sum(0)
    assert error(found, x.double() @ exact.T) < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
@pytest.mark.parametrize("rows", [1, 30, 60, 300])
def test_experts_in_bfloat16(device, kind, rows):
    up, exact_up = random_packed(kind, 8, 464, 672, device=device)
    down, exact_down = random_packed(kind, 8, 672, 464, device=device, seed=1)
    x = normal(rows, 672, device=device, dtype=torch.bfloat16)
    routes, out = Gate.random(8, 672, 2, device, torch.bfloat16).route(x), x.new_empty(2, rows, 672)
    # relu² doubles the first product's error.
    limit = 2 * FP8_ROUNDING if kind == "fp8" and rows == 300 else 8e-3
    for choice in [0, 1, 2] * 2:
        run_packed_experts(x, up, down, routes, out.fill_(torch.nan), Pick(choice))
        assert error(out, exact_experts(x, exact_up, exact_down, *by_row(routes))) < limit
