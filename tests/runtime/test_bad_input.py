import os

import numpy as np
import pytest

import deft
from tests.cases import FULL, assert_same_chunk
from tests.factories import arm_observation, copy_of, edit_json, lively_policy


def changed(kind, name, change):
    def apply(observation):
        observation[kind][name] = change(observation[kind][name])

    return apply


MISTAKES = {
    r"got \['wrist', 'top'\], expected \['primary', 'wrist'\]": lambda o: o["images"].update(
        top=o["images"].pop("primary")
    ),
    "'wrist' gave float64": changed("images", "wrist", lambda x: x / 255),
    r"gave shape \[4, 3, 90, 150\]": changed("images", "wrist", lambda x: x.transpose(0, 3, 1, 2)),
    r"gave shape \[3, 90, 150, 3\]": changed("images", "wrist", lambda x: x[:3]),
    "window for all cameras": changed("images", "wrist", lambda x: x[0]),
    "0x150 picture": changed("images", "wrist", lambda x: x[:, :0]),
    "cameras of one shape": changed("images", "wrist", lambda x: x[:, :, :90]),
    r"'joints' has shape \[16\], expected \[5\]": changed("state", "joints", lambda x: np.zeros(16)),
    "'joints' holds NaN": changed("state", "joints", lambda x: x * np.nan),
    "'base' holds NaN or infinity": changed("state", "base", lambda x: [1e300, 0, 0]),
    "real numbers": changed("state", "base", lambda x: ["1", "2", "3"]),
    "not an array": changed("state", "base", lambda x: [1, [2, 3]]),
    "Wrong state groups": lambda o: o["state"].pop("base"),
    "should be a mapping": lambda o: o.update(state=np.zeros(9)),
    "Wrong physics groups": lambda o: o["physics"].pop("tactile.left"),
    "physics should be a mapping": lambda o: o.update(physics=np.zeros(10)),
    "should be a string": lambda o: o.pop("instruction"),
    "512 tokens": lambda o: o.update(instruction="q " * 600),
    "4096 characters": lambda o: o.update(instruction="q" * 10**6),
    "'phisics'": lambda o: o.update(phisics=o.pop("physics")),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_bad_observation_names_its_cause_and_leaves_no_trace(cause):
    session, observation = FULL.policy.session(), FULL.observation(1, 0)
    session.act(FULL.observation(0, 0), noise=FULL.noise(0, 0))
    MISTAKES[cause](observation)
    with pytest.raises(deft.DeftError, match=cause):
        session.act(observation)
    assert_same_chunk(session.act(FULL.observation(1, 0), noise=FULL.noise(1, 0)), FULL.actions(1, 0))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"step": -1}, "count from 0"),
        ({"step": 1.5}, "count from 0"),
        ({"delay": 8}, "shorter than the chunk"),
        ({"delay": 4}, "delays up to 3"),
        ({"noise": {"action": np.zeros((8, 9))}}, r"expected \(8, 16\)"),
        ({"noise": np.zeros((8, 16))}, "mapping"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(deft.DeftError, match=cause):
        FULL.policy.session().act(FULL.observation(0, 0), **options)


def test_physics_is_required_unless_the_policy_learned_to_do_without():
    without = FULL.observation(1, 1) | {"physics": {}}
    chunks = [FULL.policy.session().act(o, noise=FULL.noise(1, 1)) for o in (without, FULL.observation(1, 1))]
    assert_same_chunk(*chunks)
    observation = {"images": {"camera0": np.zeros((32, 32, 3), np.uint8)}, "state": {"joints": np.zeros(7)}}
    with pytest.raises(deft.DeftError, match="lacks physics"):
        lively_policy(modules=["physics"]).session().act(observation | {"instruction": ""})


def test_a_camera_of_another_shape_is_refused(arm_run):
    with pytest.raises(deft.DeftError, match="trained on 32x32"):
        deft.load(arm_run).session().act(arm_observation(images={"top": np.zeros((48, 64, 3), np.uint8)}))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda manifest: manifest.update(format_version=2), "format version 2"),
        (
            lambda manifest: manifest["robots"][0]["statistics"]["action"].pop("speed"),
            "no statistics for action 'speed'",
        ),
        (lambda manifest: manifest["config"].update(cognition_tokens=99), "does not match its config"),
        (lambda manifest: manifest["config"].update(frames="many"), "frames"),
        (lambda manifest: manifest["config"]["decoder"].update(mlp_width=2**26, width=2**20), "GB"),
        (lambda manifest: manifest["config"]["decoder"].update(depth=10**9), "depth must be from 1 to 256"),
        (lambda manifest: manifest["config"]["tower"].update(heads=0), "tower.heads is 0"),
        (lambda manifest: manifest["config"]["images"].update(max_area=-3), "max_area is -3"),
    ],
)
def test_a_bad_checkpoint_of_ours(arm_run, tmp_path, change, cause):
    run = copy_of(arm_run, tmp_path)
    edit_json(next(run.glob("*/deft.json")), change)
    with pytest.raises(deft.DeftError, match=cause):
        deft.load(run)


def test_an_oversized_file_is_refused_unread(arm_run, arm_data, tmp_path):
    run = copy_of(arm_run, tmp_path)
    os.truncate(manifest := next(run.glob("*/deft.json")), 1 << 36)
    for attempt in (lambda: deft.load(run), lambda: deft.open_dataset(arm_data, manifest)):
        with pytest.raises(deft.DeftError, match="over the limit of 256 MB"):
            attempt()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"device": "abacus"}, "Unknown device"), ({"device": "cuda:99"}, "no device"), ({"dtype": "int4"}, "fp8")],
)
def test_bad_loading_options(options, cause):
    with pytest.raises(deft.DeftError, match=cause):
        FULL.load(**options)
