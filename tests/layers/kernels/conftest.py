import pytest
import torch

from plait.layers.kernels.launch import INTERPRETED


@pytest.fixture
def device():
    if INTERPRETED:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device or TRITON_INTERPRET=1")
    return torch.device("cuda")
