"""Whether a checkpoint's MTP head is loaded, and the runtime that drafting with it needs."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from plait.constants import DEFAULT_MAX_NUM_SEQS, DRAFT_COUNTS, MOST_DRAFTING_ROWS, PAGE
from plait.errors import PlaitError
from plait.layers.loader import Loader
from plait.layers.runtime import Runtime
from plait.model.arena import Layout
from plait.model.config import Config
from plait.model.light_head import LightHead
from plait.model.loading.device import GIB, check_fit
from plait.model.model import Model
from plait.model.registry import Family
from plait.options import EngineOptions

log = logging.getLogger(__name__)

PREFIX = "mtp."  # of the head's tensors, in every family
_DECLARING_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_GPU_STEP_BYTES = 3 * GIB  # a guess at activations and graphs, which only warm-up can measure

Result = TypeVar("Result")


class WithHead:
    """A family whose models have their MTP head. The plain family skips its tensors."""

    def __init__(self, family: Family) -> None:
        self._family = family

    def build(self, config: Config, loader: Loader) -> Model:
        model = self._family.build(config, loader)
        model.draft_head = self._family.draft_head(config, loader, model)  # type: ignore[attr-defined]
        model.light_head = LightHead.of(model.head, loader)
        return model

    def rename(self, stored: str) -> str | None:
        return stored if stored.startswith(PREFIX) else self._family.rename(stored)


def declares_head(config: Config) -> bool:
    return any(config.values.get(key) for key in _DECLARING_KEYS)


def survey_with_head(
    survey: Callable[[Family, Runtime], Result],
    family: Family,
    config: Config,
    runtime: Runtime,
    options: EngineOptions,
    names: Sequence[str] | None,
) -> Result:
    """`survey` of the model with its head if that is wanted and possible, and otherwise without.

    `names` are those of the checkpoint's tensors, or None for random weights. A head only adds
    speed, so one that is absent, damaged or too large is an error only if it was asked for.
    """
    method, tokens = options.speculation
    if method == "ngram" or tokens == 0 or runtime.deterministic:
        return survey(family, runtime)

    declared = declares_head(config)
    present = declared if names is None else any(name.startswith(PREFIX) for name in names)
    if not present or not hasattr(family, "draft_head"):
        if method == "mtp":
            raise PlaitError(f"--speculative-config asks for mtp, but {options.model} has no head")
        if declared:
            log.info("The config declares an MTP head, but the checkpoint has no tensors of one")
        return survey(family, runtime)

    drafting = runtime
    if tokens is None:
        width = 1 + max(DRAFT_COUNTS)
        drafting = dataclasses.replace(runtime, decode_width=width, chooses_drafts=True)
    try:
        return survey(WithHead(family), drafting)
    except PlaitError as error:
        if method == "mtp":
            raise
        reason = error
    result = survey(family, runtime)  # which raises if the head was not to blame
    log.warning("Serving without the checkpoint's MTP head: %s", reason)
    return result


def check_room_to_draft(
    model: Model, weight_bytes: int, runtime: Runtime, options: EngineOptions
) -> None:
    """Refuses a head that nobody asked for, if drafting would leave no memory for one request.

    The logits of drafts can take several times what the head's weights do. This is an estimate,
    so it yields to a user who has asked for drafts or sized the pool.
    """
    by_default = runtime.chooses_drafts and options.speculation.method == "auto"
    if not by_default or options.kv_cache_memory_bytes is not None:
        return

    max_num_seqs = options.max_num_seqs or DEFAULT_MAX_NUM_SEQS[runtime.device.type]
    rows = min(max_num_seqs * runtime.decode_width, MOST_DRAFTING_ROWS)
    working = model.logits_bytes(rows)
    if runtime.device.type == "cuda":
        working += _GPU_STEP_BYTES
    layout = Layout(model.buffers())
    tokens = (options.max_model_len or PAGE) + runtime.decode_width
    working += layout.blocks_for(tokens) * layout.block_bytes
    try:
        check_fit(weight_bytes + working, runtime, options)
    except PlaitError:
        raise PlaitError(
            f"there is no room beside the weights for the {working / GIB:.1f} GiB that steps with "
            "drafts and one request would take; lower --max-num-seqs or --max-model-len, or "
            'insist with --speculative-config \'{"method": "mtp"}\''
        ) from None
