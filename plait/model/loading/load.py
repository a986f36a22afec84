"""From options to a model on its device.

Whatever can be refused is refused before any weight is read.
"""

import dataclasses
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from plait.errors import PlaitError
from plait.layers.distributed.ranks import Group, Ranks, SplitError
from plait.layers.kernels.tuning.tuner import Tuner
from plait.layers.loader import Loader
from plait.layers.runtime import Runtime
from plait.model.config import Config
from plait.model.loading.adapter import Adapter
from plait.model.loading.device import (
    GIB,
    check_fit,
    check_formats,
    check_fp8_kv,
    choose_device,
    dtype_name,
)
from plait.model.loading.drafting import PREFIX as DRAFT_HEAD
from plait.model.loading.drafting import check_room_to_draft, survey_with_head
from plait.model.loading.index import Stored, list_weights, name_weights, some
from plait.model.loading.loaders import FLOATS, DummyLoader, MetaLoader, SafetensorsLoader
from plait.model.loading.pickled import Pickled, PickledLoader
from plait.model.loading.precision import choose_dtype, dtype_is_in_weights, settle_determinism
from plait.model.loading.quant_loader import (
    choose_quantization,
    skip_unused_kv_scales,
    without_activation_scales,
)
from plait.model.loading.source import ModelSource
from plait.model.loading.vision import survey_with_encoder
from plait.model.model import Model
from plait.model.recipe import Recipe
from plait.model.registry import Family, family_of
from plait.options import EngineOptions

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOG_LINES = 5
_MOST_RANKS_SUGGESTED = 64


class _Survey(NamedTuple):
    """A way to build the model that matches the checkpoint and fits the device."""

    family: Family
    runtime: Runtime
    weighed: MetaLoader
    stored: dict[str, Stored] | None  # None for random weights
    skipped: list[str]


def load_model(options: EngineOptions, ranks: Ranks | None = None) -> Model:
    """One rank's share of the model."""
    source = ModelSource.open(options)
    config = Config(source.config)
    family = family_of(config)
    encoder = getattr(family, "ENCODER_PREFIX", None)
    if source.quantization is not None and options.load_format != "dummy":
        check_formats(source.quantization.formats, choose_device(options.device))
    if dtype_is_in_weights(options, source):
        _check_before_download(options, source, family, ranks)
    runtime = make_runtime(options, source, ranks)
    if check := getattr(family, "check", None):
        check(config, runtime)

    # The config alone gives the size, so a model that cannot fit is not even downloaded.
    survey = MetaLoader(runtime)
    quantizing = choose_quantization(options, source.quantization, runtime.device)
    _survey_config(family, config, quantizing(survey, None), runtime)
    if source.quantization is None or options.load_format == "dummy":  # else only its tensors tell
        check_fit(survey.bytes + survey.growth, runtime, options)

    found = pickled = None
    if options.load_format != "dummy":
        files = source.weight_files()
        if source.traits.weight_format == "pickle":
            pickled = Pickled(files)
            found = list(pickled.stored())
        else:
            found = list(list_weights(files, lambda name: name).tensors.values())

    def survey_tensors(family: Family, runtime: Runtime) -> _Survey:
        stored, skipped = (None, []) if found is None else name_weights(found, family.rename)
        if stored is not None and source.quantization is not None:
            stored = without_activation_scales(stored)
        survey = MetaLoader(runtime, stored)
        model = family.build(config, quantizing(survey, stored))
        if stored is not None and source.quantization is not None:
            skip_unused_kv_scales(survey)
        if stored is not None and (faults := survey.faults()):
            raise PlaitError(
                f"the tensors of {options.model} do not match its config; {'; '.join(faults)}"
            )
        check_fit(survey.bytes + survey.growth, runtime, options)
        check_room_to_draft(model, survey.bytes + survey.growth, runtime, options)
        return _Survey(family, runtime, survey, stored, skipped)

    names = None if found is None else [tensor.name for tensor in found]

    def survey_drafting(family: Family) -> _Survey:
        together = partial(_survey_together, survey_tensors)
        return survey_with_head(together, family, config, runtime, options, names)

    family, runtime, survey, stored, skipped = survey_with_encoder(
        survey_drafting, family, source.pictures, names
    )
    if skipped:
        log.info(
            "Skipping %d tensors that serving does not use: %s", len(skipped), some(skipped, 2)
        )

    adapter = None
    if source.adapter is not None and stored is not None:
        plain = {name: each.shape for name, each in stored.items() if each.dtype in FLOATS}
        adapter = Adapter(source.adapter, family.rename, plain)

    started = time.monotonic()
    with _progress(survey.bytes, log.isEnabledFor(logging.INFO) or options.ranks == 1) as advance:
        loader: Loader
        if stored is None:
            loader = DummyLoader(runtime, advance)
        elif pickled is None:
            loader = SafetensorsLoader(runtime, stored, advance)
        else:
            loader = PickledLoader(runtime, pickled, stored, advance)
        if adapter is not None:
            loader = adapter.merging(loader)
        model = family.build(config, quantizing(loader, stored))
    is_quantized = stored is not None and source.quantization is not None
    model.recipe = Recipe(
        build=partial(family.build, config),
        rename=family.rename,
        quantizing=lambda loader: quantizing(loader, stored),
        stored=frozenset(stored or ()),
        optional=(DRAFT_HEAD, encoder) if encoder else (DRAFT_HEAD,),
        has_codes=is_quantized or options.quantization not in (None, "fp8"),
        tied=config.flag("tie_word_embeddings"),
    )
    if runtime.device.type == "cuda":
        # Layers join and stack their tensors, and the pool is sized by what is left.
        torch.cuda.empty_cache()
    log.info(
        "Loaded %s %sparameters (%.2f GiB, %s) on %s in %.1f s",
        f"{survey.parameters:,}",
        "random " if stored is None else "",
        (survey.bytes + survey.growth) / GIB,
        dtype_name(runtime.dtype),
        runtime.device,
        time.monotonic() - started,
    )
    return model


