from pathlib import Path

import pytest
from hypothesis import settings

import deft
from tests.cases import FULL, PLAIN
from tests.factories import write_arm_dataset, write_named_dataset

RECORDINGS = Path(__file__).parents[2] / "shared" / "datasets"

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=[PLAIN, FULL], ids=lambda case: case.name, scope="session")
def case(request):
    return request.param


@pytest.fixture(scope="session")
def recordings():
    if not RECORDINGS.is_dir():
        pytest.skip(f"other people's recordings are not part of the project, and {RECORDINGS} is absent")
    return RECORDINGS


@pytest.fixture(scope="session")
def arm_data(tmp_path_factory):
    return write_arm_dataset(tmp_path_factory.mktemp("data") / "arm")


@pytest.fixture(scope="session")
def arm_run(arm_data, tmp_path_factory):
    """A run that has learned `arm_data`, less two episodes."""
    out = tmp_path_factory.mktemp("runs") / "arm"
    deft.train_policy("rldx-tiny", arm_data, out, steps=200, batch_size=16, holdout=0.1, device="cpu")
    return out


@pytest.fixture(scope="session")
def named_data(tmp_path_factory):
    return write_named_dataset(tmp_path_factory.mktemp("data") / "named")
