"""The `plait` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

import dataclasses
import functools
import logging
import sys
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer
from typer import Option

from plait.errors import PlaitError
from plait.options import EngineOptions
from plait.scheduler.process import log_to_stderr

# Every field of EngineOptions is a flag, with the field's type and default. This is its help.
_ENGINE_HELP = {
    "model": "A hub id, a folder, or with --load-format dummy a config file.",
    "revision": "The branch, tag or commit of a hub model.",
    "load_format": "auto, safetensors, or dummy for random weights of the real shapes.",
    "device": "auto, cpu or cuda.",
    "dtype": "Of weights and activations: auto, bfloat16, float16 or float32.",
    "mamba_ssm_cache_dtype": "Of recurrent state: auto, float32 or float16.",
    "quantization": "fp8 converts a plain checkpoint as it loads. Dummy weights also take w4a16 and nvfp4.",
    "max_model_len": "The most tokens in a request, prompt and output together.",
    "max_num_seqs": "The most sequences that run at once.",
    "max_num_batched_tokens": "The most tokens in one step.",
    "gpu_memory_utilization": "The share of the GPU's memory to use.",
    "kv_cache_memory_bytes": "The size of the whole pool: state, snapshots and KV.",
    "enforce_eager": "Run without CUDA graphs.",
    "autotune": "runtime, off, or the lengths to tune for: LEN,LEN,...",
    "enable_prefix_caching": "Reuse the state and KV of prefixes seen before.",
    "speculative_tokens": "Tokens to draft each step by n-gram lookup.",
    "deterministic": "Give a request the same bits whatever else is running.",
    "tensor_parallel_size": "The GPUs that share each replica of the model.",
    "context_parallel_size": "The GPUs that share each prefill step's tokens, and each sequence's state and KV.",
    "context_parallel_order": "How they share the tokens: zigzag or contiguous.",
    "data_parallel_size": "The replicas behind the port, each on its own GPUs.",
    "enable_dp_attention": "Split MLP and MoE layers among the GPUs of all replicas.",
}

app = typer.Typer(
    help="An inference server for hybrid language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": lambda f: f.replace("_", "-")},
)
bench = typer.Typer(help="Measure speed.", no_args_is_help=True)
app.add_typer(bench, name="bench")


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, its `EngineOptions`, with MODEL and the engine's flags."""
    types = get_type_hints(EngineOptions)
    flags = []
    for field in dataclasses.fields(EngineOptions):
        kind, text = types[field.name], _ENGINE_HELP.get(field.name)
        required = field.default is dataclasses.MISSING
        about = typer.Argument(help=text) if required else Option(help=text, rich_help_panel="Engine")
        annotation = Annotated[kind, about]  # type: ignore[valid-type]
        default = Parameter.empty if required else field.default
        flags.append(Parameter(field.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation))

    @functools.wraps(command)
    def run(**values: Any) -> None:
        options = EngineOptions(**{flag.name: values.pop(flag.name) for flag in flags})
        command(options, **values)

    _, *own = signature(command).parameters.values()
    run.__signature__ = Signature([flags[0], *(p.replace(kind=Parameter.KEYWORD_ONLY) for p in own), *flags[1:]])  # type: ignore[attr-defined]
    return run


