import json

import pytest

from plait.bench.serve import command, report
from plait.cli import app
from tests.bench.mock_server import Mock, running

SHORT = "--input-len 20 --output-len 4"


@pytest.fixture
def mock():
    with running(Mock()) as server:
        yield server


@pytest.fixture
def bench(mock, tmp_path, monkeypatch):
    """Runs the command and returns its JSON.

    Plots and collections take most of a run, so they are left out.
    """
    monkeypatch.setattr(report, "LATENCIES", {})
    monkeypatch.setattr(command.gc, "collect", lambda: None)
    monkeypatch.chdir(tmp_path)

    def bench(flags, *more, url=mock.url):
        common = f"bench serve --base-url {url} --result-filename out.json {SHORT} {flags}"
        app([*common.split(), *more], standalone_mode=False)
        return json.loads((tmp_path / "out.json").read_text())

    return bench
