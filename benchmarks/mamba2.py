"""Measures each candidate launch of Mamba-2's two decode kernels, on random state.

python -m benchmarks.mamba2 [--model lightning] [--sequences 256] [--drafts 3]

A line gives a launch's time for one layer, and the worst row's relative error against plain PyTorch
when the other kernel has its default launch. Tails have every length, as under load.
"""

import argparse
import functools
import itertools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.attention import BEYOND_L2, DEVICE, DTYPE, measure
from plait.constants import FOLD, PAGE
from plait.integers import cdiv
from plait.layers.kernels.launch import triton
from plait.layers.kernels.mamba2.decode import ssm_decode
from plait.layers.kernels.mamba2.reference import StateSpace, Tails, ssm_decode_ref
from plait.layers.kernels.recurrence import tail_length
from plait.layers.kernels.tuning.tuner import Tuner
from plait.layers.runtime import Runtime
from plait.scheduler.policy.plan import SequenceSlice
from plait.scheduler.worker.batch_builder import BatchBuilder


class Shape(NamedTuple):
    heads: int
    head_size: int
    state_size: int
    groups: int


# Of Nemotron 3.5 Lightning and Nemotron-Nano-9B-v2.
SHAPES = {"lightning": Shape(64, 64, 128, 8), "nano-9b": Shape(128, 80, 128, 8)}


class Choosing(Tuner):
    """Launches one kernel in one configuration, and unless `alone` the other in its default."""

    def __init__(self, kernel: str = "", config: Any = None, *, alone: bool = False) -> None:
        super().__init__()
        self.kernel, self.config, self.alone = kernel, config, alone
        self.offered: dict[str, Sequence[Any]] = {}

    def run(self, kernel: str, shape: Any, bucket: int, candidates: Any, attempt: Any) -> None:
        self.offered[kernel] = candidates
        if kernel == self.kernel:
            attempt(self.config)
        elif not self.alone:
            attempt(candidates[0])


def uniform(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.rand(shape, dtype=dtype, device=DEVICE)


class Case:
    """One step's rows, and the slots of as many layers as outgrow the L2 cache."""

    def __init__(self, shape: Shape, sequences: int, width: int) -> None:
        heads, head_size, state_size, groups = shape
        rates, skips, biases = -uniform(heads), uniform(heads), -4 * uniform(heads)
        self.space = StateSpace(rates, skips, biases, head_size, state_size, groups)

        inner, keys, rows = heads * head_size, groups * state_size, sequences * width
        self.xbc = uniform(rows, inner + 2 * keys, dtype=DTYPE) - 0.5
        self.dt = uniform(rows, heads, dtype=DTYPE)
        self.out = uniform(rows, inner, dtype=DTYPE)

        self.states = uniform(sequences, heads, head_size, state_size) - 0.5
        length = tail_length(width)
        layers = min(cdiv(BEYOND_L2, self.xbc.nbytes), 16)
        self.tails = []
        for _ in range(layers):
            both = uniform(sequences, length * (inner + keys), dtype=DTYPE) - 0.5
            parts = both.split([length * inner, length * keys], 1)
            x, b = (part.unflatten(1, (length, -1)) for part in parts)
            self.tails.append(Tails(x, b, uniform(sequences, length, heads) / 10))

        runtime = Runtime(DEVICE, DTYPE, 2 * PAGE, decode_width=width)
        builder = BatchBuilder(runtime, sequences, rows)
        contexts = [PAGE + index % FOLD for index in range(sequences)]
        builder.requests.seq_lens[:] = torch.tensor(contexts)
        builder.requests.checkpoint_positions.fill_(PAGE)
        slices = [
            SequenceSlice(index, width, context, array("i", [0, 0]), index)
            for index, context in enumerate(contexts)
        ]
        self.batch = builder.build(slices, [])

    def run(self, tuner: Tuner) -> None:
        for tails in self.tails:
            ssm_decode(
                self.space, self.xbc, self.dt, self.states, tails, self.out, self.batch, tuner
            )

    def error(self, tuner: Tuner) -> float:
        expected, actual = torch.empty_like(self.out), torch.full_like(self.out, torch.nan)
        inputs, tails = (self.space, self.xbc, self.dt), self.tails[0]
        ssm_decode(*inputs, self.states.clone(), tails, actual, self.batch, tuner)
        ssm_decode_ref(*inputs, self.states.clone(), tails, expected, self.batch)
        errors = (actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
        return errors.max().item()


def compare(case: Case) -> None:
    listing = Choosing()
    case.error(listing)
    for kernel, candidates in listing.offered.items():
        for config in candidates:
            fields = (f"{name}={value}" for name, value in config._asdict().items() if value)
            error = case.error(Choosing(kernel, config))
            # Alone, the second kernel would read scalars that nothing wrote.
            tuner = Choosing(kernel, config, alone=kernel == "ssm_tail")
            seconds = measure(functools.partial(case.run, tuner), graph=True) / len(case.tails)
            label = f"{'tail' if tuner.alone else 'tail and checkpoint'}: {' '.join(fields)}"
            print(f"  {label:80}{seconds * 1e6:7.1f} µs  {error:.0e}", flush=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--sequences", nargs="+", type=int, default=[256])
    parser.add_argument("--drafts", nargs="+", type=int, default=[0, 3])
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}")

    for model, sequences, drafts in itertools.product(
        options.model, options.sequences, options.drafts
    ):
        print(f"{model}, {sequences} sequences, {drafts} drafts")
        compare(Case(SHAPES[model], sequences, 1 + drafts))


if __name__ == "__main__":
    main()
