"""Scores texts with transformers, in a process of its own.

It runs once plait's engines have gone, and spreads the model over the GPUs, then memory, then
disk. If even that is too much and the system kills it, the rest of the report survives.
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

import torch

from plait.check.comparison import Score
from plait.model.loading.device import host_memory
from plait.model.loading.overrides import config_with_overrides
from plait.model.loading.source import ModelSource
from plait.options import EngineOptions


class NoReference(Exception):
    """Why transformers cannot run this model here."""


def reference_scores(
    options: EngineOptions, source: ModelSource, device: str, dtype: str, texts: list[list[int]]
) -> list[list[Score]]:
    """The scores of each text's tokens after the first."""
    if options.load_format == "dummy":
        raise NoReference("random weights have no reference")
    if source.folder is None or source.traits.weight_format != "safetensors":
        raise NoReference("transformers does not read this family's files")
    if not (find_spec("transformers") and find_spec("accelerate")):
        raise NoReference("it needs pip install 'plait[check]'")

    with (
        tempfile.TemporaryDirectory() as disk,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        try:
            return pool.submit(_score, source.folder, options, device, dtype, texts, disk).result()
        except BrokenProcessPool:
            raise NoReference("its process was killed, probably for lack of memory") from None


def _score(
    folder: Path, options: EngineOptions, device: str, dtype: str, texts: list[list[int]], disk: str
) -> list[list[Score]]:
    try:
        with redirect_stdout(sys.stderr):  # standard output is for the report
            model = _load(folder, options, device, dtype, disk)
        scores = []
        for tokens in texts:
            ids = torch.tensor([tokens], device=device)
            with torch.no_grad():
                logprobs = model(ids, use_cache=False).logits[0, :-1].float().log_softmax(1).cpu()
            own, best = logprobs[range(len(tokens) - 1), tokens[1:]], logprobs.amax(1)
            scores.append(list(zip(own.tolist(), best.tolist(), strict=True)))
        return scores
    except Exception as error:  # of transformers or of what it calls: they share no base class
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise NoReference(f"transformers cannot run it ({cause})") from None


def _load(
    folder: Path, options: EngineOptions, device: str, dtype: str, disk: str
) -> torch.nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if options.hf_overrides:
        config = type(config).from_dict(config_with_overrides(config.to_dict(), options))

    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=getattr(torch, dtype),
        trust_remote_code=False,
        use_safetensors=True,
        use_kernels=False,  # else it downloads kernels from the hub, and runs them
        device_map="auto",
        max_memory=_budget(device),
        offload_folder=disk,
        output_loading_info=True,
    )
    # It fills these at random, or skips their scales, and would then blame plait.
    scales = [name for name in loading["unexpected_keys"] if "weight_scale" in name]
    if unread := sorted([*loading["missing_keys"], *scales]):
        raise ValueError(f"it does not read {unread[0]}")
    return model.eval()


def _budget(device: str) -> dict[int | str, int]:
    """The bytes for weights on each device, which leave room for a forward pass."""
    from accelerate.utils import get_max_memory

    free = get_max_memory()
    free["cpu"] = min(free["cpu"], host_memory())  # a container may have less than its machine
    usable = free if device == "cuda" else {"cpu": free["cpu"]}
    return {place: int(0.7 * size) for place, size in usable.items()}
