"""Tool calls as JSON: one `{"name": …, "arguments": {…}}` between tags (Hermes), or a list of them (Nano v2)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_core import from_json

from plait.server.parsing.cursor import Cursor, Malformed, Reading
from plait.server.parsing.lark import json_value, literal


@dataclass(frozen=True)
class JsonCalls:
    opener: str
    closer: str
    listed: bool

    @property
    def head(self) -> str:
        return "[" if self.listed else "{"

    @property
    def repeats(self) -> bool:
        return not self.listed

    def read(
        self, cursor: Cursor, schemas: Mapping[str, Any], announce: Callable[[str], None], *, first: bool
    ) -> Reading[tuple[bool, str]]:
        if self.listed and first:
            yield from cursor.expect("[")
        last_piece = yield from _call(cursor, announce)
        if self.listed and (yield from cursor.expect(",", "]")) == ",":
            return True, last_piece
        yield from cursor.close(self.closer)
        return False, last_piece

    def rules(self, rule: str, schemas: Mapping[str, Any], single: bool) -> list[str]:
        calls = []
        for name, schema in schemas.items():
            head = f'{{"name": {literal(name)}, "arguments": '
            arguments = {} if schema is None else schema
            closed = {"additionalProperties": False} if "properties" in arguments else {}
            calls.append(f'{literal(head)} {json_value({**closed, **arguments, "type": "object"})} "}}"')
        call = f"{rule}_call"
        listing = f'"[" {call} "]"' if single else f'"[" {call} (", " {call})* "]"'
        body = listing if self.listed else rf'"\n" {call} "\n"'
        return [f"{rule}: {body}", f"{call}: {' | '.join(calls)}"]


def _call(cursor: Cursor, announce: Callable[[str], None]) -> Reading[str]:
    """Arguments are streamed if the name came before them. Returns what of them has not been emitted."""
    name: str | None = None
    arguments: str | None = None
    streamed = False
    yield from cursor.expect("{")
    while True:
        key = _parse((yield from _value(cursor)), str)
        yield from cursor.expect(":")
        yield from cursor.skip()
        if key == "name" and name is None:
            name = _parse((yield from _value(cursor)), str)
        elif key in ("arguments", "parameters") and arguments is None:
            if name and (yield from cursor.peek()) == "{":
                streamed = True
                announce(name)
            arguments = yield from _value(cursor, partial(cursor.emit, "arguments") if streamed else None)
            if arguments.startswith('"'):  # JSON inside a string, as OpenAI's wire format has it
                arguments = _parse(arguments, str)
            _parse(arguments, dict)
        else:
            raise Malformed
        if (yield from cursor.expect(",", "}")) == "}":
            break
    if not name:
        raise Malformed
    if streamed:
        return "}"
    announce(name)
    return arguments or "{}"


def _value(cursor: Cursor, sink: Callable[[str], None] | None = None) -> Reading[str]:
    """The text of a JSON string or object. All but its last character also goes to `sink` as it comes."""
    yield from cursor.skip()
    if (yield from cursor.peek()) not in ('"', "{"):
        raise Malformed
    pieces = []
    depth, quoted, escaped = 0, False, False
    while (yield from cursor.peek()):
        count, ended, broken = 0, False, False
        for character in cursor.unread:
            if broken := character == "<" and not quoted:  # the closing tag has come too soon
                break
            if escaped:
                escaped = False
            elif quoted:
                escaped, quoted = character == "\\", character != '"'
            else:
                quoted = character == '"'
                depth += (character in "{[") - (character in "}]")
            if ended := depth == 0 and not quoted:
                break
            count += 1
        pieces.append(cursor.take(count))
        if sink:
            sink(pieces[-1])
        if ended:
            return "".join(pieces) + cursor.take(1)
        if broken:
            break
    raise Malformed


def _parse(text: str, kind: type) -> Any:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        raise Malformed from None
    if not isinstance(value, kind):
        raise Malformed
    return value
