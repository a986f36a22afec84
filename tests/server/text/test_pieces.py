"""A text that is tokenized in pieces has the tokens of the whole, in the same places."""

import importlib.util
import random
import unicodedata
from pathlib import Path

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, processors
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split

from plait.server.schemas import limits
from plait.server.text import pieces
from plait.server.text.tokenizer import Tokenizer

# Letters of both cases, marks that NFC joins or parts, contractions, and every kind of space.
FRAGMENTS = [
    *"aaAsteяλשبहกもカ中한१1éक़\u0301\u3099\u11a8😀'/_<,.。\uff0c   \n\n\r\t\u00a0",
    *("'s", "'re", "<|end|>", "<mask>", "word"),
]


def random_texts(count):
    draw = random.Random(0)
    return ["".join(draw.choices(FRAGMENTS, k=draw.randrange(60))) for _ in range(count)]


def as_bytes(**settings):
    return ByteLevel(**{"add_prefix_space": False, "use_regex": False} | settings)


def by_pattern(pattern, behavior="isolated"):
    return Sequence([Split(Regex(pattern), behavior), as_bytes()])


def template(single):
    return processors.TemplateProcessing(single, special_tokens=[("<s>", 0)])


@pytest.fixture(scope="module")
def build():
    """Tokenizers whose merges were learnt with no pattern, so they would join across any cut."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = as_bytes()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    trained.train_from_iterator(random_texts(1000), trainer)

    def build(added=(), **stages):
        backend = tokenizers.Tokenizer(trained.model)
        backend.add_tokens(["<|end|>", "word", AddedToken("<mask>", lstrip=True), *added])
        for name, stage in ({"pre_tokenizer": as_bytes(use_regex=True)} | stages).items():
            setattr(backend, name, stage)
        return Tokenizer(backend, {})

    return build


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 2)
    monkeypatch.setattr(pieces, "_REACH", 2)
    monkeypatch.setattr(pieces, "_BATCH", 2)


def agrees(tokenizer, text, special=True):
    whole = tokenizer.backend.encode(text, add_special_tokens=special)
    joined = tokenizer.encode(text, add_special_tokens=special)
    covered = {at: whole.char_to_token(at) for at in range(min(len(text), 200))}
    return (
        joined.ids == whole.ids
        and tokenizer.encode(text, add_special_tokens=special, ids_only=True).ids == whole.ids
        and (joined.tokens, joined.special_tokens_mask) == (whole.tokens, whole.special_tokens_mask)
        and [*map(joined.end_of, range(len(joined)))] == [end for _, end in whole.offsets]
        and joined.ends == [end for _, end in whole.offsets]
        and all(token is None or joined.token_at(at) == token for at, token in covered.items())
    )


CUT = {
    "GPT-2": {"post_processor": processors.ByteLevel(trim_offsets=False)},
    "SmolLM": {"pre_tokenizer": Sequence([Digits(True), as_bytes(use_regex=True)])},
    "a BOS": {"post_processor": template("<s> $A")},
    **{
        f"{family}, {normalizer}": {"pre_tokenizer": by_pattern(pattern), "normalizer": normalizer}
        for family, pattern in pieces.PATTERNS.items()
        for normalizer in (None, normalizers.NFC())
    },
}


@pytest.mark.parametrize("stages", CUT.values(), ids=CUT)
def test_pieces_give_the_whole_texts_tokens(build, short_pieces, stages):
    tokenizer = build(**stages)
    assert pieces.can_cut(tokenizer.backend)
    texts = random_texts(150)
    assert sum(len(pieces.cut(text)) - 1 for text in texts) > 100
    assert [text for n, text in enumerate(texts) if not agrees(tokenizer, text, n % 2 == 0)] == []


WHOLE = {
    "no pattern": {"pre_tokenizer": as_bytes()},
    "another pattern": {"pre_tokenizer": by_pattern(r"\S+\s*")},
    "a space in front": {"pre_tokenizer": as_bytes(use_regex=True, add_prefix_space=True)},
    "SentencePiece": {"pre_tokenizer": Metaspace("Ġ")},
    "a step that strips": {"normalizer": normalizers.Strip()},
    "an EOS": {"post_processor": template("$A <s>")},
    "trimmed places": {"post_processor": processors.ByteLevel(trim_offsets=True)},
    "a token with a space": {"added": ["a "]},
    "a token that takes spaces": {"added": [AddedToken("s", rstrip=True)]},
    "a token that stands alone": {"added": [AddedToken(".zz", single_word=True)]},
}


@pytest.mark.parametrize("stages", WHOLE.values(), ids=WHOLE)
def test_a_tokenizer_that_a_cut_would_change_gets_the_whole_text(build, short_pieces, stages):
    tokenizer, texts = build(**stages), [*random_texts(150), "xxa.zz"]
    assert all(agrees(tokenizer, text) for text in texts)
    tokenizer._can_cut = True
    assert not all(agrees(tokenizer, text) for text in texts)


def test_a_long_text_is_cut_into_pieces_of_a_like_size(build):
    text = Path(random.__file__).read_text() + "ACGT" * pieces.PIECE + " and the end"
    *source, dna = pieces.cut(text)
    assert "".join([*source, dna]) == text and len(dna) > 4 * pieces.PIECE and len(source) > 2
    assert all(abs(len(piece) - pieces.PIECE) < 1024 for piece in source)
    assert agrees(build(), text)


def test_only_short_pieces_of_long_texts_reach_the_shared_threads():
    assert len(pieces.cut("a " * (limits.LONG_TEXT_CHARACTERS // 2))) == 1
    short, long = "a" * pieces.PIECE, "1" * 5 * pieces.PIECE
    given = [short] * 20 + [long] * 2 + [short] * 3
    batches = list(pieces.batches(given))
    assert [*map(len, batches)] == [16, 4, 1, 1, 3]
    assert [piece for batch in batches for piece in batch] == given


def test_every_character_before_a_cut_is_a_letter_that_nfc_leaves():
    characters = [*map(chr, range(0x10000))]
    joined = {part for each in characters for part in unicodedata.normalize("NFD", each)[1:]}
    letters = [each for each in characters if pieces._CUT.match(each + " ")]
    assert len(letters) > 30000 and joined.isdisjoint(letters)
    assert all(each.isalpha() and unicodedata.is_normalized("NFC", each) for each in letters)


@pytest.mark.parametrize(
    "family, file",
    [
        ("Llama 3", "convert_slow_tokenizer.py"),
        ("Qwen3", "models/qwen2/tokenization_qwen2.py"),
        ("Qwen3.5", "models/qwen3_5/tokenization_qwen3_5.py"),
        ("Nemotron", "tokenization_utils_tokenizers.py"),  # Mistral's Tekken
    ],
)
def test_the_patterns_are_spelt_as_in_transformers(family, file):
    folder = Path(importlib.util.find_spec("transformers").origin).parent
    assert f'"{pieces.PATTERNS[family]}"' in (folder / file).read_text(encoding="utf-8")
