"""plait: an inference server for hybrid language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plait.server.app import create_app
    from plait.server.llm import LLM
    from plait.server.params import SamplingParams

__all__ = ["LLM", "SamplingParams", "create_app"]

_HOMES = {"LLM": "plait.server.llm", "SamplingParams": "plait.server.params", "create_app": "plait.server.app"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the engine never loads the web stack, nor the API process torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'plait' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
