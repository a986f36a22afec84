"""The kernels' less common forms compile for Hopper, and are chosen, at published sizes."""

from unittest import mock

import pytest
import torch

from plait.layers.kernels.attention.rope import rotate
from plait.layers.kernels.gemm import matmul
from plait.layers.kernels.gemm.activation import activate
from plait.layers.kernels.moe.experts import run_experts
from plait.layers.kernels.moe.route import Router, route
from plait.layers.kernels.norm.gated_norm import Gating, gated_norm, gated_squares
from plait.layers.kernels.tuning.tuner import Tuner


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.slow
def test_each_form_compiles(sm90):
    for gating in (Gating.AFTER_NORM, Gating.WITHOUT_NORM):
        gated_norm(empty(4, 3072), empty(4, 3072), empty(3072), 1, 1e-5, gating=gating)
    gated_squares(empty(4, 1536), empty(4, 1536), Gating.AFTER_NORM)
    activate(empty(4, 1024), gated=True)
    rotate(empty(4, 40, 128), empty(4, dtype=torch.int32), empty(64, 2, 32, dtype=torch.float32))
    x, router = (
        empty(4, 1536),
        Router(empty(3, 64, 1536), empty(64, dtype=torch.float32), 6, 1.0, True, softmax=True),
    )
    routes = route(x, router, empty(1, dtype=torch.int32), empty(64, dtype=torch.int32), Tuner())
    run_experts(x, empty(64, 1024, 1536), empty(64, 1536, 512), routes, empty(6, 4, 1536), Tuner())
    assert len(sm90) >= 9


@pytest.mark.parametrize(
    ("rows", "shape", "thin"),
    [(8, (12352, 4096), True), (9, (12352, 4096), False), (8, (4096, 4480), False)],
)
def test_a_brief_gemm_of_few_rows_takes_the_thin_tile_unless_it_is_wrong(sm90, rows, shape, thin):
    tuner = Tuner()

    def chosen():
        with tuner.trying({}) as sites, mock.patch.object(matmul, "multiply"):
            matmul.matmul(empty(rows, shape[1]), empty(*shape), None, tuner)
        return sites["matmul"].chosen

    assert (chosen() == matmul.THIN) is thin
    tuner.drop("matmul", matmul.THIN)
    assert chosen() != matmul.THIN
