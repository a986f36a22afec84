"""The model families, by the `model_type` in their config. Naming one imports nothing, so torch stays unloaded."""

from __future__ import annotations

import importlib
from types import MappingProxyType
from typing import TYPE_CHECKING, Protocol, cast

from plait.model.config import Config

if TYPE_CHECKING:
    from plait.layers.loader import Loader
    from plait.model.model import Model

_MODULES = MappingProxyType(
    {"evo2": "plait.model.evo2", "llama": "plait.model.llama", "nemotron_h": "plait.model.nemotron_h"}
)


class Family(Protocol):
    """What a family's module holds."""

    def build(self, config: Config, loader: Loader) -> Model: ...

    def rename(self, stored: str) -> str | None:
        """The name by which `build` asks for a stored tensor, or None for one that is knowingly left out."""


def family_module(config: Config) -> str:
    model_type = config.get("model_type", valid=lambda value: isinstance(value, str), wanted="a string")
    if model_type not in _MODULES:
        raise config.error("model_type", f"is {model_type!r}, but plait serves only {', '.join(_MODULES)}")
    return _MODULES[model_type]


def family_of(config: Config) -> Family:
    return cast(Family, importlib.import_module(family_module(config)))
