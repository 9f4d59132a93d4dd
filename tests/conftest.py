import os
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

from tests.live import Live

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of public data, which is not part of the project."""
    folder = Path(os.environ.get("WARMFLEET_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"no public data in {folder}; set WARMFLEET_SHARED")
    return folder


@pytest.fixture
def live(tmp_path):
    with closing(Live(tmp_path)) as controller:
        yield controller
