"""The quantized products compile for an H100, and fit its shared memory."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from plait.layers.kernels.moe.quant_experts import project, run_packed_experts
from plait.layers.kernels.moe.route import Routes
from plait.layers.kernels.quant import fp8_matmul
from plait.layers.kernels.quant.dense import unpack
from plait.layers.kernels.quant.format import Format
from plait.layers.kernels.quant.matmul import packed_matmul
from plait.layers.kernels.tuning.tuner import Tuner
from plait.layers.mixers.moe import MoE
from plait.layers.runtime import Runtime
from plait.model.loading import quant_loader
from plait.model.loading.loaders import DummyLoader
from tests.support.experts import Pick
from tests.support.packed import random_packed

pytestmark = pytest.mark.slow


class Every(Tuner):
    def run(self, kernel, shape, bucket, candidates, attempt):
        return [attempt(config) for config in candidates if config != fp8_matmul.LIBRARY][-1]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize("kind", ["fp8", "fp8-block", "w4a16", "w4a16-asym", "nvfp4"])
def test_linears(sm90, kind):
    weight, _ = random_packed(kind, 272, 2688, group=128)
    for rows in (1, 16, 1024 if kind == "fp8" else 256):
        packed_matmul(
            empty(rows, 2688), weight, empty(272), Every() if rows == 1024 else Tuner(), split=True
        )
    unpack(weight, torch.bfloat16)
    assert len(sm90) >= 4 and all(
        "mma" in kernel.asm["ptx"] for kernel in sm90 if kernel.name == "_packed_stream"
    )


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_experts(sm90, kind):
    (up, _), (down, _) = random_packed(kind, 8, 464, 672), random_packed(kind, 8, 672, 464)
    for rows in (1, 16, 1024):
        lists = (
            empty(8, dtype=torch.int32),
            empty(8, rows, dtype=torch.int32),
            empty(8, rows, dtype=torch.float32),
        )
        run_packed_experts(
            empty(rows, 672),
            up,
            down,
            Routes(*lists, 2),
            empty(2, rows, 672),
            Every() if rows == 1024 else Tuner(),
        )
    names = [kernel.name for kernel in sm90]
    wanted = (4, 4) if kind == "fp8" else (8, 0)
    assert (names.count("_packed_grouped"), names.count("_fp8_grouped")) == wanted


def test_paired_weights_reach_the_tensor_cores_from_registers(sm90):
    lists = empty(8, dtype=torch.int32), empty(8, 4, dtype=torch.int32), empty(8, 4).float()
    weights, _ = random_packed("nvfp4", 8, 64, 2688)
    project(empty(4, 2688), weights, Routes(*lists, 2), empty(8, 64), Pick(0), up=True)
    (kernel,) = sm90
    assert "fma.rn.bf16x2" in kernel.asm["ptx"] and "mma" in kernel.asm["ptx"]
    assert kernel.metadata.shared < 20 * 1024  # two stages of codes and rows, and no decoded tile


@pytest.mark.parametrize("rows", [1, 5, 16, 32, 64])
def test_a_linear_in_nvfp4_decodes_in_pairs_unless_it_is_deterministic(sm90, rows):
    weight, _ = random_packed("nvfp4", 64, 2688)
    for deterministic in (False, True):
        packed_matmul(empty(rows, 2688), weight, None, Tuner(deterministic=deterministic))
        assert ("fma.rn.bf16x2" in sm90[-1].asm["ptx"]) != deterministic


@pytest.mark.parametrize(
    ("format", "rows", "deterministic", "taken"),
    [
        (None, 1, False, True),
        (Format.FP8, 1, False, True),
        (Format.NVFP4, 1, False, True),
        (Format.NVFP4, 2, False, False),
        (Format.NVFP4, 1, True, False),
        (Format.W4A16, 1, False, False),
    ],
)
def test_which_layers_take_the_kernel_for_one_row(sm90, format, rows, deterministic, taken):
    cpu = torch.device("cpu")
    runtime = Runtime(cpu, torch.bfloat16, 64, tuner=Tuner(deterministic=deterministic))
    with mock.patch.object(quant_loader, "INTERPRETED", True):  # so that matrices stay packed
        loader = quant_loader.QuantizedLoader(DummyLoader(runtime), cpu, format)
        layer = MoE(loader, "moe", 128, experts=4, top_k=2, width=128, shared_width=256)
    batch = SimpleNamespace(dp_rows=empty(1, dtype=torch.int32))
    assert layer.forward(empty(rows, 128), batch, {}).parts.shape == (3, rows, 128)
    assert ([kernel.name for kernel in sm90][2:] == ["_row_experts"] * 2) == taken
