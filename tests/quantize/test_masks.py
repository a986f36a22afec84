import pytest
import torch

from plait.errors import PlaitError
from plait.quantize.masks import for_auto_round

KEEP = torch.tensor([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 1, 1, 1, 1]], dtype=torch.bool)
CAUSAL = KEEP[:, None] & torch.ones(5, 5, dtype=torch.bool).tril()
FORMS = {
    "flat": KEEP,
    "keys": KEEP[:, None, None],
    "causal": CAUSAL,
    "heads": CAUSAL[:, None].expand(3, 2, 5, 5),
    "pads see nothing": (CAUSAL & KEEP[:, :, None])[:, None],
    "pads see everything": (CAUSAL | ~CAUSAL.any(2, keepdim=True))[:, None],
    "windowed": CAUSAL.triu(-1),
}
CONVENTIONS = {
    "boolean": lambda mask: mask.clone(),
    "integer": lambda mask: mask.int(),
    "ones": lambda mask: mask.half(),
    "additive": lambda mask: torch.where(mask, 0, -torch.inf),
    "finite": lambda mask: torch.where(mask, 0, -1e4).bfloat16(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_every_form_gives_the_same_rows(form, convention):
    mask = CONVENTIONS[convention](FORMS[form])
    before = mask.clone()
    rows = for_auto_round(mask)
    assert rows.tolist() == [[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 1, 1, 1, 0]]
    assert rows.dtype == mask.dtype and torch.equal(mask, before)


def test_one_dimension_is_one_sample_and_an_empty_mask_passes():
    mask, empty = torch.ones(3, dtype=torch.bool), torch.empty(0, 4)
    assert for_auto_round(mask).tolist() == [[True, True, False]] and mask.all()
    assert for_auto_round(empty) is empty


@pytest.mark.parametrize("shape", [(), (2, 3, 4), (2, 1, 3, 4), (1, 1, 1, 4, 4)])
def test_another_shape_is_shown(shape):
    with pytest.raises(PlaitError) as error:
        for_auto_round(torch.ones(shape))
    assert f"shape {list(shape)}" in str(error.value)
