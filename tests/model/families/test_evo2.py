import io
import os
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from plait.errors import PlaitError
from plait.layers.mixers import hyena
from plait.layers.runtime import Runtime
from plait.model.config import Config
from plait.model.families import evo2, evo2_files
from plait.model.loading import hub
from plait.model.loading.load import load_model
from plait.model.loading.loaders import MetaLoader
from plait.model.loading.source import ModelSource
from plait.options import EngineOptions
from plait.scheduler.messages import Readout
from tests.support.driver import Driver, random_tokens, values
from tests.support.evo2 import evo2_outputs, write_evo2
from tests.support.evo2_checks import check_readouts, check_recorded, logits_of, rows_of

CONFIGS = {
    "evo2_1b_base": "evo2-1b-8k",
    "evo2_7b_base": "evo2-7b-8k",
    "evo2_7b_262k": "evo2-7b-262k",
    "evo2_7b": "evo2-7b-1m",
    "evo2_20b": "evo2-20b-1m",
    "evo2_40b_base": "evo2-40b-8k",
    "evo2_40b": "evo2-40b-1m",
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_evo2(tmp_path_factory.mktemp("evo2"))


@pytest.fixture
def copy(small, tmp_path):
    return shutil.copytree(small, tmp_path / "copy")


def load(model, **options):
    return load_model(EngineOptions(str(model), **{"device": "cpu", "dtype": "float32"} | options))


def rewrite(folder, change):
    with torch.serialization.safe_globals([io.BytesIO]):
        weights = torch.load(folder / "small.pt")
    change(weights)
    torch.save(weights, folder / "small.pt")


@pytest.mark.parametrize(
    ("name", "budget"),
    [
        ("evo2-tiny", 1024),  # whose outputs are the authors'
        ("evo2", 127),
        *(pytest.param("evo2-tiny", budget, marks=pytest.mark.slow) for budget in (13, 127)),
    ],
)
def test_the_recorded_outputs(recorded, name, budget):
    check_recorded(Driver(recorded(name), max_num_batched_tokens=budget))


@pytest.mark.parametrize(("budget", "drafts"), [(1024, 0), (37, 3)])
def test_mixed_chunked_cached_and_speculative_requests(small, budget, drafts):
    driver = Driver(small, max_num_batched_tokens=budget, speculative_tokens=drafts)
    prompt = random_tokens(10, 0) * 14
    replies = [
        driver.submit(prompt[:n], 20, prompt_logprobs=0, logit_bias={prompt[0]: 3})
        for n in (1, 4, 140)
    ]
    replies.append(driver.submit([9] * 5, 40, logit_bias={9: 20}))
    driver.drain()
    replies.append(driver.run([*prompt[:130], 9, 9], 3, prompt_logprobs=0))
    driver.check(*replies)
    assert replies[-1].cached_tokens == 128 and bool(driver.stats.accepted_tokens) == bool(drafts)
    check_readouts(driver)


def test_a_preempted_readout_counts_each_row_once(small):
    driver, prompt = Driver(small, max_num_batched_tokens=16), random_tokens(50, 1)
    reply = driver.submit(prompt, 0, readout=Readout("blocks.1", "mean"))
    driver.step()
    driver.step()
    driver.policy.preempt(driver.policy.running[0])
    driver.drain()
    wanted = evo2_outputs(small, prompt)["blocks.1"].mean(0, keepdim=True)
    torch.testing.assert_close(rows_of(reply, 96), wanted, rtol=0, atol=2e-4)


def test_split_parts_and_a_config_saved_on_windows(small, copy):
    data, text = (copy / "small.pt").read_bytes(), (copy / "small.yml").read_text()
    (copy / "small.pt").unlink()
    for index, start in enumerate(range(0, len(data), 50_001)):
        (copy / f"small.pt.part{index}").write_bytes(data[start : start + 50_001])
    (copy / "small.yml").unlink()
    (copy / "small.YML").write_bytes(
        text.replace("0.001", "1e-3").replace("\n", "\r\n").encode("utf-8-sig")
    )
    split, whole = (
        Driver(folder).run(random_tokens(9, 0), 2, prompt_logprobs=0) for folder in (copy, small)
    )
    assert index > 10 and values(split.prompt_logprobs) == values(whole.prompt_logprobs)
    (copy / f"small.pt.part{index}").unlink()
    with pytest.raises(PlaitError, match="a part of it is missing"):
        load(copy)
    (copy / "small.pt.part1").unlink()
    with pytest.raises(PlaitError, match=r"lacks small\.pt\.part1"):
        load(copy)


def test_a_checkpoint_runs_no_code(copy):
    class Mkdir:
        def __reduce__(self):
            return os.makedirs, (str(copy / "ran"),)

    rewrite(copy, lambda weights: weights.update(extra=Mkdir()))
    with pytest.raises(PlaitError, match="runs no code"):
        load(copy)
    assert not (copy / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "small.yml").unlink(), r"nor the \.yml"),
        (lambda f: (f / "small.pt").unlink(), r"one \.pt checkpoint"),
        (lambda f: (f / "small.yml").write_text("a: ["), "not valid YAML"),
        (lambda f: (f / "other.yml").touch(), "several configs"),
        (lambda f: (f / "small.pt").write_text("version https://git-lfs"), "Git LFS"),
        (lambda f: write_evo2(f, hyena_flip_x1x2=True), "hyena_flip_x1x2 is true"),
        (lambda f: write_evo2(f, hcl_layer_idxs=[1]), "each of those layers once"),
        (
            lambda f: rewrite(f, lambda w: w.pop("blocks.1.filter.D")),
            r"missing: blocks\.1\.filter\.D",
        ),
    ],
)
def test_a_bad_checkpoint_is_explained(copy, damage, message):
    damage(copy)
    with pytest.raises(PlaitError, match=message):
        load(copy)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_built_in_shape_is_the_published_config(shared, name):
    published = evo2_files.find_config(shared / f"evo2/configs/{CONFIGS[name]}.yml")
    built_in = ModelSource.open(EngineOptions(f"arcinstitute/{name}")).config
    undivided = {"use_interpolated_rotary_pos_emb": True, "rotary_emb_scaling_factor": 1}
    assert built_in.items() <= (undivided | published).items()
    assert evo2_files.needs_fp8(Config(published)) == ("7b" not in name)
    surveys = [MetaLoader(Runtime(torch.device("cpu"), torch.bfloat16, 64)) for _ in range(2)]
    for config, survey in zip((published, built_in), surveys, strict=True):
        evo2.build(Config(config), survey)
    assert surveys[0].parameters == surveys[1].parameters > 1e9


