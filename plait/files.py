"""Reads the text and JSON files that users bring, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from plait.errors import PlaitError


def read_text(path: Path) -> str:
    """A text file however it was saved: UTF-8 with or without a BOM, or UTF-16."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise PlaitError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise PlaitError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file. Infinity may be bare, or wrapped as transformers writes it."""
    try:
        found = json.loads(path.read_bytes(), object_hook=_unwrap_float)
    except OSError as error:
        raise PlaitError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise PlaitError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise PlaitError(f"{path} must hold a JSON object")
    return found


def _unwrap_float(value: dict[str, Any]) -> Any:
    return float(str(value["__float__"])) if value.keys() == {"__float__"} else value
