from types import SimpleNamespace

import pytest
import torch

from plait.layers.kernels import side_stream
from plait.layers.kernels.norm.add_norm import add_norm
from plait.layers.mixers.moe import MoE
from plait.layers.runtime import Runtime
from plait.model.loading.loaders import DummyLoader
from tests.support.experts import normal


def layer(latent):
    loader = DummyLoader(Runtime(torch.device("cpu"), torch.float32, 64))
    return MoE(loader, "moe", 64, experts=16, top_k=2, width=48, shared_width=80, latent=latent)


def forward(mixer, x, real):
    return mixer.forward(
        x, SimpleNamespace(dp_rows=torch.tensor([real], dtype=torch.int32)), {}
    ).parts.sum(0)


@pytest.mark.parametrize("latent", [None, 32])
def test_nan_pad_rows_reach_no_expert_and_change_no_real_row(latent):
    mixer, x = layer(latent), normal(3, 64, device="cpu")
    unpadded, counts = forward(mixer, x, 3), mixer.counts.clone()
    padded = forward(mixer, torch.cat([x, torch.full((5, 64), torch.nan)]), 3)
    torch.testing.assert_close(padded[:3], unpadded)
    assert torch.equal(mixer.counts, counts) and counts.sum() == 6


def test_experts_are_counted_once_however_many_rows_choose_them():
    mixer = layer(None)
    forward(mixer, normal(1, 64, device="cpu").repeat(5, 1), 5)
    assert mixer.experts_chosen() == 2


def test_cost_keeps_the_routed_experts_apart():
    cost = layer(32).cost()
    always, expert = 16 * 64 + 2 * 80 * 64 + 2 * 32 * 64, 2 * 48 * 32
    assert (cost.weight_bytes, cost.expert_bytes, cost.flops) == (
        4 * always,
        4 * expert,
        2 * (always + 2 * expert),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("latent", [None, 512])
@pytest.mark.parametrize("rows", [2, 64, 1000])
def test_a_shared_expert_on_the_second_stream_gives_the_same_bits(monkeypatch, latent, rows):
    """Layer after layer in a graph, where a missing wait would show."""
    gpu = torch.device("cuda", 0)
    loader = DummyLoader(Runtime(gpu, torch.bfloat16, 64))
    sizes = {"experts": 16, "top_k": 2, "width": 512, "shared_width": 8192, "latent": latent}
    mixers = [MoE(loader, f"moe{index}", 2048, **sizes) for index in range(3)]
    batch = SimpleNamespace(dp_rows=torch.tensor([rows], dtype=torch.int32, device=gpu))
    x = normal(rows, 2048, device=gpu, dtype=torch.bfloat16)
    scale = x.new_ones(2048)

    def run():
        hidden = x
        for mixer in mixers:
            parts = mixer.forward(hidden, batch, {}).parts
            hidden, _ = add_norm(parts, None, scale, 1e-5, batch.dp_rows)
        return hidden

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run()
    for seed in range(1, 10):
        x.copy_(normal(rows, 2048, device=gpu, seed=seed))
        graph.replay()
        eager = run()
        with monkeypatch.context() as patch:
            patch.setattr(side_stream, "MOST_ROWS", 0)
            wanted = run()
        assert wanted.std() > 0.5 and torch.equal(replayed, wanted) and torch.equal(eager, wanted)
