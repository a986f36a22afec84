"""What `LLM.update_weights` makes of the things that trainers hand it."""

import pytest
import torch

import plait
from plait.errors import PlaitError
from tests.support.driver import TOLERANCE, random_tokens
from tests.support.reference import reference_logits
from tests.support.updates import old_and_new, weights_in

PROMPT = random_tokens(40, 0)
HEAD = "lm_head.weight"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return old_and_new(tmp_path_factory.mktemp("updates"))


@pytest.fixture
def llm(folders, monkeypatch):
    """It writes layer by layer, so a fault that is found late leaves a mixture."""
    monkeypatch.setattr("plait.scheduler.control.weights.MOST_BUILT_BYTES", 1)
    with plait.LLM(folders[0], device="cpu", max_num_seqs=1) as llm:
        yield llm


def assert_serves(llm, folder, version):
    params = plait.SamplingParams(max_tokens=1, temperature=0, logprobs=0)
    (output,) = llm.generate([PROMPT], params, use_tqdm=False)[0].outputs
    wanted = reference_logits(folder, PROMPT)[-1].log_softmax(0).max().item()
    assert output.cumulative_logprob == pytest.approx(wanted, abs=TOLERANCE)
    assert output.weight_versions[0].version == llm.weight_version == version


@pytest.mark.parametrize("inference", [False, True])
def test_a_generator_that_reuses_a_buffer_is_refused_before_any_write(llm, folders, inference):
    def gathered():
        buffer = torch.empty(1 << 20)
        for name, tensor in weights_in(folders[1]).items():
            is_gathered = ".layers." in name and tensor.ndim == 2
            place = buffer[: tensor.numel()].view(tensor.shape)
            yield name, place.copy_(tensor) if is_gathered else tensor

    with torch.inference_mode(inference), pytest.raises(PlaitError, match="give a copy"):
        llm.update_weights(gathered())
    assert_serves(llm, folders[0], "default")


def test_a_generator_that_frees_each_tensor_is_refused(llm, folders):
    def gathered():
        for name, tensor in weights_in(folders[1]).items():
            yield name, (whole := tensor.clone())
            whole.untyped_storage().resize_(0)  # as FSDP does

    with pytest.raises(PlaitError, match="give a copy"):
        llm.update_weights(gathered())
    assert_serves(llm, folders[0], "default")


def test_a_parameter_may_be_sharded_again_once_it_has_been_given(llm, folders):
    def gathered():
        for name, tensor in weights_in(folders[1]).items():
            yield name, (parameter := torch.nn.Parameter(tensor))
            parameter.data = torch.empty(0)  # as ZeRO-3 does

    llm.update_weights(gathered())
    assert_serves(llm, folders[1], "1")


def test_tensors_may_be_views_of_one_buffer(llm, folders):
    tensors = weights_in(folders[1])
    flat = torch.cat([tensor.flatten() for tensor in tensors.values()])
    views = flat.split([tensor.numel() for tensor in tensors.values()])
    pairs = zip(tensors.items(), views, strict=True)
    llm.update_weights((name, view.view(tensor.shape)) for (name, tensor), view in pairs)
    assert_serves(llm, folders[1], "1")


def test_what_has_no_values_to_read_is_refused_before_any_write(llm, folders):
    tensors = weights_in(folders[1])
    head = tensors.pop(HEAD)
    for given, message in (
        (tensors | {HEAD: head.to("meta")}, "lm_head.weight is on the meta device"),
        (tensors | {HEAD: head.to_sparse()}, "lm_head.weight is sparse or sharded"),
        (tensors | {HEAD: head.numpy()}, "lm_head.weight is of type ndarray"),
        (tensors.values(), "names with tensors"),
        (torch.nn.Linear(2, 2), "names with tensors"),
    ):
        with pytest.raises(PlaitError, match=message):
            llm.update_weights(given)
    assert_serves(llm, folders[0], "default")


def test_a_step_number_serves_as_a_version(llm, folders):
    llm.update_weights(weights_in(folders[1]), version=0)
    assert_serves(llm, folders[1], "0")
    llm.update_weights_from_disk(folders[0], version=7)
    assert_serves(llm, folders[0], "7")
    llm.load_adapter(None, version=8)
    assert_serves(llm, folders[0], "8")
