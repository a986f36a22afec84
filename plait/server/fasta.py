"""Reads FASTA as people have it, and stops at anything that would need a guess.

No library does this. dnaio, needletail and Biopython refuse a BOM, and pyfastx silently drops a record with no header.
None gives a record's line, or notices a header that is joined to the sequence before it.
"""

import gzip
import json
import logging
import re
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from plait.errors import PlaitError

log = logging.getLogger(__name__)

_NOT_A_BASE = re.compile(r"[^ACGTRYKMBVDHSWNacgtrykmbvdhswn\s]")
_OTHER_ARCHIVES = {b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd", b"PK\x03\x04": "zip"}
_HINTS = {
    "U": "the model reads DNA, so write RNA's U as T",
    "-": "remove an alignment's gaps",
    ".": "remove an alignment's gaps",
    ">": "a header must start its own line",
    "X": "write a masked base as N",
}


class FastaRecord(NamedTuple):
    id: str  # its header's first word
    sequence: str  # in upper case
    line: int  # of its header


def read_fasta(file: str) -> list[FastaRecord]:
    """The records of a file, or of standard input for "-"."""
    found: list[tuple[str, int, list[str]]] = []
    for number, raw in enumerate(re.split(r"\r*\n|\r", _text(file)), 1):
        line, where = raw.lstrip("\ufeff").strip(), f"{file}, line {number}"  # files that were joined keep their BOMs
        if not line or line[0] in ";#":
            continue
        if line[0] == ">":
            found.append((_id(line, where), number, []))
        elif not found:
            hint = "; it looks like FASTQ" if line[0] == "@" else ""
            raise PlaitError(
                f"{where}: {line[:20]!r} comes before any header, which is a line that starts with >{hint}"
            )
        elif stray := _NOT_A_BASE.search(raw.lstrip("\ufeff")):
            hint = _HINTS.get(stray[0].upper(), "a sequence holds only A, C, G, T and IUPAC's ambiguity codes")
            raise PlaitError(f"{where}, column {stray.start() + 1}: {stray[0]!r} is not a base; {hint}")
        else:
            found[-1][2].append("".join(line.split()).upper())
    if not found:
        raise PlaitError(f"{file} holds no sequences")
    first_lines: dict[str, int] = {}
    for name, number, lines in found:
        if not lines:
            raise PlaitError(f"{file}, line {number}: {name!r} has no sequence")
        if first_lines.setdefault(name, number) != number:
            log.warning("%s, line %d: %r is the id of line %d too", file, number, name, first_lines[name])
    return [FastaRecord(name, "".join(lines), number) for name, number, lines in found]


def _id(header: str, where: str) -> str:
    words = header[1:].split(maxsplit=1)
    if not words:
        raise PlaitError(f"{where}: the header has no id")
    if "\ufffd" in words[0] or not words[0].isprintable():
        raise PlaitError(f"{where}: the id {words[0][:40]!r} is not printable UTF-8; save the file as UTF-8")
    return words[0]


def _text(file: str) -> str:
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).expanduser().read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise PlaitError(f"{file} is a damaged or truncated gzip file: {error}") from None
    except OSError as error:
        raise PlaitError(f"cannot read {file}: {error.strerror}") from None
    if kind := next((kind for magic, kind in _OTHER_ARCHIVES.items() if data.startswith(magic)), None):
        raise PlaitError(f"{file} is packed with {kind}, and only gzip is read: unpack it first")
    return data.decode(json.detect_encoding(data), errors="replace").rstrip("\x1a")
