"""Finds thousands of words that are each one token for the server's model.

A prompt drawn from few words would flatter the routing of experts and n-gram drafts. The words are
read out of the server's own vocabulary, so a prompt's length in words is its length in tokens.
"""

import re

from msgspec import Struct

from plait.bench.serve.client import Client

# How many of a vocabulary's first ids to read, which are its commonest tokens. Each is tried until
# the server accepts one.
IDS_READ = (32_000, 8_000, 2_000)
FEWEST_WORDS = 200
SEPARATOR = ","


class _Text(Struct):
    prompt: str


class _Tokens(Struct):
    tokens: list[int]


async def one_token_words(client: Client) -> list[str] | None:
    """The words, each after its space; None if the server does not show enough of them."""
    if not (tokens := await _tokenize(client, SEPARATOR)):
        return None
    candidates = await _candidates(client, tokens[-1])
    if len(candidates) < FEWEST_WORDS:
        return None

    # A candidate may be only a part of its token, so count the tokens of each.
    tokens = await _tokenize(client, "".join(word + SEPARATOR for word in candidates))
    ends = [index for index, token in enumerate(tokens) if token == tokens[-1]]
    if len(ends) != len(candidates):
        return None
    starts = [0, *(end + 1 for end in ends[:-1])]
    words = [
        word for word, start, end in zip(candidates, starts, ends, strict=True) if end - start == 1
    ]
    return words if len(words) >= FEWEST_WORDS else None


async def _tokenize(client: Client, text: str) -> list[int]:
    reply = await client.ask("tokenize", {"prompt": text, "add_special_tokens": False}, _Tokens)
    return reply.tokens if reply else []


async def _candidates(client: Client, separator: int) -> list[str]:
    """What looks like a word among the first tokens. The separator keeps neighbours apart."""
    for count in IDS_READ:
        tokens = [token for index in range(count) for token in (index, separator)]
        if reply := await client.ask("detokenize", {"tokens": tokens}, _Text):
            return list(dict.fromkeys(re.findall(r" [a-z]{2,}", reply.prompt)))
    return []
