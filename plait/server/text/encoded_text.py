"""The tokens of a text, joined from those of its pieces."""

import itertools
from bisect import bisect_right
from collections.abc import Sequence

from tokenizers import Encoding


class EncodedText:
    """A text's tokens and their places in it, which are counted in characters.

    `Encoding.merge` would copy every token while it holds the GIL, and forget all but the last
    piece's places.
    """

    def __init__(self, pieces: Sequence[str], encodings: Sequence[Encoding]) -> None:
        self._encodings = encodings
        # Where each piece starts, and where the last one ends.
        self._first_characters = list(itertools.accumulate(map(len, pieces), initial=0))
        self._first_tokens = list(itertools.accumulate(map(len, encodings), initial=0))

    def __len__(self) -> int:
        return self._first_tokens[-1]

    @property
    def ids(self) -> list[int]:
        return list(itertools.chain.from_iterable(each.ids for each in self._encodings))

    @property
    def tokens(self) -> list[str]:
        return [token for each in self._encodings for token in each.tokens]

    @property
    def special_tokens_mask(self) -> list[int]:
        """For each token, whether the tokenizer added it to the text."""
        return [added for each in self._encodings for added in each.special_tokens_mask]

    @property
    def ends(self) -> list[int]:
        """`end_of` for every token, in one pass."""
        pieces = zip(self._first_characters[:-1], self._encodings, strict=True)
        return [first + end for first, each in pieces for _, end in each.offsets]

    def end_of(self, token: int) -> int:
        """Where the token at this position ends, or 0 if the tokenizer added it."""
        piece = bisect_right(self._first_tokens, token) - 1
        span = self._encodings[piece].token_to_chars(token - self._first_tokens[piece])
        return self._first_characters[piece] + span[1] if span else 0

    def token_at(self, character: int) -> int:
        """The position of the first token that covers this character. There must be one."""
        piece = bisect_right(self._first_characters, character) - 1
        token = self._encodings[piece].char_to_token(character - self._first_characters[piece])
        assert token is not None
        return self._first_tokens[piece] + int(token)
