"""Writes a Nemotron-H or a Qwen of random weights, so that two servers can load the same one.

python -m benchmarks.checkpoint CONFIG.json FOLDER [--head right]

The weights are bfloat16, and there is no vision tower. With `--head right` the checkpoint has an
MTP head whose drafts are mostly accepted: the layers add little to the embedding, the head passes
the embedding through, and the logits are sharp. `--head wrong` spoils only that head.
"""

import argparse
import json
import math
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor

from plait.errors import PlaitError
from plait.layers.loader import Dummy
from plait.model.config import Config
from plait.model.loading.drafting import WithHead, declares_head
from plait.model.loading.load import make_runtime
from plait.model.loading.loaders import MetaLoader, TensorRequest
from plait.model.loading.source import ModelSource
from plait.model.registry import family_of
from plait.options import EngineOptions
from plait.server.text.tokenizer import Tokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
END_OF_TEXT = "</s>"
WRITERS = 6

# The matrices that add to the residual stream, and the one that takes in an MTP head's two inputs.
OUTPUTS = ("out_proj.weight", "o_proj.weight", "down_proj.weight")
JOINS = ("eh_proj.weight", "mtp.fc.weight")
# With a head, these two set how often its drafts are accepted.
ALL_LAYERS_GAIN, LOGITS_GAIN = 0.067, 30


@dataclass(frozen=True)
class Distribution:
    """How the weights are drawn."""

    layer_gain: float
    logits_gain: float = 1
    norm_spread: float = 0.1
    wrong_head: bool = False

    def draw(self, request: TensorRequest) -> Tensor:
        """A tensor that depends only on its name and on the kind of device."""
        generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(request.name.encode()))
        sample = torch.rand if request.dummy in (Dummy.LOG_DECAY, Dummy.STEP_BIAS) else torch.randn
        noise = sample(request.shape, generator=generator, device=DEVICE)

        match request.dummy:
            case Dummy.MATRIX:
                return self._matrix(request.name, noise / math.sqrt(request.shape[-1]))
            case Dummy.ONES:
                return 1 + self.norm_spread * noise
            case Dummy.ZEROS:  # a bias, or a norm that adds the 1 itself
                return noise * (0.001 if request.name.endswith("bias") else self.norm_spread)
            case Dummy.LOG_DECAY:
                return torch.log(1 + 15 * noise)
            case Dummy.STEP_BIAS:  # after softplus, from 0.001 to 0.1
                return torch.log(torch.expm1(0.001 * 100**noise))
        return noise

    def _matrix(self, name: str, plain: Tensor) -> Tensor:
        if name.endswith(OUTPUTS):
            # Centred, as `DummyLoader` explains, so that tokens spread over the experts.
            return self.layer_gain * (plain - plain.mean(-1, keepdim=True))
        if name.endswith(JOINS):
            join = 0.03 * plain
            join.diagonal().add_(1)  # the embedding is the first half of its input
            return join.roll(1, 0) if self.wrong_head else join
        return plain * self.logits_gain if name == "lm_head.weight" else plain


class Inventory(MetaLoader):
    """A loader that notes every tensor for which a model asks."""

    def __init__(self, options: EngineOptions, source: ModelSource) -> None:
        super().__init__(make_runtime(options, source))
        self.requests: list[TensorRequest] = []

    def has(self, name: str) -> bool:
        """Each expert is stored by itself, and not in a stack."""
        return ".experts." in name

    def _fill(self, out: Tensor, request: TensorRequest) -> None:
        self.requests.append(request)


def write_weights(folder: Path, wanted: dict[str, TensorRequest], weights: Distribution) -> None:
    sizes = {
        name: torch.empty(request.shape, dtype=torch.bfloat16, device="meta")
        for name, request in wanted.items()
    }
    shards = split_torch_state_dict_into_shards(sizes, max_shard_size="1GB")

    def write(file: str, names: list[str]) -> None:
        tensors = {name: weights.draw(wanted[name]).bfloat16().cpu() for name in names}
        save_file(tensors, folder / file, metadata={"format": "pt"})

    with ThreadPoolExecutor(WRITERS) as pool:
        list(pool.map(write, shards.filename_to_tensors, shards.filename_to_tensors.values()))
    index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Bytes and whole words, so that a reply has the same tokens when a later turn quotes it."""
    mixed = Tokenizer.generate(2 * vocab_size)
    ids = mixed.backend.get_vocab()
    whole = [token for token in sorted(ids, key=ids.get) if len(token) == 1 or token[0] == "Ġ"]
    tokens = whole[: vocab_size - 1]

    backend = mixed.backend
    backend.model = tokenizers.models.BPE(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[(token[:-1], token[-1]) for token in tokens if len(token) > 1],
    )
    backend.add_special_tokens([END_OF_TEXT])
    backend.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": mixed.class_name,
        "chat_template": mixed.chat_templates["default"],
        "eos_token": END_OF_TEXT,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_checkpoint(config_file: Path, folder: Path, head: str | None = None) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise PlaitError(f"{folder} must be an empty folder, or absent")

    options = EngineOptions(str(config_file), load_format="dummy", device="cpu")
    source = ModelSource.open(options)
    stored = json.loads(config_file.read_bytes())
    if not stored.get("model_type", "").startswith(("nemotron_h", "qwen")):
        raise PlaitError(f"{config_file} is the config of neither a Nemotron-H nor a Qwen")
    config = Config(source.config)
    family = family_of(config)
    if head and not declares_head(config):
        raise PlaitError(f"{config_file} declares no MTP head")

    inventory = Inventory(options, source)
    model = (WithHead(family) if head else family).build(config, inventory)
    prefix = "model.language_model." if "text_config" in stored else "model."
    wanted = {re.sub(r"^model\.", prefix, each.name): each for each in inventory.requests}

    weights = Distribution(layer_gain=0.3)
    if head:
        layer_gain = ALL_LAYERS_GAIN / math.sqrt(len(model.blocks))
        weights = Distribution(layer_gain, LOGITS_GAIN, 0.01, wrong_head=head == "wrong")

    folder.mkdir(parents=True, exist_ok=True)
    for key in ("auto_map", "quantization_config"):  # neither code nor scales are written
        stored.pop(key, None)
    (folder / "config.json").write_text(json.dumps(stored))
    write_tokenizer(folder, source.vocab_size)
    write_weights(folder, wanted, weights)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--head", choices=["right", "wrong"])
    options = parser.parse_args()
    try:
        write_checkpoint(options.config, options.folder, options.head)
    except PlaitError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
