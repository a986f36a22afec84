import math
import re
from unittest import mock

import pytest

from plait.check import command, reference
from plait.check.comparison import Finding, Passage, compare
from plait.options import EngineOptions
from tests.support.checkpoints import write_checkpoint
from tests.support.serving import TEMPLATES

PASSAGE = Passage([1] * 101, [2, 3], [-1.0] * 100, [-0.5, -0.5])
PROMPT_SCORES = [(-1.0, -0.1)] * 100


@pytest.mark.parametrize(
    ("scores", "outcome"),
    [
        ([*PROMPT_SCORES, (-0.5, -0.5), (-0.55, -0.5)], "ok"),
        ([*PROMPT_SCORES, (-0.5, -0.5), (-0.8, -0.8)], "FAILED"),  # however long the prompt
        ([*PROMPT_SCORES, (-0.5, -0.5), (-0.5, -0.2)], "FAILED"),  # the token is not the likeliest
        ([*PROMPT_SCORES, (-0.5, -0.5), (math.nan, math.nan)], "FAILED"),
        ([(-1.2, -0.1)] * 100 + [(-0.5, -0.5)] * 2, "FAILED"),
    ],
)
def test_comparison(scores, outcome):
    assert compare([PASSAGE], [scores], 0.1).outcome == outcome


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("checked"))
    (folder / "chat_template.jinja").write_text(TEMPLATES["xml"])
    return folder


def outcomes(report):
    return dict(re.findall(r"^(\w.*?)  +(ok|FAILED|skipped)  ", report, re.MULTILINE))


def test_it_takes_a_line_of_serve_and_a_failure_sets_the_status(plait, model, monkeypatch, capsys):
    findings = {"chat": Finding("ok", "a"), "tool call": Finding("FAILED", "b")}
    monkeypatch.setattr(command.Checks, "run", lambda *_: findings)
    flags = "--device cpu --dtype half --no-enable-prefix-caching --port 1 --api-key secret"
    assert plait(f"check {model} {flags}") == 1
    report = capsys.readouterr().out
    assert f"{model} --device cpu --dtype float16 --no-enable-prefix-caching\n" in report
    assert "may reach 0.03" in report and report.endswith("FAILED: 1 ok, 1 failed, 0 skipped\n")


@pytest.mark.slow
def test_a_sound_model_passes(plait, model, capsys):
    overrides = "--hf-overrides.layer_norm_epsilon 0.1"  # which transformers must be given too
    assert plait(f"check {model} --device cpu --dtype float32 {overrides}") is None
    expected = dict.fromkeys(command.CHECKS, "ok") | {"sharded = single": "skipped"}
    assert outcomes(capsys.readouterr().out) == expected


@pytest.mark.slow
def test_a_fault_in_one_path_is_named_and_the_rest_go_on(model, monkeypatch):
    class Faulty(command.Subject):
        def __init__(self, options, chat_template=None):
            if options.speculative_tokens:
                raise RuntimeError("planted")
            if options.max_num_batched_tokens == command._CHUNK:
                options = command.replace(options, hf_overrides='{"layer_norm_epsilon": 0.1}')
            super().__init__(options, chat_template)

    def no_reference(*_):
        raise reference.NoReference("too large")

    monkeypatch.setattr(command, "Subject", Faulty)
    monkeypatch.setattr(command, "reference_scores", no_reference)
    findings = command.Checks(EngineOptions(str(model), device="cpu"), None).run(None)
    failed = [name for name, finding in findings.items() if finding.outcome == "FAILED"]
    assert failed == ["chunked = plain", "drafted = plain"]
    assert findings["drafted = plain"].detail == "RuntimeError: planted"
    assert findings["served = transformers"] == Finding("skipped", "too large")


@pytest.mark.slow
def test_a_reference_that_does_not_fit_in_memory_runs_from_disk(model, tmp_path, monkeypatch):
    def scores():
        options = EngineOptions(str(model))
        return reference._score(model, options, "cpu", "float32", [[5, 6, 7, 8]], str(tmp_path))

    whole = scores()
    half = (model / "model.safetensors").stat().st_size // 2
    monkeypatch.setattr(reference, "_budget", lambda device: {"cpu": half})
    loaded = reference._load(model, EngineOptions(str(model)), "cpu", "float32", str(tmp_path))
    assert "disk" in loaded.hf_device_map.values()
    assert scores() == whole


def test_the_reference_takes_no_kernels_from_the_hub(model, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    with mock.patch("transformers.modeling_utils.kernelize") as kernelize:
        reference._load(model, EngineOptions(str(model)), "cpu", "float32", str(tmp_path))
    assert not kernelize.called
