"""The parts of a message's content, and the text that stands in for those a model cannot read."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from plait.pictures.decoding import data_url
from plait.server.schemas.base import Schema


class TextPart(Schema):
    """A part of a message's content. An assistant's refusal part counts as its text."""

    type: Literal["text", "input_text", "output_text"] = "text"
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refusal_as_text(cls, data: Any) -> Any:
        match data:
            case {"type": "refusal", "refusal": str(text)}:
                return {"text": text}
        return data


class ImageUrl(Schema):
    """A picture's file."""

    url: str = Field("", description="A data URL, or base64. No URL is fetched.")


class MediaPart(Schema):
    """A picture, a file, a recording or a video. Every API translates its own into this."""

    type: Literal["image_url", "file", "input_audio", "audio_url", "video_url"] = Field(
        description="Only a tool's result may hold one that the model cannot read."
    )
    image_url: ImageUrl | str = ""
    _origin: str | None = PrivateAttr(None)
    _fault: str | None = PrivateAttr(None)

    @model_validator(mode="before")
    @classmethod
    def _from_pillow(cls, data: Any) -> Any:
        """As in vLLM, a program that calls `LLM.chat` may give an image of Pillow's."""
        match data:
            case {"type": "image_pil", "image_pil": image} if hasattr(image, "save"):
                return {"type": "image_url", "image_url": data_url(image)}
        return data

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url

    @property
    def noun(self) -> str:
        return _NOUNS[self.type]

    @property
    def origin(self) -> str | None:
        """The field that errors should name, if the part was translated from another API's."""
        return self._origin

    def translated_from(self, field: str) -> Self:
        self._origin = field
        return self

    def withhold(self, fault: str) -> None:
        """Notes what is wrong with a tool's picture, in words that follow "it"."""
        self._fault = fault

    @property
    def notice(self) -> str:
        """The line that a model is given in its place, if it is not shown."""
        reads = "reads only text" if self.type == "image_url" else "cannot read one"
        reason = f"it {self._fault}" if self._fault else f"this model {reads}"
        return f"[{self.noun} was not shown: {reason}.]"


_NOUNS = {
    "image_url": "An image",
    "file": "A file",
    "input_audio": "An audio recording",
    "audio_url": "An audio recording",
    "video_url": "A video",
}

Show = Callable[[MediaPart], str | None]
"""Gives the text that marks a part's place in a prompt, or None if the model cannot read it."""


def flatten(content: str | Sequence[TextPart | MediaPart], show: Show | None = None) -> str:
    """Content as text, a line for each part. A picture that is shown touches its neighbours.

    A tool's picture stays in an agent's history, so if the model cannot read it, refusing it would
    refuse every later turn. The model is told of it instead.
    """
    if isinstance(content, str):
        return content
    texts, separator = [], ""
    for part in content:
        if isinstance(part, TextPart):
            texts += [separator, part.text]
        elif show and (mark := show(part)) is not None:
            texts.append(mark)
            separator = ""
            continue
        else:
            texts += [separator, part.notice]
        separator = "\n"
    return "".join(texts)
