"""A model's tokenizer.json, with the names and the chat template that lie beside it."""

import itertools
import re
import string
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from plait.errors import PlaitError
from plait.files import read_json, read_text
from plait.model.loading.byte_tokenizer import BYTE_OF, byte_tokenizer
from plait.server.text.encoded_text import EncodedText
from plait.server.text.pieces import batches, can_cut, cut

_SLICE = 2**16  # characters
_CUT_TOKENS = 64  # allowed for a word that a slice cuts in two
_NAMED_TOKENS = (
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
)
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


class Tokenizer:
    """A model's tokenizer, with its named tokens and chat templates."""

    def __init__(
        self, backend: tokenizers.Tokenizer, config: dict[str, Any], *, generated: bool = False
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.generated = generated
        self.absent = not backend.get_vocab_size()
        self.class_name: str = config.get("tokenizer_class") or "PreTrainedTokenizerFast"
        given = config.get("chat_template")
        listed: list[Any] = (
            given if isinstance(given, list) else [{"name": "default", "template": given}]
        )
        self.chat_templates: dict[str, str] = {
            each["name"]: each["template"] for each in listed if each["template"]
        }
        named = {name: config[name] for name in _NAMED_TOKENS if config.get(name)}
        self.named_tokens = {
            name: t["content"] if isinstance(t, dict) else t for name, t in named.items()
        }
        added = backend.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.eos_id: int | None = (
            backend.token_to_id(self.named_tokens["eos_token"]) if "eos_token" in named else None
        )
        self._byte_level = (
            backend.decoder is not None and b'"ByteLevel"' in backend.decoder.__getstate__()
        )
        self._can_cut = can_cut(backend)

    @classmethod
    def load(cls, folder: Path) -> Self:
        text = read_text(folder / "tokenizer.json")
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise PlaitError(f"{folder / 'tokenizer.json'} is not a tokenizer: {error}") from None
        config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json"):
            config |= read_json(folder / name) if (folder / name).is_file() else {}
        if (template := folder / "chat_template.jinja").is_file():
            config["chat_template"] = read_text(template)
        return cls(backend, config)

    @classmethod
    def of_bytes(cls) -> Self:
        backend = tokenizers.Tokenizer.from_str(byte_tokenizer())
        return cls(backend, dict.fromkeys(("bos_token", "eos_token"), backend.id_to_token(0)))

    @classmethod
    def empty(cls) -> Self:
        """A stand-in under --skip-tokenizer-init, in which no token has any text."""
        return cls(tokenizers.Tokenizer(models.BPE()), {}, generated=True)

    @classmethod
    def generate(cls, vocab_size: int) -> Self:
        """A byte-level BPE of made-up words, which costs the server what a real one does."""

        def words() -> Iterator[str]:
            for length in itertools.count(1):
                for letters in map(
                    "".join, itertools.product(string.ascii_lowercase, repeat=length)
                ):
                    yield from ("Ġ" + letters, letters) if length > 1 else ("Ġ" + letters,)

        tokens = list(
            itertools.islice(
                itertools.chain(sorted(BYTE_OF, key=BYTE_OF.__getitem__), words()), vocab_size
            )
        )
        vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
        backend = tokenizers.Tokenizer(
            models.BPE(vocabulary, [(word[:-1], word[-1]) for word in tokens[256:]])
        )
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        return cls(backend, {"chat_template": _PLAIN_TEMPLATE}, generated=True)

    def encode(
        self, text: str, *, add_special_tokens: bool = False, ids_only: bool = False
    ) -> EncodedText:
        """The tokens of a text. A long one is shared among the cores, in pieces."""
        # `encode` keeps the GIL.
        encode = self.backend.encode_batch_fast if ids_only else self.backend.encode_batch
        pieces = cut(text) if self._can_cut else [text]
        encodings, rest = [], pieces
        if add_special_tokens and self.backend.num_special_tokens_to_add(False):
            # Only the first piece gets the BOS.
            encodings, rest = encode(pieces[:1], add_special_tokens=True), pieces[1:]
        for batch in batches(rest):
            encodings += encode(batch, add_special_tokens=False)
        return EncodedText(pieces, encodings)

    def exceeds(self, text: str, limit: int) -> bool:
        """Whether a long `text` is well past `limit` tokens, found in slices.

        Its length is taken in bytes: each may become a token, and takes up to 200 on the way.
        """
        if len(text.encode()) <= max(limit, min(8 * limit, 2**20), _SLICE):
            return False
        starts = range(0, len(text), _SLICE)
        counts = (
            len(self.encode(text[start : start + _SLICE], ids_only=True)) - _CUT_TOKENS
            for start in starts
        )
        return any(total > limit for total in itertools.accumulate(counts))

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.backend.decode(token_ids, skip_special_tokens=False)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to the text, which may be part of a character."""
        # Embeddings are often padded past the vocabulary.
        token = self.backend.id_to_token(token_id) or ""
        if token in self.added_ids:
            return token.encode()
        if self._byte_level and all(character in BYTE_OF for character in token):
            return bytes(BYTE_OF[character] for character in token)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    def token_text(self, token_id: int) -> str:
        """A token's name in logprobs.

        Parts of characters are spelt as OpenAI does, which keeps them distinct.
        """
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
