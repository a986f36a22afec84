"""Which GEMMs warm-up launches so that cuBLAS loads its kernels, and at which sizes."""

from unittest import mock

import torch

from plait.layers.kernels.gemm import matmul as gemm
from plait.layers.kernels.quant import dense
from plait.layers.kernels.tuning.checked import checked
from plait.layers.kernels.tuning.tuner import Tuner
from plait.scheduler.worker import warmup
from plait.scheduler.worker.cublas_warmup import gemms_of, launch_each_size, row_counts
from tests.support.checkpoints import write_checkpoint
from tests.support.driver import Driver
from tests.support.packed import random_packed


def test_each_kind_of_gemm_is_launched_once_at_every_size_up_to_its_own():
    tuner, x, out = Tuner(), torch.randn(20, 16), torch.zeros(20, 64)

    def step():
        for _ in range(3):  # layers that are alike
            gemm.matmul(x, torch.randn(64, 16), None, tuner, out=out)
            gemm.matmul(x, torch.randn(64, 16), None, tuner, relu2=True)
            gemm.swiglu_matmul(x, torch.randn(128, 16), None, tuner)
        gemm.matmul(x[:9], torch.randn(48, 16), None, tuner, dtype=torch.float32)

    gemms = gemms_of(step)
    out.zero_()
    with mock.patch.object(gemm, "cpu_linear", wraps=gemm.cpu_linear) as linear:
        launch_each_size(gemms)

    sizes = [(len(call.args[1]), len(call.args[0])) for call in linear.call_args_list]
    layers = [(outputs, rows) for outputs in (64, 64, 128) for rows in (20, 16, 8)]
    assert sizes == [*layers, (48, 9), (48, 8)]
    assert not out.any(), "a step's own output was written"


def test_no_number_of_rows_is_far_from_one_that_is_tried():
    tried = row_counts(8100)
    assert tried[0] == 8100 and len(tried) < 400
    for rows in range(1, 8101):
        nearest = min(count for count in tried if count >= rows)
        assert nearest - rows < (8 if rows <= 1024 else 32)


def test_an_unpacked_weight_is_tried_only_in_steps_that_unpack_it():
    tuner, x, (packed, _) = Tuner(), torch.randn(300, 32), random_packed("w4a16", 8, 32)

    def step():
        gemm.matmul(x, dense.unpack(packed, x.dtype), None, tuner)
        gemm.matmul(x, torch.randn(16, 32), None, tuner)

    with mock.patch.object(dense, "launch"):
        gemms = gemms_of(step)
    with mock.patch.object(gemm, "cpu_linear", wraps=gemm.cpu_linear) as linear:
        launch_each_size(gemms)
    fewest = {len(call.args[1]): len(call.args[0]) for call in linear.call_args_list}
    assert fewest == {8: 264, 16: 8}


def test_a_plugins_operation_of_the_same_name_is_left_alone():
    @checked(torch.matmul)
    def matmul(a, b):
        return a @ b

    assert gemms_of(lambda: matmul(torch.eye(2), torch.eye(2))) == []


def test_warm_up_reaches_the_budget_though_no_request_is_so_long(tmp_path):
    sizes = {"max_model_len": 300, "max_num_batched_tokens": 500, "max_num_seqs": 3}
    worker = Driver(write_checkpoint(tmp_path, "dense"), **sizes).engine.worker
    warm = warmup.WarmUp(worker.model, worker.layout, worker.builder, 500, 1 << 24)
    with mock.patch.object(warmup, "load_kernels") as load:
        warm._load_cublas_kernels()
    *layers, head = load.call_args.args[0]
    assert {each.most_rows for each in layers} == {500} and head.most_rows == warm.logit_rows
