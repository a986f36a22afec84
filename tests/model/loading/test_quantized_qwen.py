"""Qwen3.5 as each format's own producer quantized it: see tests/fixtures/quantized_qwen/make.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from plait.errors import PlaitError
from plait.layers.kernels.quant.format import Format
from plait.model.loading import quant_loader
from tests.support.driver import TOLERANCE, Driver, values
from tests.support.ranks import layout, on_ranks

FIXTURES = Path(__file__).parents[2] / "fixtures/quantized_qwen"
# The format of the last layer's MLP or routed experts.
SERVED = {
    "auto-round-awq-moe": Format.W4A16,
    "auto-round-fp8-moe": Format.FP8,
    "auto-round-gptq-moe": Format.W4A16,
    "autoawq-qwen3": Format.W4A16,
    "gptqmodel-v1": Format.W4A16,
    "gptqmodel-v2": Format.W4A16,
    "modelopt-mixed-dense": Format.NVFP4,
    "modelopt-mixed-moe": Format.NVFP4,
}


def errors(driver):
    expected = json.loads((driver.folder / "expected.json").read_text())
    found = driver.run(expected["prompt"], 0, prompt_logprobs=0).prompt_logprobs
    return (torch.tensor(values(found)) - torch.tensor(expected["logprobs"])).abs()


def last_format(driver):
    down = driver.engine.worker.model.blocks[-1].mixer.down
    return getattr(down, "weight", down).format


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", SERVED)
def test_logprobs_are_those_of_the_producers_own_weights(monkeypatch, name, packed):
    monkeypatch.setattr(quant_loader, "INTERPRETED", packed)  # matrices stay packed, as on a GPU
    driver = Driver(FIXTURES / name)
    assert errors(driver).max() < TOLERANCE
    assert not packed or last_format(driver) == SERVED[name]


def worst_errors(ranks):
    quant_loader.INTERPRETED = True
    return {
        name: float(errors(Driver(FIXTURES / name, ranks, **layout(2))).max()) for name in SERVED
    }


@pytest.mark.slow
def test_two_ranks_cut_the_packed_weights():
    for worst in on_ranks(layout(2), worst_errors):
        assert max(worst.values()) < TOLERANCE, worst


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["auto-round-gptq-moe", "modelopt-mixed-moe"])
def test_packed_kernels_give_those_logprobs_too(name):
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "enforce_eager": True}
    driver = Driver(FIXTURES / name, device="cuda", dtype="bfloat16", autotune="off", **sizes)
    assert last_format(driver) == SERVED[name]
    assert errors(driver).mean() < 0.02


@pytest.mark.parametrize("admitted", [True, False])
def test_activation_order_is_refused_whether_or_not_the_config_admits_to_it(tmp_path, admitted):
    folder = shutil.copytree(FIXTURES / "gptqmodel-act-order", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["desc_act"] = admitted
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(PlaitError, match="activation order"):
        Driver(folder)
