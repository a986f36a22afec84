"""The `plait bench` commands."""

from typing import Annotated

import typer
from typer import Option

from plait.cli.engine_flags import with_engine_flags
from plait.options import EngineOptions

bench = typer.Typer(help="Measure speed.", no_args_is_help=True)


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
