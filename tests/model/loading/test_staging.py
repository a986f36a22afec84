import pytest
import torch

from plait.model.loading.staging import PIECE_BYTES, copy_staged


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "shape, index",
    [
        ((3 * PIECE_BYTES // 8192 + 5, 4096), ...),  # several pieces, the last one short
        ((8191, 8192), (slice(1, None, 2), slice(1000, 7000))),  # a rank's share
        ((2, PIECE_BYTES), ...),  # rows longer than a piece
        ((3, 5), ...),
    ],
)
def test_a_staged_copy_equals_a_direct_one(shape, index, dtype):
    source = torch.randn(shape, dtype=torch.bfloat16)[index]
    expected = source.to("cuda", dtype)
    frame = torch.full((len(source), source.shape[1] + 2), torch.nan, dtype=dtype, device="cuda")
    target = torch.full_like(expected, torch.nan, memory_format=torch.contiguous_format)

    copy_staged(source, frame[:, 1:-1])
    copy_staged(source, target)
    source.zero_()

    assert torch.equal(target, expected)
    assert torch.equal(frame[:, 1:-1], expected)
    assert frame[:, [0, -1]].isnan().all()
