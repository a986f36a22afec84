"""Cuts a long text into pieces that can be tokenized on several cores, with the same result.

A tokenizer first splits a text into words with a pattern, and no token spans two words. In each
pattern below, a word that has a letter ends before a space, a line break, a comma or a full stop,
just as at the end of the text. None of them looks behind. So a cut there changes no word.
"""

import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import tokenizers

PIECE = 2**13  # characters. No text of the quick lane is longer, so none waits for shared threads.
_REACH = 2**10  # how far to look for each cut
_BATCH = 16  # pieces

# Letters that NFC neither changes nor joins to the one before.
_LETTERS = {
    "Latin": "A-Za-z",
    "Greek": "\u03b1-\u03c9",
    "Cyrillic": "\u0410-\u044f",
    "Hebrew": "\u05d0-\u05ea",
    "Arabic": "\u0621-\u064a",
    "Devanagari": "\u0905-\u0939",
    "Thai": "\u0e01-\u0e2e",
    "kana": "\u3041-\u3096\u30a1-\u30fa",
    "Han": "\u4e00-\u9fa5",
    "Hangul": "\uac00-\ud7a3",
}
_CUT = re.compile(f"[{''.join(_LETTERS.values())}](?=[ \n,.\u3002\uff0c])")

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ALTERNATIVES = {
    "Llama 3": (_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*", _SPACES),
    "Qwen3": (_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS + r"[\r\n]*", _SPACES),
    "Qwen3.5": (
        _CONTRACTION,
        _LEAD + r"[\p{L}\p{M}]+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
        _SPACES,
    ),
    "Nemotron": (
        f"{_LEAD}{_UPPER}*{_LOWER}+",
        f"{_LEAD}{_UPPER}+{_LOWER}*",
        r"\p{N}",
        _SIGNS + r"[\r\n/]*",
        _SPACES,
    ),
}
PATTERNS = {family: "|".join(alternatives) for family, alternatives in _ALTERNATIVES.items()}

_NORMALIZERS: tuple[object, ...] = ({}, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})


def cut(text: str) -> list[str]:
    """Pieces of about `PIECE` characters, or longer where the text has no place to cut."""
    found = (_CUT.search(text, at, at + _REACH) for at in range(PIECE, len(text), PIECE))
    edges = [0, *(letter.end() for letter in found if letter), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(edges)]


def batches(pieces: Sequence[str]) -> Iterator[Sequence[str]]:
    """The pieces in order, in groups to tokenize at once.

    The library runs a group on threads that all requests share, but a lone piece on the caller's.
    So a long piece goes alone: it would hold up other texts, and leave its memory in every thread.
    """
    for is_long, run in itertools.groupby(pieces, lambda piece: len(piece) > 4 * PIECE):
        alike, size = list(run), 1 if is_long else _BATCH
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def can_cut(backend: tokenizers.Tokenizer) -> bool:
    """Whether this tokenizer is known to give the pieces of a text the tokens of the whole."""
    return (
        _settings(backend.normalizer) in _NORMALIZERS
        and _splits_at_cuts(_settings(backend.pre_tokenizer))
        and not any(map(_may_span_a_cut, backend.get_added_tokens_decoder().values()))
        and _only_prepends(backend)
    )


def _settings(stage: Any) -> dict[str, Any]:
    """A stage of a tokenizer, as tokenizer.json has it."""
    return {} if stage is None else dict(json.loads(stage.__getstate__()))


def _splits_at_cuts(pre_tokenizer: dict[str, Any]) -> bool:
    """Whether a known pattern makes the words: a listed one, or GPT-2's, which `use_regex` runs."""
    known = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in PATTERNS.values()
    ]
    match pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        case [*earlier, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}]:
            # Splitting off digits looks at one character at a time.
            splits = [step for step in earlier if step["type"] != "Digits"]
            return all(step in known for step in splits) and bool(splits or use_regex)
    return False


def _may_span_a_cut(added: tokenizers.AddedToken) -> bool:
    """An added token is found before the pattern runs, and may depend on its neighbours."""
    has_cut = _CUT.search(unicodedata.normalize("NFC", added.content))
    return bool(has_cut or added.rstrip or added.single_word)


def _only_prepends(backend: tokenizers.Tokenizer) -> bool:
    """Whether post-processing does no more than put special tokens, such as BOS, in front."""
    processor = _settings(backend.post_processor)
    if any(step.get("trim_offsets") for step in processor.get("processors", [processor])):
        return False  # it treats a text's first space differently
    plain, framed = (backend.encode("a b", add_special_tokens=add).ids for add in (False, True))
    return bool(plain and framed[backend.num_special_tokens_to_add(False) :] == plain)
