"""Times new weights, sleep and waking, and compares the results after each with a fresh start's.

python -m benchmarks.control CONFIG [--quantization fp8] [--gpu-memory-utilization 0.6]

CONFIG is a config file, which runs on random weights. The device must have room for a second copy
of them, which stands for a trainer's. There is one start, and the exit status is 1 if any result
differs from its own.

Before each update the model is zeroed, and fills the cache with its wrong state. So only an update
that writes every tensor and forgets that state can give the first results again. During each sleep
the freed memory is filled with NaN, as a trainer would overwrite it.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from benchmarks.caching import Client
from plait.model.loading.device import GIB
from plait.model.loading.loaders import DummyLoader, TensorRequest
from plait.model.model import Model
from plait.model.update.catalog import Survey
from plait.model.update.given import in_memory
from plait.model.update.walk import held_tensors
from plait.options import EngineOptions
from plait.scheduler.control.controller import Controller
from plait.scheduler.control.messages import Control, ResetCache, Sleep, Status, Update, Wake
from plait.scheduler.engine import Engine


class Drawing(Survey):
    """A survey that draws the random tensors of a model, whole and under their stored names."""

    def __init__(self, model: Model) -> None:
        assert model.recipe is not None
        super().__init__(model.runtime, model.recipe)
        self.tensors: dict[str, Tensor] = {}
        self._random = DummyLoader(model.runtime)

    def _fill(self, out: Tensor, request: TensorRequest) -> None:
        name, shape, dummy, *_ = request
        self.tensors[name] = self._random.tensor(name, shape, dummy=dummy, dtype=out.dtype)


class Trial:
    """An engine, with the results that it gave when it was fresh."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.controller = engine, Controller(engine)
        self.fresh = self.results()
        self.differed = False

    def results(self) -> list[tuple[int, float]]:
        """Tokens and logprobs that pass through a prefill's graph, an eager one and decode's."""
        client, found = Client(self.engine), list[tuple[int, float]]()
        for length in (40, min(3000, self.engine.ready.max_model_len - 16)):
            client.submit(client.prompt(length), 12, logprobs=0)
            for output in client.drain():
                values = (logprob.value for logprob in output.logprobs or ())
                found += zip(output.tokens, values, strict=True)
        return found

    def compare(self) -> None:
        now = self.results()
        verdict = "equal a fresh start's to the bit"
        if now != self.fresh:
            self.differed = True
            gap = max(abs(a - b) for (_, a), (_, b) in zip(now, self.fresh, strict=True))
            verdict = f"DIFFER from a fresh start's, by up to {gap:g}"
        late = self.engine.worker.late_compilations
        say(f"  {len(now)} tokens and logprobs {verdict}; {late} late compilations")

    def spoil(self) -> None:
        """Zeroes the model, and fills the cache with what it then computes."""
        for tensor in held_tensors(self.engine.worker.model).values():
            tensor.zero_()
        self.seconds(ResetCache())
        if self.results() == self.fresh:
            raise RuntimeError("the results do not depend on the weights, so they prove nothing")

    def seconds(self, message: Control) -> float:
        return timed(lambda: self.controller.act(message))


def updates(trial: Trial) -> None:
    model = trial.engine.worker.model
    assert model.recipe is not None
    model.recipe.build(drawing := Drawing(model))
    size = sum(tensor.nbytes for tensor in drawing.tensors.values()) / GIB

    def update() -> Status:
        return trial.controller.load_tensors(in_memory(drawing.tensors.items()), Update())

    for turn in ("first", "second"):
        trial.spoil()
        seconds = timed(update)
        say(f"{turn} update, of {size:.1f} GiB in {len(drawing.tensors)} tensors: {seconds:.2f} s")
        trial.compare()
    drawing.tensors.clear()  # or they would count as memory that sleep does not free


def sleep(trial: Trial, turn: str) -> None:
    torch.cuda.empty_cache()
    awake = used_bytes()
    seconds = trial.seconds(Sleep())
    asleep = used_bytes()
    say(
        f"{turn} sleep: {seconds:.2f} s, from {awake / GIB:.2f} to {asleep / GIB:.2f} GiB: "
        f"{(awake - asleep) / max(awake, 1):.1%} freed; "
        f"torch still holds {trial.engine.worker.reserved_bytes() / GIB:.2f} GiB"
    )
    overwrite(awake - asleep)


def overwrite(size: int) -> None:
    """Fills so much of the GPU's free memory with bytes that are NaN in every float format."""
    if size > 0:
        with suppress(torch.OutOfMemoryError):  # another program may have taken it
            torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()


def timed(act: Callable[[], Status]) -> float:
    synchronize()
    start = time.perf_counter()
    if error := act().error:
        raise RuntimeError(error)
    synchronize()
    return time.perf_counter() - start


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def used_bytes() -> int:
    """On the whole GPU, with CUDA's own context."""
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return total - free


def say(line: str) -> None:
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("--quantization")
    parser.add_argument("--autotune", default="off", help="off starts sooner")
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.6)
    parser.add_argument("--max-model-len", type=int, default=8192)
    # A count that the engine chose would follow its history, and change the rounding.
    parser.add_argument("--speculative-tokens", type=int, default=2)
    flags = vars(parser.parse_args())
    options = EngineOptions(flags.pop("config"), load_format="dummy", max_token_gap="off", **flags)

    start = time.perf_counter()
    trial = Trial(Engine(options))
    say(f"start: {time.perf_counter() - start:.1f} s, {len(trial.engine.worker.shapes)} graphs")
    updates(trial)

    sleep(trial, "first")  # it pins host memory
    say(f"first waking: {trial.seconds(Wake()):.2f} s")
    trial.compare()

    sleep(trial, "second")
    weights, rest = trial.seconds(Wake(("weights",))), trial.seconds(Wake(("kv_cache",)))
    say(f"second waking: {weights + rest:.2f} s, of which the weights took {weights:.2f} s")
    trial.compare()
    sys.exit(trial.differed)


if __name__ == "__main__":
    main()
