import pytest
import torch

from tests.support.interpreter import INTERPRETED


@pytest.fixture
def device():
    if INTERPRETED:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device or TRITON_INTERPRET=1")
    return torch.device("cuda")
