"""The time to first token for one screenshot, and for a conversation that adds one in each turn.

    python benchmarks/pictures.py http://127.0.0.1:8000      any OpenAI-style server on loopback
    python benchmarks/pictures.py CONFIG.json [FLAG...]      starts plait on random weights

Every screenshot is new, so only a conversation's own history can hit a cache.
"""

import argparse
import base64
import http.client
import io
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import tokenizers
from PIL import Image, ImageDraw

from plait.server.text.tokenizer import Tokenizer

TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
TEMPLATE = "{% for m in messages %} {{ m.role }} {{ m.content }}{% endfor %} assistant"
REPLY_TOKENS = 8
START_SECONDS = 600


class Turn(NamedTuple):
    """One request's results."""

    first_ms: float
    usage: dict[str, Any]
    reply: str

    def __str__(self) -> str:
        cached = (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens", "?")
        tokens = self.usage.get("prompt_tokens", "?")
        return f"{self.first_ms:6.1f} ms, {tokens} prompt tokens, {cached} cached"


def window(size: tuple[int, int], rng: random.Random) -> Image.Image:
    """A window full of text."""
    image = Image.new("RGB", size, tuple(rng.choices(range(200, 256), k=3)))
    draw, (width, height) = ImageDraw.Draw(image), size
    draw.rectangle((0, 0, width - 1, height - 1), outline="grey")
    for line in range(4, height - 16, 18):
        text = "".join(rng.choices("abcdefghiklmnoprstu    ", k=width // 8))
        draw.text((8, line), text, fill=tuple(rng.choices(range(120), k=3)))
    return image


def screenshot(size: tuple[int, int], windows: list[Image.Image], rng: random.Random) -> str:
    """A PNG of these windows in new places on a new background, as a data URL."""
    image = Image.new("RGB", size, tuple(rng.choices(range(256), k=3)))
    for each in rng.sample(windows, len(windows)):
        image.paste(each, (rng.randrange(size[0] // 2), rng.randrange(size[1] // 2)))
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def ask(connection: http.client.HTTPConnection, model: str, messages: list[Any]) -> Turn:
    """The clock runs from the body's first byte to the first chunk with text or an ending."""
    fields = {"max_tokens": REPLY_TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}
    body = {"model": model, "messages": messages, "stream_options": {"include_usage": True}}
    data = json.dumps(body | fields).encode()
    started = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", data, {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        sys.exit(f"The server answered {response.status}: {response.read().decode()[:500]}")

    first_ms, reply = 0.0, ""
    usage: dict[str, Any] = {}
    for line in response:
        if not line.startswith(b"data: {"):
            continue
        chunk = json.loads(line[6:])
        if "error" in chunk:
            sys.exit(f"The server failed: {chunk['error']}")
        usage = chunk.get("usage") or usage
        for choice in chunk["choices"]:
            delta = choice["delta"]
            text = delta.get("content") or delta.get("reasoning") or ""
            reply += text
            if not first_ms and (text or choice.get("finish_reason")):
                first_ms = (time.perf_counter() - started) * 1e3
    if not first_ms:
        sys.exit("The stream ended without a token")
    return Turn(first_ms, usage, reply)


def measure(url: str, size: tuple[int, int], turns: int, repeats: int) -> None:
    address, rng = urlsplit(url), random.Random()
    if address.hostname not in ("127.0.0.1", "localhost", "::1"):
        sys.exit("The server must be on loopback")

    windows = [window((size[0] // 2, size[1] // 2), rng) for _ in range(4)]
    reported = sorted({1, min(2, turns), turns})

    def converse(name: str, length: int) -> list[Turn]:
        pictures, messages = [screenshot(size, windows, rng) for _ in range(length)], []
        results: list[Turn] = []
        with closing(http.client.HTTPConnection(address.netloc, timeout=300)) as connection:
            connection.request("GET", "/v1/models")
            model = json.load(connection.getresponse())["data"][0]["id"]
            for picture in pictures:
                content = [
                    {"type": "image_url", "image_url": {"url": picture}},
                    {"type": "text", "text": "what is on the screen now"},
                ]
                messages.append({"role": "user", "content": content})
                results.append(ask(connection, model, messages))
                messages.append({"role": "assistant", "content": results[-1].reply})
                if len(results) in reported:
                    print(f"{name}, turn {len(results):2}: {results[-1]}", flush=True)
        return results

    converse("Warm-up", 2)
    conversations = [converse(f"Conversation {n + 1}", turns) for n in range(repeats)]
    print(f"Time to first token at {size[0]}x{size[1]}, over {repeats} conversations:")
    for number in reported:
        times = [results[number - 1].first_ms for results in conversations]
        print(
            f"  turn {number:2}: median {statistics.median(times):6.1f} ms "
            f"({min(times):.1f} to {max(times):.1f})",
            flush=True,
        )


def write_folder(config_file: Path, folder: Path) -> None:
    """The config, with a made-up tokenizer that has its image tokens, and Qwen3.5's sizes."""
    config = json.loads(config_file.read_text())
    names = {config[key]: name for key, name in TOKENS.items()}
    made = json.loads(Tokenizer.generate(config["text_config"]["vocab_size"]).backend.to_str())
    words, merges = made["model"]["vocab"], made["model"]["merges"]
    lost = {word for word, token in words.items() if token in names}
    backend = tokenizers.Tokenizer.from_str(json.dumps(made))
    backend.model = tokenizers.models.BPE(
        {names.get(token, word): token for word, token in words.items()},
        [tuple(pair) for pair in merges if not lost & {*pair, "".join(pair)}],
    )
    backend.add_special_tokens(list(names.values()))
    backend.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "preprocessor_config.json").write_text("{}")


@contextmanager
def own_server(config_file: Path, flags: list[str]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_folder(config_file, folder)
        command = [sys.executable, "-m", "plait", "serve", name, "--load-format=dummy", "--port=0"]
        with (folder / "log").open("w") as log:
            server = subprocess.Popen([*command, *flags], stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (found := re.search(r"at (http://\S+),", (folder / "log").read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit("plait did not start")
                time.sleep(0.2)
            yield found[1]
        finally:
            server.terminate()
            server.wait()
            print((folder / "log").read_text()[-3000:], file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("target", help="a server's URL, or a config.json")
    parser.add_argument("--size", default="1920x1080")
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    args, flags = parser.parse_known_args()
    width, height = map(int, args.size.split("x"))
    given = args.target.startswith("http://")
    with nullcontext(args.target) if given else own_server(Path(args.target), flags) as url:
        measure(url, (width, height), args.turns, args.repeats)


if __name__ == "__main__":
    main()