@app.command()
@with_engine_flags
def serve(
    options: EngineOptions,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar=["PLAIT_API_KEY", "VLLM_API_KEY"], help="Require this key everywhere but /health.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="The model's name in the API, in place of MODEL. Repeat it for aliases.")
    ] = None,
    chat_template: Annotated[str | None, Option(help="A Jinja file or text to use in place of the model's.")] = None,
    metrics_prefix: Annotated[str, Option(help="The prefix of metric names; vllm suits its dashboards.")] = "plait",
    # vLLM's launch scripts carry these. They are accepted so that such a script runs.
    trust_remote_code: Annotated[bool, Option(hidden=True)] = False,
    enable_auto_tool_choice: Annotated[bool, Option(hidden=True)] = False,
    tool_call_parser: Annotated[str | None, Option(hidden=True)] = None,
    reasoning_parser: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Serve a model over the OpenAI and Anthropic APIs."""
    from plait.server.serve import run
    from plait.server.service import ServerOptions

    if trust_remote_code or enable_auto_tool_choice or tool_call_parser or reasoning_parser:
        logging.getLogger("plait").info("Parsers are chosen from the chat template, and no remote code is run.")
    run(options, ServerOptions(served_model_name, api_key, chat_template, metrics_prefix), host, port)


@app.command()
@with_engine_flags
def score(
    options: EngineOptions,
    *,
    file: Annotated[str, typer.Argument(help="A FASTA file, which may be gzipped, or - for standard input.")],
    reduce: Annotated[str, Option(help="mean or sum, over a sequence's tokens.")] = "mean",
    prepend_bos: Annotated[
        bool, Option("--prepend-bos", help="Start with BOS, and so score the first base too.")
    ] = False,
    average_reverse_complement: Annotated[
        bool, Option("--average-reverse-complement", help="Average the scores of the two strands.")
    ] = False,
) -> None:
    """Write the id, length and log-likelihood of each sequence of a FASTA file."""
    from plait.server.score_file import run
    from plait.server.scoring import ScoreFields

    fields = {"reduce": reduce, "prepend_bos": prepend_bos, "average_reverse_complement": average_reverse_complement}
    run(options, file, ScoreFields.parse(fields))


@bench.command()
@with_engine_flags
def step(
    options: EngineOptions,
    decode: Annotated[str, Option(help="Batch sizes to decode at.")] = "1,8,64,256",
    prefill: Annotated[str, Option(help="Prefill steps, each as PROMPTSxTOKENS.")] = "1x512,4x2048",
    context: Annotated[int, Option(min=1, help="Tokens that each decoding sequence already holds.")] = 1024,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    profile: Annotated[bool, Option("--profile", help="Also show where each step's time goes.")] = False,
) -> None:
    """Time steady-state steps through the engine loop, beside the hardware's floor."""
    from plait.bench.step import run

    run(options, decode, prefill, context, as_json, profile)


@app.command()
def quantize(
    model: Annotated[str, typer.Argument(help="A hub id or a folder, not yet quantised.")],
    scheme: Annotated[str, Option(help="W4A16 or FP8.")],
    calibration: Annotated[Path, Option(help="Plain text, or JSONL with text, messages or input_ids.")],
    output: Annotated[Path, Option(help="The folder to make.")],
    revision: Annotated[str | None, Option(help=_ENGINE_HELP["revision"])] = None,
    group_size: Annotated[int, Option(help="The weights that share a scale in W4A16: 32, 64 or 128.")] = 128,
    iterations: Annotated[int, Option(min=0, help="Tuning steps for each block; 0 rounds to nearest.")] = 200,
    samples: Annotated[int, Option(min=1, help="The most samples to tune on.")] = 128,
    sequence_length: Annotated[int, Option(min=2, help="The most tokens in a sample.")] = 2048,
    batch_size: Annotated[int, Option(min=1, help="Samples in each rank's tuning step.")] = 8,
    gpus_per_group: Annotated[int, Option(help="Under torchrun, the GPUs of each process.")] = 1,
) -> None:
    """Make a quantised checkpoint with AutoRound."""
    from plait.quantize.recipe import Recipe

    recipe = Recipe(scheme.upper(), group_size, iterations, samples, sequence_length, batch_size)
    from plait.quantize.command import run

    run(model, revision, recipe, calibration.expanduser(), output, gpus_per_group)


@app.command()
def models() -> None:
    """List the installed model families, where each comes from, and whether it loads."""
    from plait.model.registry import describe_families

    rows = [("model_type", "package", "module", "state")]
    rows += [(entry.model_type, entry.origin, entry.target, state) for entry, state in describe_families()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def main() -> None:
    log_to_stderr()
    try:
        app(prog_name="plait")
    except PlaitError as error:
        sys.exit(f"error: {error}")
