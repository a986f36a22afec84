"""Where a chat's pictures lie in its prompt.

A template is given a mark in the place of each. So its text says where each one went, whatever it
does with the messages, and a placeholder that a user writes never stands for a picture.
"""

import secrets
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from plait.pictures.format import Size
from plait.server.schemas.content import MediaPart
from plait.server.text.chat_prompt import RenderedChat
from plait.server.text.encoded_text import EncodedText

Value = TypeVar("Value")

_DIGITS = 20  # of the number that ends a mark


@dataclass(frozen=True)
class Shown:
    """A picture that the model will see. Only its header has been read."""

    field: str
    file: bytes  # in base64
    digest: bytes
    stored_size: Size
    cells: int
    from_tool: bool  # if so, a fault in it does not fail the request
    start: int = 0  # its placeholder's place: in the text, and later among the tokens


class Marks:
    """The marks that stand for one conversation's pictures while its template is rendered."""

    def __init__(self, opening: str, rest: str) -> None:
        self._opening, self._rest = opening, rest
        self._secret = secrets.token_hex(12)
        self._pictures: dict[int, Shown] = {}  # by the identity of their parts

    def add(self, part: MediaPart, shown: Shown) -> None:
        self._pictures[id(part)] = shown

    def __call__(self, part: MediaPart) -> str | None:
        """A part's mark, or None if it is not shown."""
        return f"{self._secret}{id(part):0{_DIGITS}}" if id(part) in self._pictures else None

    def resolve(self, rendered: RenderedChat) -> tuple[RenderedChat, list[Shown]]:
        """The chat with the model's tokens for its marks, and its pictures in their order there.

        The template saw only text, so Qwen's labels for `add_vision_id` are added here.
        """
        if not self._pictures:
            return rendered, []
        first, *pieces = rendered.text.split(self._secret)
        texts, pictures, length = [first], [], len(first)
        mark = len(self._secret) + _DIGITS
        ends, growth = [], [0]  # of each mark in the old text, and of the text by then
        for number, piece in enumerate(pieces, 1):
            opening = (f"Picture {number}: " if rendered.numbers_pictures else "") + self._opening
            shown = self._pictures[int(piece[:_DIGITS])]
            pictures.append(replace(shown, start=length + len(opening)))
            ends.append(length - growth[-1] + mark)
            growth.append(growth[-1] + len(opening + self._rest) - mark)
            texts.append(opening + self._rest + piece[_DIGITS:])
            length += len(texts[-1])

        hints = tuple(at + growth[bisect_left(ends, at + 1)] for at in rendered.snapshot_hints)
        return replace(rendered, text="".join(texts), snapshot_hints=hints), pictures


class Expansion:
    """The tokens of a chat's text, with each picture's placeholder repeated for all its cells."""

    def __init__(self, encoding: EncodedText, pictures: Sequence[Shown]) -> None:
        self._places: list[int] = []  # of the placeholders in `encoding`
        self._added = [0]  # before each of them, and after the last
        self.pictures = []
        for shown in pictures:
            self._places.append(encoding.token_at(shown.start))
            self.pictures.append(replace(shown, start=self._places[-1] + self._added[-1]))
            self._added.append(self._added[-1] + shown.cells - 1)
        self.length = len(encoding) + self._added[-1]

    def prefix(self, tokens: int) -> int:
        """What the length of a prefix of the encoding becomes."""
        return tokens + self._added[bisect_left(self._places, tokens)]

    def of(self, values: list[Value]) -> list[Value]:
        """Expands a list that has an entry for each token of the encoding."""
        expanded, done = [], 0
        for place, shown in zip(self._places, self.pictures, strict=True):
            expanded += values[done:place] + [values[place]] * shown.cells
            done = place + 1
        return expanded + values[done:] if done else values
