"""A merged adapter gives PEFT's logprobs, and one that cannot be merged is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import plait
from plait.errors import PlaitError
from plait.layers.distributed.ranks import Group, Ranks
from plait.model.loading.load import load_model
from plait.model.update.walk import held_tensors
from plait.options import EngineOptions
from tests.support.checkpoints import write_checkpoint
from tests.support.driver import TOLERANCE, random_tokens
from tests.support.hybrids import HYBRIDS, QWENS, save_hybrid
from tests.support.updates import copy_with, weights_in, write_adapter

TOKENS = random_tokens(70, 0)
IN_PROJ = "backbone.layers.0.mixer.in_proj"


def scores(llm):
    params = plait.SamplingParams(max_tokens=1, prompt_logprobs=0)
    (result,) = llm.generate([TOKENS], params, use_tqdm=False)
    pairs = zip(TOKENS[1:], result.prompt_logprobs[1:], strict=True)
    return [logprobs[token].logprob for token, logprobs in pairs]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("base"))


PEFT_CASES = {
    "moe": {
        "target_modules": ["in_proj", "q_proj", "v_proj", "embeddings", "lm_head"],
        "target_parameters": ["experts.up_proj", "experts.down_proj"],
        "use_rslora": True,
    },
    "qwen3_5_moe": {
        "target_modules": "all-linear",
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
        "rank_pattern": {"in_proj_z": 2},
        "alpha_pattern": {"out_proj": 3, "experts.down_proj": 11},
    },
    "qwen3_next": {
        "target_modules": ["in_proj_qkvz", "in_proj_ba"],
        "modules_to_save": ["lm_head"],
    },
    "granite moe": {"target_modules": ["in_proj"], "target_parameters": ["experts.down_proj"]},
    "falcon gated late": {"target_modules": ["in_proj", "k_proj", "gate_proj"], "bias": "all"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PEFT_CASES)
def test_logprobs_equal_those_of_peft(tmp_path, base, name):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    if name == "moe":
        write_checkpoint(tmp_path / "base", name)
    else:
        save_hybrid(tmp_path / "base", (HYBRIDS | QWENS)[name] | {"vocab_size": 384})
        shutil.copy(base / "tokenizer.json", tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **PEFT_CASES[name]))
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.add_(torch.randn_like(weight), alpha=0.05)
        model.save_pretrained(tmp_path / "adapter")
        logprobs = model.eval()(torch.tensor([TOKENS]), use_cache=False).logits[0].log_softmax(1)
    wanted = pytest.approx(logprobs[range(len(TOKENS) - 1), TOKENS[1:]].tolist(), abs=TOLERANCE)

    with plait.LLM(tmp_path / "adapter", device="cpu") as llm:
        assert scores(llm) == wanted
        llm.load_adapter(None)
        assert scores(llm) != wanted
        llm.update_weights_from_disk(tmp_path / "adapter")
        assert scores(llm) == wanted


def test_a_rank_holds_its_share_of_the_merged_weights(tmp_path):
    base = write_checkpoint(tmp_path / "base", "moe")
    matrices = [name for name in weights_in(base) if name.endswith("_proj.weight")]
    merged = write_adapter(tmp_path / "adapter", base, matrices)
    ranks = Ranks(replica=Group(1, 2), ffn_tp=Group(1, 2))
    ours, theirs = (
        held_tensors(load_model(EngineOptions(str(folder), device="cpu"), ranks))
        for folder in (tmp_path / "adapter", copy_with(base, tmp_path / "merged", merged))
    )
    torch.testing.assert_close(ours, theirs)


def test_the_folder_tier_tells_adapters_at_one_path_apart(base, tmp_path):
    results = []
    for seed in (0, 1):
        write_adapter(tmp_path / "adapter", base, [f"{IN_PROJ}.weight"], seed)
        options = {"adapter": tmp_path / "adapter", "cache_dir": tmp_path / "cache"}
        with plait.LLM(base, device="cpu", **options) as llm:
            results.append(llm._session._engine._engine.offload._folder.identity)
    assert results[0] != results[1]


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"peft_type": "IA3"}, {}, "peft_type IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "changes the base weights"),
        ({"base_model_name_or_path": "/absent"}, {}, "/absent does not exist; serve a copy"),
        ({}, {f"{IN_PROJ}.lora_A.weight": (2, 64)}, "in_proj has no pair"),
        ({}, {f"{IN_PROJ}.lora_A.weight": (2, 9), f"{IN_PROJ}.lora_B.weight": (9, 2)}, r"not \[9"),
        ({}, {"score.weight": (1, 64)}, "score.weight is absent"),
    ],
)
def test_what_cannot_be_merged_is_refused(base, tmp_path, config, tensors, message):
    config = {"base_model_name_or_path": str(base)} | config
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    stored = {f"base_model.model.{name}": torch.ones(shape) for name, shape in tensors.items()}
    save_file(stored, tmp_path / "adapter_model.safetensors")
    with pytest.raises(PlaitError, match=message):
        load_model(EngineOptions(str(tmp_path), device="cpu"))
