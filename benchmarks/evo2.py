"""Evo 2's figures, from one start of the engine: `python -m benchmarks.evo2 [MEASURE ...]`.

decode    a step of 1 and of 64 sequences, beside its floor
score     `LLM.score` on one window, from text to score, beside its floor
variants  a window and three variants of its centre, against four unrelated windows
long      the time and the peak of activation memory, for a window and for longer sequences
profile   where the time of a decode and of a prefill goes

Weights are random, and every sequence is new, so only a call's own prefixes are shared.
"""

import argparse
import atexit
import gc
import random
import statistics
import time

import torch

from plait import LLM
from plait.bench.floor import Ceilings
from plait.bench.step import StepBench

MEASURES = ("decode", "score", "variants", "long", "profile")


def dna(length: int) -> str:
    return "".join(random.choices("ACGT", k=length))


def with_variants(window: str) -> list[str]:
    centre = len(window) // 2
    return [
        window,
        *(
            window[:centre] + base + window[centre + 1 :]
            for base in "ACGT"
            if base != window[centre]
        ),
    ]


def score_ms(llm: LLM, calls: list[list[str]]) -> float:
    times = []
    for sequences in calls:
        start = time.perf_counter()
        llm.score(sequences, use_tqdm=False)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def report(name: str, ms: float, floor_ms: float, note: str = "") -> None:
    print(
        f"{name:16}{ms:10.2f} ms   floor {floor_ms:9.2f} ms   {ms / floor_ms:.2f}x floor{note}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "measures", nargs="*", metavar="MEASURE", help="by default, all but profile"
    )
    parser.add_argument(
        "--model", default="arcinstitute/evo2_7b", help="a hub id or a .yml; nothing is downloaded"
    )
    parser.add_argument("--window", type=int, default=8192)
    parser.add_argument("--longest", type=int, default=2**18)
    parser.add_argument("--autotune", default="runtime")
    args = parser.parse_args()
    measures, window = args.measures or MEASURES[:-1], args.window
    if unknown := set(measures) - set(MEASURES):
        parser.error(f"there is no measure called {min(unknown)}")

    on_gpu = torch.cuda.is_available()
    ceilings = Ceilings.measure(
        torch.device("cuda" if on_gpu else "cpu"), torch.bfloat16 if on_gpu else torch.float32
    )
    started, longest = (
        time.perf_counter(),
        max(args.longest if "long" in measures else 0, window + 1, 2048),
    )
    # Start-up tunes and captures a decode for each bucket of them.
    seats = 64 if "decode" in measures else 4
    llm = LLM(
        args.model,
        load_format="dummy",
        max_model_len=longest,
        max_num_seqs=seats,
        autotune=args.autotune,
        deterministic=False,  # evo2_batching.py measures what the default costs
    )
    engine = llm._session._engine._engine
    model, bench = engine.worker.model, StepBench(engine, ceilings)
    gc.freeze()  # as the server's engine process does
    atexit.register(gc.unfreeze)  # or Triton 3.9 reports the frozen objects as leaks
    print(
        f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}: ready in "
        f"{time.perf_counter() - started:.0f} s"
    )

    if "decode" in measures:
        for batch in (1, 64):
            report(*bench.decode(batch, min(window, 1024)))
    if "score" in measures:
        ms = score_ms(llm, [[dna(window)] for _ in range(7)])
        report(f"score {window}", ms, ceilings.prefill_ms(model, 1, window, 0))
    if "variants" in measures:
        related = score_ms(llm, [with_variants(dna(window)) for _ in range(3)])
        unrelated = score_ms(llm, [[dna(window) for _ in range(4)] for _ in range(3)])
        print(
            f"variants {related:.0f} ms, unrelated windows {unrelated:.0f} ms: "
            f"{unrelated / related:.2f}x as fast"
        )
    if "profile" in measures:
        bench.profile = True
        bench.decode(1, min(window, 1024))
        bench.prefill(1, window)
    for length in (window, 4 * window, args.longest) if "long" in measures else ():
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        before, ms = torch.cuda.memory_allocated(), score_ms(llm, [[dna(length)]])
        note = (
            f"   activations {(torch.cuda.max_memory_allocated() - before) / 2**20:.0f} MiB"
            if on_gpu
            else ""
        )
        report(f"score {length}", ms, ceilings.prefill_ms(model, 1, length, 0), note)
    print(f"kernels compiled after start-up: {engine.worker.late_compilations}")


if __name__ == "__main__":
    main()
