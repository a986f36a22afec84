import pytest

from tests.bench.mock_server import Mock, running


@pytest.fixture
def mock():
    with running(Mock()) as server:
        yield server