@pytest.mark.parametrize("name", CONFIGS)
def test_a_built_in_shape_has_the_size_in_its_name(name):
    config = Config(ModelSource.open(EngineOptions(f"arcinstitute/{name}")).config)
    loader = MetaLoader(Runtime(torch.device("cpu"), torch.bfloat16, 64))
    evo2.build(config, loader)
    billions = int(name.split("_")[1].removesuffix("b"))
    assert loader.parameters / 1e9 == pytest.approx(billions, rel=0.12)


def test_a_hub_id_downloads_only_its_checkpoint_unless_the_authors_library_has_joined_it(tmp_path):
    source = ModelSource.open(EngineOptions("ArcInstitute/evo2_40b", revision="abc"))
    parts = [tmp_path / f"evo2_40b.pt.part{index}" for index in range(2)]
    for part in parts:
        part.touch()
    with mock.patch.object(hub, "download", return_value=tmp_path) as download:
        assert source.weight_files() == parts
        assert download.call_args.args == (
            "arcinstitute/evo2_40b",
            "abc",
            ["evo2_40b.pt", "evo2_40b.pt.part*"],
            None,  # no --download-dir
        )
        # Known by its file's name.
        assert ModelSource.open(EngineOptions(str(tmp_path))).config == source.config
        (tmp_path / "evo2_40b.pt").touch()
        with mock.patch("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub")):
            assert ModelSource.open(EngineOptions("arcinstitute/evo2_40b")).weight_files() == [
                tmp_path / "evo2_40b.pt"
            ]
        assert download.call_count == 1


def test_surroundings_that_would_give_noise_are_refused(small):
    with pytest.raises(PlaitError, match=r"Hopper and Ada.*on a CPU"):
        load("arcinstitute/evo2_1b_base")
    with pytest.raises(PlaitError, match="overflow float16"):
        load(small, dtype="float16")
    config, runtime = (
        Config(evo2_files.published_config("evo2_40b")),
        Runtime(torch.device("cuda"), torch.bfloat16, 8),
    )
    for capability in ((8, 9), (9, 0), (8, 0), (10, 0), (12, 0)):
        with mock.patch.multiple(
            torch.cuda, get_device_capability=lambda _, c=capability: c, get_device_name=str
        ):
            if capability in ((8, 9), (9, 0)):
                evo2.check(config, runtime)
            else:
                with pytest.raises(PlaitError, match="would give noise"):
                    evo2.check(config, runtime)


