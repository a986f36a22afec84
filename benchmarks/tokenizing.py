"""Times the tokenizing of one long prompt, whole and in pieces.

python -m benchmarks.tokenizing [FOLDER]

The text is Python's standard library. FOLDER holds a tokenizer.json; without it, the tokenizer is
the generated one that `--load-format dummy` gets. No GPU is needed.
"""

import argparse
import os
import statistics
import sysconfig
import timeit
from pathlib import Path

from plait.server.text.tokenizer import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--characters", type=int, default=400_000)
    args = parser.parse_args()

    tokenizer = Tokenizer.load(args.folder) if args.folder else Tokenizer.generate(131072)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text(encoding="utf-8") for file in files)[: args.characters]
    ways = {
        "whole": lambda: tokenizer.backend.encode(text, add_special_tokens=False).ids,
        "in pieces": lambda: tokenizer.encode(text).ids,
    }
    whole, joined = (encode() for encode in ways.values())
    if whole != joined:
        raise SystemExit("the pieces have other tokens than the whole text")

    print(f"{len(text):,} characters, {len(whole):,} tokens, {os.cpu_count()} cores")
    for name, encode in ways.items():
        seconds = statistics.median(timeit.repeat(encode, number=1, repeat=7))
        print(f"{name:10} {seconds * 1e3:6.0f} ms")


if __name__ == "__main__":
    main()
