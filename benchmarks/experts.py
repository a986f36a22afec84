"""Measures each candidate launch of the experts' grouped products, on one layer of random weights.

python -m benchmarks.experts [--model nano] [--format nvfp4] [--rows 64]

A line gives a launch's time, the rate at which it reads the chosen experts' weights, its rate of
arithmetic, and its worst row's relative error against plain PyTorch. Where FP8 rounds the rows, the
time and the error include that. With TRITON_INTERPRET=1 it runs tiny sizes on a CPU.
"""

import argparse
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.attention import BEYOND_L2, DEVICE, DTYPE, Fixed, measure
from plait.integers import cdiv
from plait.layers.kernels.launch import INTERPRETED, triton
from plait.layers.kernels.moe.experts import project_ref
from plait.layers.kernels.moe.quant_experts import applies_swiglu, project
from plait.layers.kernels.moe.route import Router, Routes, route_ref
from plait.layers.kernels.quant.format import Format, Matrix, join, pack
from plait.layers.kernels.tuning.tuner import Tuner


class Shape(NamedTuple):
    experts: int
    top_k: int
    width: int
    size: int
    gated: bool


# Of Nemotron 3 Nano and Qwen3.5-35B-A3B.
SHAPES = {"nano": Shape(128, 6, 1856, 2688, False), "qwen": Shape(256, 8, 512, 2048, True)}
FORMATS = {"bfloat16": None} | {format.name.lower(): format for format in Format}
ROWS = [1, 8, 64, 1024, 8192]
if INTERPRETED:
    SHAPES, ROWS = {"tiny": Shape(2, 1, 16, 32, True)}, [3]


class Listing(Tuner):
    """Launches nothing, and notes the candidates that it is offered."""

    candidates: Sequence[Any] = ()

    def run(self, kernel: str, shape: Any, bucket: int, candidates: Any, attempt: Any) -> Any:
        self.candidates = candidates


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


def random_stack(experts: int, outputs: int, inputs: int, format: Format | None) -> Matrix:
    plain = (normal(1, outputs, inputs) / inputs**0.5 for _ in range(experts))
    return join([each if format is None else pack(each, format) for each in plain], DTYPE)


def random_routes(shape: Shape, rows: int) -> Routes:
    bias = torch.zeros(shape.experts, device=DEVICE)
    router = Router(normal(1, shape.experts, 256) / 16, bias, shape.top_k, 1.0, True)
    return route_ref(normal(rows, 256), router, torch.tensor([rows]), bias.int())


def compare(shape: Shape, weights: Matrix, rows: int, *, up: bool) -> None:
    """Reports every candidate, over as many routings in turn as outgrow the L2 cache."""
    choices, gated = rows * shape.top_k, up and shape.gated
    turns = 1 if INTERPRETED else cdiv(BEYOND_L2, min(choices, shape.experts) * weights[0].nbytes)
    routings = [random_routes(shape, rows) for _ in range(turns)]
    read = sum(int(routes.counts.count_nonzero()) for routes in routings) * weights[0].nbytes
    flops = 2 * turns * choices * weights[0].numel()

    if up:
        x = normal(rows, shape.size)
        whole = gated and not applies_swiglu(x, weights, routings[0], Tuner())
        expected = x.new_empty(choices, shape.width * (1 + whole))
    else:
        x, expected = normal(choices, shape.width), normal(shape.top_k, rows, shape.size)
    project_ref(x, weights, routings[-1], expected, up=up, gated=gated)
    out = torch.empty_like(expected)

    def run(tuner: Tuner) -> None:
        for routes in routings:
            project(x, weights, routes, out, tuner, up=up, gated=gated)

    run(listing := Listing())
    for config in listing.candidates:
        label = " ".join(f"{name}={value}" for name, value in config._asdict().items() if value)
        out.fill_(torch.nan)
        try:
            seconds = measure(lambda config=config: run(Fixed(config)), graph=True)
        except triton.OutOfResources:
            print(f"  {label:68} does not fit")
            continue
        error = ((out - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)).max()
        print(
            f"  {label:68}{seconds / turns * 1e6:7.1f} µs  {read / seconds / 1e12:4.2f} TB/s  "
            f"{flops / seconds / 1e12:4.0f} TFLOP/s  {error:.0e}",
            flush=True,
        )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    options = parser.parse_args()
    if not INTERPRETED:
        print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}")

    for model, format, up in itertools.product(options.model, options.format, (True, False)):
        shape = SHAPES[model]
        matrix = (shape.width * (1 + shape.gated), shape.size) if up else (shape.size, shape.width)
        weights = random_stack(shape.experts, *matrix, FORMATS[format])
        for rows in options.rows:
            print(f"{model} in {format}, {'up' if up else 'down'}, {rows} rows")
            compare(shape, weights, rows, up=up)


if __name__ == "__main__":
    main()