def test_fp8_projections_use_the_stored_scales(copy):
    def product(x, weight, x_inverse, weight_inverse):  # exact, where the GPU's truncates
        return x.float() @ weight.float().T * x_inverse * weight_inverse

    def rounded(x, scale):
        return (x * scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() / scale

    plain, x = load(copy).blocks[0].mixer.projections.weight, 4 * torch.randn(5, 96)
    with mock.patch.multiple(evo2, needs_fp8=lambda config: True, check=None):
        with mock.patch.object(hyena, "fast_product", product):
            torch.testing.assert_close(
                load(copy).blocks[0].mixer.projections(x), rounded(x, 60) @ rounded(plain, 900).T
            )
        rewrite(copy, lambda weights: weights.pop("blocks.1.projections._extra_state"))
        with pytest.raises(PlaitError, match=r"missing: blocks\.1\.projections\.scale_fwd"):
            load(copy)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_fp8_projections_are_weighed_as_they_are_held(small, monkeypatch, quantization):
    def weighed_and_held():
        hyenas = load(small, dtype="bfloat16", quantization=quantization).blocks[:6:2]
        return sizes[-1], sum(block.mixer.projections.weight.nbytes for block in hyenas)

    sizes = []
    monkeypatch.setattr("plait.model.loading.load.check_fit", lambda size, *_: sizes.append(size))
    before = weighed_and_held()
    with mock.patch.multiple(evo2, needs_fp8=lambda config: True, check=None):
        after = weighed_and_held()
    # Scales.
    assert (
        after[0] - before[0] == pytest.approx(after[1] - before[1], abs=3 * 12)
        and after[1] < before[1]
    )


def bfloat16_errors(folder, device, layer):
    """Those of the recorded logits, and of the logprobs of 100 sampled tokens.

    A mean of `layer` is read out beside them.
    """
    expected = load_file(folder / "expected.safetensors")
    sizes = {
        "max_model_len": 704,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 300,
        "autotune": "off",
    }
    driver = Driver(folder, device=device, dtype="bfloat16", **sizes)
    lengths = (1, 7, 130, 700)
    whole = [
        driver.submit(expected[f"ids.{n}"].tolist(), 0, readout=Readout("norm", "none"))
        for n in lengths
    ]
    sampled = driver.submit(expected["ids.130"].tolist(), 100, temperature=1.0, seed=0)
    driver.submit(expected["ids.7"].tolist(), 0, readout=Readout(layer, "mean"))
    driver.drain()
    assert driver.stats.late_compilations == 0
    errors = (
        torch.cat(logits_of(driver, whole)) - torch.cat([expected[f"logits.{n}"] for n in lengths])
    ).abs()
    reference = evo2_outputs(folder, sampled.request.prompt + sampled.tokens)["logits"][
        129:-1
    ].log_softmax(1)
    decoded = (reference[range(100), sampled.tokens] - torch.tensor(values(sampled.logprobs))).abs()
    print(
        f"{device}, logits: {errors.mean():.4f} mean, {errors.max():.3f} most; decoded logprobs: "
        f"{decoded.mean():.4f} mean, {decoded.max():.3f} most"
    )
    return errors, decoded


@pytest.mark.gpu
def test_bfloat16_is_as_close_as_the_authors(recorded):
    errors, decoded = bfloat16_errors(recorded("evo2-tiny"), "cuda", "blocks.4.mlp.l3")
    assert errors.max() <= 0.21 and errors.mean() <= 0.025  # the authors' own, in bfloat16
    # A logprob is the difference of two.
    assert decoded.max() <= 2 * 0.21 and decoded.mean() <= 2 * 0.025


@pytest.mark.gpu
def test_bfloat16_is_about_as_close_as_on_a_cpu(recorded):
    yardstick, _ = bfloat16_errors(recorded("evo2"), "cpu", "blocks.2.mlp.l3")
    errors, decoded = bfloat16_errors(recorded("evo2"), "cuda", "blocks.2.mlp.l3")
    mean, most = 1.5 * yardstick.mean(), 2 * yardstick.max()  # an extreme varies more than a mean
    assert errors.max() <= most and errors.mean() <= mean
    assert decoded.max() <= 2 * most and decoded.mean() <= 2 * mean


@pytest.mark.gpu
def test_fp8_projections_run_under_graphs(small):
    if torch.cuda.get_device_capability() not in ((8, 9), (9, 0)):
        pytest.skip("needs Hopper or Ada")
    sizes = {
        "max_model_len": 64,
        "max_num_seqs": 1,
        "max_num_batched_tokens": 32,
        "autotune": "off",
    }
    with mock.patch.object(evo2, "needs_fp8", lambda config: True):
        reply = Driver(small, device="cuda", dtype="bfloat16", **sizes).run(
            random_tokens(40, 0), 20
        )
    reference = evo2_outputs(small, reply.request.prompt + reply.tokens)["logits"][
        39:-1
    ].log_softmax(1)
    assert (
        reference[range(20), reply.tokens] - torch.tensor(values(reply.logprobs))
    ).abs().mean() < 0.25
