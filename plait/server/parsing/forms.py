"""The forms in which models write tool calls, and which of them a chat template teaches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from plait.server.parsing.cursor import Cursor, Reading
from plait.server.parsing.json_calls import JsonCalls
from plait.server.parsing.xml_calls import XmlCalls


class CallForm(Protocol):
    @property
    def opener(self) -> str: ...

    @property
    def closer(self) -> str: ...

    @property
    def head(self) -> str:
        """What follows the opener, after any white space."""

    @property
    def repeats(self) -> bool:
        """Whether each of several calls has tags of its own."""

    def read(
        self, cursor: Cursor, schemas: Mapping[str, Any], announce: Callable[[str], None], *, first: bool
    ) -> Reading[tuple[bool, str]]:
        """Read one call, announcing its name and emitting its arguments, or raise `Malformed`.

        Returns whether another follows within the same tags, and the last piece of the arguments.
        """

    def rules(self, rule: str, schemas: Mapping[str, Any], single: bool) -> Sequence[str]:
        """Lark that defines `rule` as all that lies between the tags. A schema of `None` allows any arguments."""


HERMES = JsonCalls("<tool_call>", "</tool_call>", listed=False)
NANO_V2 = JsonCalls("<TOOLCALL>", "</TOOLCALL>", listed=True)
XML = XmlCalls()


def form_of(template: str) -> CallForm | None:
    if NANO_V2.opener in template:
        return NANO_V2
    if XML.opener in template and "<function=" in template:
        return XML
    return HERMES if HERMES.opener in template and "<arg_key>" not in template else None
