"""The checkpoints of random weights that `benchmarks.checkpoint` writes."""

import json

import pytest

from benchmarks.checkpoint import write_checkpoint
from plait.errors import PlaitError
from plait.server.text.tokenizer import Tokenizer
from tests.support.checkpoints import CONFIGS
from tests.support.driver import Driver

QWEN = CONFIGS["qwen"] | {"mtp_num_hidden_layers": 1}
WITH_HEADS = {
    "nemotron": CONFIGS["moe"] | {"num_nextn_predict_layers": 1},
    "qwen": {"model_type": "qwen3_5", "text_config": QWEN},
}


def write(folder, config, head=None):
    file = folder.with_suffix(".json")
    file.write_text(json.dumps(config))
    write_checkpoint(file, folder, head)
    return folder


@pytest.mark.parametrize("name", WITH_HEADS)
def test_a_wrong_head_changes_only_how_many_drafts_are_accepted(tmp_path, name):
    replies, accepted = {}, {}
    for head in ("right", "wrong"):
        driver = Driver(write(tmp_path / head, WITH_HEADS[name], head), speculative_tokens=1)
        replies[head] = driver.run([5, 6, 7], 24, temperature=0).tokens
        accepted[head] = driver.stats.accepted_tokens / driver.stats.drafted_tokens
    assert replies["right"] == replies["wrong"]
    assert accepted["right"] > 0.6 and accepted["wrong"] < 0.2


def test_a_reply_of_words_is_read_back_as_the_same_tokens(tmp_path):
    tokenizer = Tokenizer.load(write(tmp_path / "model", CONFIGS["dense"]))
    assert tokenizer.eos_id == 383
    words = list(range(256, 383))
    assert tokenizer.encode(tokenizer.decode(words)).ids == words


@pytest.mark.parametrize(
    ("kind", "head", "message"),
    [("llama", None, "neither a Nemotron-H nor a Qwen"), ("dense", "right", "no MTP head")],
)
def test_what_cannot_be_written_is_refused(tmp_path, kind, head, message):
    with pytest.raises(PlaitError, match=message):
        write(tmp_path / "model", CONFIGS[kind], head)
    assert not (tmp_path / "model").exists()


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text("mine")
    with pytest.raises(PlaitError, match="empty folder"):
        write(tmp_path / "model", CONFIGS["dense"])
    assert (tmp_path / "model" / "config.json").read_text() == "mine"
