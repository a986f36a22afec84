"""Which GEMMs warm-up launches so that cuBLAS loads its kernels, and at which sizes."""

from unittest import mock

import torch

from plait.layers.kernels.gemm import matmul as gemm
from plait.layers.kernels.tuning.tuner import Tuner
from plait.scheduler.worker.cublas_warmup import gemms_of, launch_each_size, row_counts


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
