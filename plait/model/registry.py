"""The model families: entry points in the group `plait.models`, each named after the `model_type` that it serves.

Finding one imports nothing, so the API process never loads torch.
"""

from __future__ import annotations

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import EntryPoint, distributions
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from plait.errors import PlaitError
from plait.model.config import Config

if TYPE_CHECKING:
    from plait.layers.loader import Loader
    from plait.model.model import Model

GROUP = "plait.models"
_PROJECT = Path(__file__).parents[2] / "pyproject.toml"


class Family(Protocol):
    """What a family's module holds."""

    def build(self, config: Config, loader: Loader) -> Model: ...

    def rename(self, stored: str) -> str | None:
        """The name by which `build` asks for a stored tensor, or None for one that is knowingly left out."""


class BrokenPlugin(PlaitError):
    def __init__(self, entry: Entry, reason: str) -> None:
        super().__init__(f"the {entry.model_type} plugin of {entry.origin} ({entry.target}) is broken: {reason}")
        self.reason = reason


@dataclass(frozen=True)
class Entry:
    model_type: str  # empty for a package whose entry points cannot be read
    target: str
    package: str
    version: str = ""

    @property
    def origin(self) -> str:
        return f"{self.package} {self.version}".strip()

    def load(self) -> Family:
        if not self.model_type:
            raise BrokenPlugin(self, "its entry_points.txt cannot be read")
        try:
            family = EntryPoint(self.model_type, self.target, GROUP).load()
        except (Exception, SystemExit) as error:
            raise BrokenPlugin(self, f"{type(error).__name__}: {error}") from error
        for name in ("build", "rename"):
            if not callable(getattr(family, name, None)):
                raise BrokenPlugin(self, f"it has no function {name}")
        return family


def find_families() -> list[Entry]:
    """Where several have one `model_type`, the first serves it: plait's own, or else by the name of the package."""
    own = list(_from_source_tree())
    installed = [entry for entry in _installed() if not (own and entry.package == "plait")]
    return sorted(own + installed, key=lambda entry: (entry.model_type, entry.package != "plait", entry.package))


def find_family(config: Config) -> Entry:
    model_type = config.get("model_type", valid=lambda value: isinstance(value, str), wanted="a string")
    known = {entry.model_type: entry for entry in reversed(find_families()) if entry.model_type}
    if model_type not in known:
        names = ", ".join(sorted(known))
        raise config.error("model_type", f"is {model_type!r}, but plait serves only {names}; a plugin can add others")
    return known[model_type]


def family_of(config: Config) -> Family:
    return find_family(config).load()


def describe_families() -> Iterator[tuple[Entry, str]]:
    """Each entry and its state, found by importing it."""
    serving: dict[str, Entry] = {}
    for entry in find_families():
        first = serving.setdefault(entry.model_type, entry)
        try:
            entry.load()
        except BrokenPlugin as error:
            yield entry, f"broken: {error.reason}"
        else:
            yield entry, "ok" if first is entry else f"hidden by {first.package}"


def _from_source_tree() -> Iterator[Entry]:
    """A source tree may have no installed metadata, or stale metadata, so its pyproject.toml speaks for it."""
    try:
        project = tomllib.loads(_PROJECT.read_text("utf-8-sig")).get("project", {})
    except (OSError, ValueError):
        return
    if project.get("name") == "plait":
        yield from (Entry(name, target, "plait") for name, target in project["entry-points"][GROUP].items())


def _installed() -> Iterator[Entry]:
    """Package by package, since `entry_points()` fails for all if one is malformed. Its first copy counts."""
    seen = set()
    for package in distributions():
        try:
            if GROUP not in (package.read_text("entry_points.txt") or ""):
                continue
            points = [(point.name, point.value) for point in package.entry_points.select(group=GROUP)]
        except (TypeError, ValueError):
            points = [("", "")]
        name = package.name or "an unnamed package"
        if name not in seen:
            seen.add(name)
            yield from (Entry(*point, name, package.version or "") for point in points)
