import pytest
import torch

from plait.layers.kernels.launch import INTERPRETED, tl


@pytest.fixture
def device():
    if INTERPRETED:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device or TRITON_INTERPRET=1")
    return torch.device("cuda")


@pytest.fixture(autouse=True)
def boolean_comparisons(monkeypatch):
    """The interpreter labels a comparison with its operands' type, so a broadcast one is refused as a mask in 3.9."""
    if INTERPRETED:
        from triton.runtime.interpreter import InterpreterBuilder

        binary_op = InterpreterBuilder.binary_op

        def labelled(*arguments):
            result = binary_op(*arguments)
            return type(result)(result.data, tl.int1) if result.data.dtype == bool else result

        monkeypatch.setattr(InterpreterBuilder, "binary_op", labelled)
