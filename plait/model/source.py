"""Where a model's files are, and what its small files say. The API process uses this, so it imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.errors import PlaitError
from plait.files import read_json
from plait.model import evo2_files, hub
from plait.model.config import Config
from plait.model.quantisation import Quantisation
from plait.model.registry import find_family
from plait.model.weights import list_weights
from plait.options import EngineOptions

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _INDEX,
)


@dataclass(frozen=True)
class ModelSource:
    folder: Path | None  # None for a bare config file, or a config that is built in
    repo: str | None  # the hub id, if it has one; `folder` is then its snapshot
    config: dict[str, Any]
    generation_config: dict[str, Any]
    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    eos_token_ids: tuple[int, ...]
    quantisation: Quantisation | None = None
    revision: str | None = None

    @classmethod
    def open(cls, options: EngineOptions) -> ModelSource:
        """Opens a folder, a hub id or, for dummy weights, a config file. Only the small files are downloaded."""
        # The hub ignores case. These repositories have no config that describes their model.
        if (name := evo2_files.HUB_NAMES.get(options.model.lower())) and not Path(options.model).exists():
            return cls._of(Config(evo2_files.published_config(name)), None, options.model.lower(), options.revision)
        path, repo = _locate(options)
        folder = path if path.is_dir() else None
        if (found := evo2_files.find_config(path)) is not None:
            return cls._of(Config(found), folder, repo, options.revision)
        if folder is not None and not (folder / "config.json").exists():
            raise PlaitError(f"{options.model} has no config.json")
        config = Config(read_json(folder / "config.json" if folder else path))
        return cls._of(config, folder, repo, options.revision)

    @classmethod
    def _of(cls, config: Config, folder: Path | None, repo: str | None, revision: str | None) -> ModelSource:
        find_family(config)
        quantisation = Quantisation.read(config, _optional_json(folder, "hf_quant_config.json"))
        generation_config = _optional_json(folder, "generation_config.json")
        vocab_size = config.size("vocab_size")
        eos = _eos_ids(config) + _eos_ids(Config(generation_config, "generation_config.json's "))
        return cls(
            folder=folder,
            repo=repo,
            config=config.values,
            generation_config=generation_config,
            vocab_size=vocab_size,
            hidden_size=config.size("hidden_size"),
            max_position_embeddings=config.size("max_position_embeddings"),
            eos_token_ids=tuple(sorted({token for token in eos if 0 <= token < vocab_size})),
            quantisation=quantisation,
            revision=revision,
        )

    @property
    def is_evo2(self) -> bool:
        """Such a model has a pickled checkpoint, and bytes for tokens."""
        return bool(self.config["model_type"] == "evo2")

    def check_local_weights(self) -> None:
        """Finds a folder's absent or truncated safetensors, in less time than an engine takes to import torch."""
        if self.repo is None and not self.is_evo2:
            list_weights(self.weight_files(), lambda name: None)

    def weight_files(self) -> list[Path]:
        """The safetensors files, or the parts of a pickled checkpoint, downloaded if need be."""
        if self.is_evo2 and self.folder is not None:
            return evo2_files.checkpoint_parts(self.folder)
        if self.is_evo2 and self.repo is not None:
            return evo2_files.download_parts(self.repo, self.revision)
        assert self.folder is not None, "a bare config file opens only with dummy weights"
        names = _shard_names(self.folder / _INDEX) if (self.folder / _INDEX).exists() else None
        if self.repo is not None:
            # A snapshot is named after its commit, so the weights belong with the config even if the branch moves.
            hub.download(self.repo, self.folder.name, names or ["model*.safetensors"], progress=True)
        if names is None:
            if (self.folder / _SINGLE).exists():
                return [self.folder / _SINGLE]
            names = sorted(path.name for path in self.folder.glob("[!.]*.safetensors"))
        if not names:
            raise PlaitError(
                f"{self.repo or self.folder} has no safetensors files, the only weights that plait reads "
                "(--load-format dummy runs on random ones)"
            )
        if absent := [name for name in names if not (self.folder / name).exists()]:
            raise PlaitError(f"{self.repo or self.folder} lacks {', '.join(absent)}, which {_INDEX} lists")
        return [self.folder / name for name in names]


def _locate(options: EngineOptions) -> tuple[Path, str | None]:
    if not options.model:
        raise PlaitError("the model must be a folder or a hub id, not an empty string")
    path = Path(options.model).expanduser()
    try:
        is_folder, is_file = path.is_dir(), path.is_file()
    except OSError as error:
        raise PlaitError(f"cannot read {options.model}: {error.strerror}") from error
    if is_file and (options.load_format != "dummy" or path.suffix in (".safetensors", ".gguf", ".bin", ".pt")):
        raise PlaitError(f"{options.model} is a file: give the model's folder, or a config with --load-format dummy")
    if is_folder or is_file:
        return path, None
    if path.is_absolute() or options.model.startswith(".") or path.suffix == ".json":
        raise PlaitError(f"{options.model} does not exist")
    return hub.download(options.model, options.revision, list(_SMALL_FILES)), options.model


def _optional_json(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json(folder / name) if folder is not None and (folder / name).exists() else {}


def _eos_ids(config: Config) -> list[int]:
    def valid(value: Any) -> bool:
        return all(type(token) is int for token in (value if isinstance(value, list) else [value]))

    ids = config.get("eos_token_id", default=[], valid=valid, wanted="a token id or a list of them")
    return ids if isinstance(ids, list) else [ids]


def _shard_names(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise PlaitError(f"{index} must have a weight_map from tensor names to file names")
    names = sorted(set(files.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise PlaitError(f"{index} names a file outside the model's folder: {name}")
    return names