def make_runtime(
    options: EngineOptions, source: ModelSource, ranks: Ranks | None = None
) -> Runtime:
    """Works out what the options leave open."""
    if ranks is None and options.ranks > 1:
        raise PlaitError(
            "this runs on one rank: only `plait serve`, create_app and LLM start several"
        )
    limit = source.max_position_embeddings
    max_model_len = options.max_model_len or limit
    allowed = os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower() in ("1", "true")
    if max_model_len > limit and options.load_format != "dummy" and not allowed:
        raise PlaitError(
            f"--max-model-len {max_model_len} is above the model's max_position_embeddings, {limit}"
            "; if its makers say that it reads more, set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"
        )
    device = choose_device(options.device)
    if fp8_kv := options.kv_cache_dtype != "auto":
        check_fp8_kv(device)
    dtype = choose_dtype(options, source, device)
    options = settle_determinism(options, source, device, dtype)
    return Runtime(
        device=device,
        dtype=dtype,
        max_model_len=max_model_len,
        state_dtype=torch.float16 if options.mamba_ssm_cache_dtype == "float16" else torch.float32,
        decode_width=1 + (options.speculation.tokens or 0),
        tuner=Tuner.for_options(options, device),
        ranks=ranks or Ranks(),
        fp8_kv=fp8_kv,
        records_routes=options.enable_return_routed_experts,
    )


def _survey_together(
    survey: Callable[[Family, Runtime], _Survey], family: Family, runtime: Runtime
) -> _Survey:
    """`survey`, failing on every rank if it does on one, so that all leave out the same parts."""
    ranks = runtime.ranks.lockstep
    try:
        result = survey(family, runtime)
    except PlaitError as error:
        ranks.texts(str(error))
        raise
    if reason := next(filter(None, ranks.texts("")), None):
        raise PlaitError(reason)
    return result


def _check_before_download(
    options: EngineOptions, source: ModelSource, family: Family, ranks: Ranks | None
) -> None:
    """Refuses a model whose dtype is not yet known, if it would be refused in any dtype."""
    runtime = make_runtime(dataclasses.replace(options, dtype="float32"), source, ranks)
    survey = MetaLoader(runtime)
    _survey_config(family, Config(source.config), survey, runtime)
    if source.quantization is None and options.quantization is None:
        check_fit(survey.bytes // 2, dataclasses.replace(runtime, dtype=torch.bfloat16), options)


def _survey_config(family: Family, config: Config, loader: Loader, runtime: Runtime) -> None:
    try:
        family.build(config, loader)
    except SplitError as error:
        raise SplitError(f"{error}; {_sizes_that_work(family, config, runtime)}") from None


def _sizes_that_work(family: Family, config: Config, runtime: Runtime) -> str:
    """Found by trying, so that a family need not state its constraints twice."""

    def splits(replica: int, ffn_tp: int, context: int = 1) -> bool:
        ranks = Ranks(
            replica=Group(size=replica), ffn_tp=Group(size=ffn_tp), cp=Group(size=context)
        )
        try:
            family.build(config, MetaLoader(dataclasses.replace(runtime, ranks=ranks)))
        except SplitError:
            return False
        return True

    sizes = range(1, _MOST_RANKS_SUGGESTED + 1)
    advice = (
        "--tensor-parallel-size can be "
        f"{', '.join(str(size) for size in sizes if splits(size, size))}"
    )
    if runtime.ranks.cp.size > 1:
        products = ", ".join(str(size) for size in sizes if splits(1, 1, size))
        advice += f", and its product with --context-parallel-size can be {products}"
    if runtime.ranks.dp.size > 1:
        products = ", ".join(str(size) for size in sizes[1:] if splits(1, size))
        advice += (
            ", and with --enable-dp-attention its product with --data-parallel-size can be "
            f"{products or 'nothing'}"
        )
    return advice


@contextmanager
def _progress(total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and elsewhere a log line every few seconds."""
    console = Console(stderr=True)
    columns = (
        "Loading weights",
        BarColumn(),
        DownloadColumn(binary_units=True),
        TimeRemainingColumn(),
    )
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=total)
    logged = time.monotonic()

    def advance(size: int) -> None:
        nonlocal logged
        bar.advance(task, size)
        if not console.is_terminal and time.monotonic() - logged > _SECONDS_BETWEEN_LOG_LINES:
            logged = time.monotonic()
            log.info("Loading weights: %.1f of %.1f GiB", bar.tasks[0].completed / GIB, total / GIB)

    with bar if shown and console.is_terminal else nullcontext():
        yield advance
