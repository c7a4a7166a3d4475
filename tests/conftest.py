from pathlib import Path

import pytest
from hypothesis import settings

from tests.cases import FULL, PLAIN

RECORDINGS = Path(__file__).parents[2] / "shared" / "datasets"

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("quick")


@pytest.fixture(params=[PLAIN, FULL], ids=lambda case: case.name, scope="session")
def case(request):
    return request.param


@pytest.fixture(scope="session")
def recordings():
    if not RECORDINGS.is_dir():
        pytest.skip(f"other people's recordings are not part of the project, and {RECORDINGS} is absent")
    return RECORDINGS
