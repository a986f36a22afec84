from functools import partial
from types import SimpleNamespace

import pytest
import torch

from plait.layers.kernels.attention.rope import rotate
from plait.layers.kernels.moe import experts as moe
from plait.layers.kernels.moe.record import record_routes
from plait.layers.kernels.moe.route import Router, route
from plait.layers.kernels.norm.sum_parts import sum_parts
from plait.layers.kernels.tuning.tuner import Tuner
from tests.support.experts import Pick

NANO, SUPER = (128, 6, 1856, 2688), (512, 22, 2688, 1024)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def run(shape, rows, tuner, dtype=torch.bfloat16):
    experts, top_k, width, size = shape
    x, counts = empty(rows, size, dtype=dtype), empty(experts, dtype=torch.int32)
    router = Router(
        empty(3, experts, size, dtype=dtype), empty(experts, dtype=torch.float32), top_k, 2.5, True
    )
    routes = route(x, router, empty(1, dtype=torch.int32), counts, tuner)
    up, down = empty(experts, width, size, dtype=dtype), empty(experts, size, width, dtype=dtype)
    moe.run_experts(x, up, down, routes, empty(top_k, rows, size, dtype=dtype), tuner)


def test_one_set_of_kernels_serves_a_bucket(sm90):
    for rows in (2, 3, 4):
        run(NANO, rows, Tuner())
    several = {kernel.hash for kernel in sm90}
    assert len(several) == 4
    run(NANO, 1, Tuner())  # has a router of its own, and the same experts
    assert [kernel.name for kernel in sm90 if kernel.hash not in several] == [
        "_vector",
        "_choose_kernel",
    ]
    assert all("griddepcontrol.wait" in kernel.asm["ptx"] for kernel in sm90)


def test_deterministic_mode_has_one_set_of_kernels_for_any_rows(sm90):
    for rows in (1, 16, 300, 8192):
        run(NANO, rows, Tuner(deterministic=True))
    assert len({kernel.hash for kernel in sm90}) == 4


def test_the_kernels_that_record_routes_compile(sm90):
    ints, batch = partial(empty, dtype=torch.int32), SimpleNamespace(rows=4)
    bias, batch.kv_locations = empty(128, dtype=torch.float32), ints(4)
    router = Router(empty(1, 128, 2688), bias, 6, 2.5, True, reports=True)
    routes = route(empty(4, 2688), router, ints(1), ints(128), Tuner())
    record_routes(routes.by_row, empty(9, 64, 6, dtype=torch.int16), batch, 0)
    assert [kernel.name for kernel in sm90][1:] == ["_choose_kernel", "_record_routes"]


def test_the_small_kernels_compile(sm90):
    sum_parts(empty(22, 4, 1024))
    rotate(
        empty(4, 15, 64)[:, :12], empty(4, dtype=torch.int32), empty(99, 2, 32, dtype=torch.float32)
    )
    assert [kernel.name for kernel in sm90] == ["_sum_kernel", "_rotate_kernel"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [NANO, SUPER], ids=["nano", "super"])
def test_every_candidate_compiles_with_pipelined_loads(sm90, shape):
    for rows in (1, 64, 256, 1024, 8192):
        for index in range(3):
            run(shape, rows, Pick(index))
    products = {kernel.hash: kernel for kernel in sm90 if kernel.name == "_grouped_kernel"}
    assert len(products) == 2 * len(
        {tiles for _, candidates in moe.CANDIDATES for tiles in candidates}
    )
    assert all("cp.async.cg" in kernel.asm["ptx"] for kernel in products.values())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_other_dtypes_compile(sm90, dtype):
    for rows in (1, 8192):
        run(NANO, rows, Tuner(), dtype)
    assert len({kernel.hash for kernel in sm90}) == 8


def test_ranks_that_share_experts_have_no_choice_of_router_tiles(sm90):
    router = Router(empty(3, 128, 2688), empty(128, dtype=torch.float32), 6, 2.5, True)
    ints = partial(empty, dtype=torch.int32)
    for index in range(3):
        route(empty(512, 2688), router, ints(1), ints(64), Pick(index))
    assert len({kernel.hash for kernel in sm90}) == 2
