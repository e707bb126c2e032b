import shutil
from pathlib import Path

import pytest

from tests.servers import mock_api, save_long_model
from tests.shipping import LEARNING, run_in, ticket_data


@pytest.fixture(scope="session")
def sorter(tiny, tmp_path_factory):
    """A finished run that sorts tickets. Tests that write into it take `moved`."""
    folder = tmp_path_factory.mktemp("sorter")
    return run_in(folder, tiny("wide"), data=ticket_data(folder), train=LEARNING)


@pytest.fixture
def moved(sorter):
    return Path(shutil.copytree(sorter.folder, "sorter"))


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    return save_long_model(tmp_path_factory.mktemp("long") / "long")


@pytest.fixture
def api():
    with mock_api() as server:
        yield server
