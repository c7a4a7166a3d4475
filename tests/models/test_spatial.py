"""What BridgeVLA and PPI share, from a recording with depth to a server."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import deft
from deft.assist.detect import DETECTOR
from deft.assist.locate import locate
from deft.assist.segment import SAM
from deft.cli import main
from deft.data.keyposes import Keyframes, Tracks
from deft.data.steps import Steps
from deft.data.windows import gather_once
from deft.models.ppi.diffusion import denoise
from deft.robot.depth import View, as_observed
from deft.runtime.graphs import eagerly
from deft.runtime.remote import RemoteSession
from deft.sim.tasks import open_task
from tests.cases import assert_close, assert_same_chunk
from tests.factories import copy_of, edit_json, hub_model, train
from tests.runtime.stand_in import NoHostTensors
from tests.train.test_recipes import model_of

RUNS = {"bridge-tiny": {}, "ppi-tiny": {"thing": "red block"}}
THING = np.array([[0, 0, 0.03]])


@pytest.fixture(scope="module", params=RUNS)
def checkpoint(request, depth_data, tmp_path_factory):
    return train(depth_data, tmp_path_factory.mktemp("runs") / "run", request.param, steps=2, **RUNS[request.param])


@pytest.fixture(scope="module")
def policy(checkpoint):
    return deft.load(checkpoint, device="cpu")


@pytest.fixture(scope="module")
def episode(depth_data):
    return deft.open_dataset(depth_data).episodes[0]


@pytest.fixture
def seen(episode):
    cameras = episode.robot.camera_names
    images, state = {name: next(episode.frames(name)) for name in cameras}, {n: x[0] for n, x in episode.state.items()}
    views = as_observed({name: next(episode.views(name)) for name in cameras})
    return {"images": images, "state": state, "instruction": episode.instructions[0], "thing": THING} | views


def test_depth_is_stored_to_a_millimetre_and_a_fixed_camera_keeps_its_calibration(episode):
    with open_task("skills/place", has_depth=True) as simulator:
        simulator.reset("demonstration", 0, 0)
        truth = simulator.observe()
    for camera, is_fixed in zip(episode.robot.cameras, (True, False), strict=True):
        assert np.abs(next(episode.views(camera.name)).depth - truth["depth"][camera.name]).max() < 0.000501
        assert (camera.depth.unit, bool(camera.depth.intrinsics), bool(camera.depth.extrinsics)) == (
            "mm",
            True,
            is_fixed,
        )


def test_keyposes_and_point_flow_follow_the_block(episode):
    steps, names = Steps([episode]), episode.column("objects.names")[0].split(", ")
    name = next(name for name in names if name in episode.instructions[0])
    path = episode.column("objects.poses").reshape(len(episode), -1, 7)[:, names.index(name), :3]
    later, _ = Keyframes(steps, 0).following(np.array([0]), 3)
    np.testing.assert_allclose(episode.action["hand"][later[0, 0], :2], path[0, :2], atol=0.003)
    flow = Tracks(steps, name, "scene", 50, None).at(later)[0]
    np.testing.assert_allclose(flow.mean(1), path[[0, *later[0]]], atol=0.02)


def test_a_session_acts_as_the_network_did_in_training(checkpoint, policy, episode, seen):
    model = model_of(checkpoint)
    samples = gather_once(Steps([episode]), policy.window, model.config.images, np.array([0]))
    samples.__dict__["tracks"] = np.tile(THING, (1, 1, 8, 1)) if model.follows_thing else None
    noise = {name: torch.randn(shape) for name, shape in model.config.noise_shapes.items()}
    with torch.no_grad():
        expected = model.predict(lambda function, *args: function(*args), samples, [x[None] for x in noise.values()])
    chunk = policy.session().act(seen, 0, noise=noise)
    assert_close(chunk.scaled["action"], expected[0])
    assert (chunk["hand"].shape, chunk.spatial["keyposes"].shape[1:]) == ((policy.window.horizon, 3), (1, 3))


def test_millimetres_holes_batches_and_the_server_change_nothing(policy, seen, tmp_path):
    seen["depth"]["scene"][:9] = 0
    expected = policy.session(3).act(seen, 0)
    counted = seen | {"depth": {name: np.rint(1000 * x).astype(np.uint16) for name, x in seen["depth"].items()}}
    holed = seen | {"depth": {name: np.where(x > 0, x, np.nan) for name, x in seen["depth"].items()}, "intrinsics": {}}
    for chunk in policy.act_batch([policy.session(3), policy.session(3)], [counted, holed]):
        assert_same_chunk(chunk, expected)
    with deft.Server(policy, port=0, record=tmp_path / "kept") as server:
        remote = RemoteSession(server.address, 3)
        assert_same_chunk(remote.act(seen | {"action": {name: x[0] for name, x in expected.items()}}, 0), expected, 0)
        remote.close()
    kept = next(deft.open_dataset(tmp_path / "kept" / "dataset").episodes[0].views("scene"))
    np.testing.assert_array_equal(kept.depth, seen["depth"]["scene"])


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("depth", lambda x: 1000 * x, "so it is in other units"),
        ("depth", lambda x: 0 * x, "No camera sees a point"),
        ("depth", lambda x: x[::2], "and its picture"),
        ("depth", lambda x: None, "lacks the depth of camera 'scene'"),
        ("extrinsics", lambda x: x * [1, 1, 1, 1000] / [[1], [1], [1], [1000]], "No camera sees a point"),
    ],
)
def test_bad_depth_is_named(policy, seen, kind, change, message):
    with pytest.raises(deft.DeftError, match=message):
        policy.session().act(seen | {kind: {name: change(x) for name, x in seen[kind].items()}})


def test_a_recording_must_state_its_unit(depth_data, arm_data, tmp_path):
    copy = copy_of(depth_data, tmp_path)
    edit_json(copy / "meta/info.json", lambda info: info["features"]["observation.depth.scene"].pop("info"))
    (tmp_path / "robot.toml").write_text('[depth.scene]\nunit = "m"')
    for data, robot, message in (
        (copy, (), "does not state its unit"),
        (copy, tmp_path / "robot.toml", "other units"),
        (arm_data, (), "no camera of 'arm' has any"),
    ):
        with pytest.raises(deft.DeftError, match=message):
            train(data, tmp_path / "run", "bridge-tiny", robot=robot)
    assert not (tmp_path / "run").exists()
    assert [finding.dimension for finding in deft.check_data(copy).findings if finding.kind == "depth"] == ["scene"]
    assert not deft.load(train(copy, tmp_path / "flat", steps=1), device="cpu").robot.depth_names


@torch.no_grad()
def test_no_stage_reads_a_value_or_touches_the_host(checkpoint, policy, seen):
    model, stages = model_of(checkpoint), {}

    def run(function, *args):
        stages[function] = args
        return eagerly(torch.device("cpu"), function, *args)

    model.act(run, policy.session().prepare(seen).job)
    model.network.to("meta")
    for function, args in stages.items():
        function(*(args := tree_map_only(torch.Tensor, lambda x: x.to("meta"), args)))
        with NoHostTensors():
            function(*args)


def test_bfloat16_trains_and_acts(checkpoint, depth_data, seen, tmp_path):
    trained = train(depth_data, tmp_path / "run", checkpoint, steps=1, precision="bfloat16")
    chunk = deft.load(trained, device="cpu", dtype="bfloat16").session().act(seen)
    assert np.abs(chunk["hand"]).max() < 0.3


def test_eval_shows_the_plans(checkpoint, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("deft.models.spatial.locate", lambda *args: asked.append(args[2]) or THING)
    options = ["--task", "skills/place", "--episodes", "1", "--replan", "8", "--out", str(tmp_path), "--rerun"]
    assert main(["eval", str(checkpoint), *options]) == 0
    assert asked in ([], ["red block"])
    assert "episode-0000.png" in (tmp_path / "index.html").read_text("utf-8")
    assert b"keyposes" in (tmp_path / "episode-0000.rrd").read_bytes()


@pytest.mark.parametrize(("columns", "schedule"), [(slice(3), "scaled_linear"), (slice(3, 9), "squaredcos_cap_v2")])
def test_denoising_is_the_ddim_of_diffusers(columns, schedule):
    from diffusers import DDIMScheduler

    scheduler, x = DDIMScheduler(beta_schedule=schedule, timestep_spacing="trailing"), torch.randn(1, 2, 1, 10)
    scheduler.set_timesteps(20)
    found = denoise(lambda x, step: (0.9 * x).sin(), x, 20, "noise")
    for step in scheduler.timesteps:
        x = scheduler.step((0.9 * x).sin(), step, x, use_clipped_model_output=True).prev_sample
    assert_close(found[..., columns], x[..., columns])


def test_ppi_turns_hands_and_sees_through_dinov2(tmp_path, monkeypatch):
    hub_model("facebook/dinov2-small")
    latency = deft.bench("ppi-small", cameras=1, size=(32, 32), calls=1, seconds=0.01, device="cpu")
    assert latency.stages["tower"].ms > latency.stages["action"].ms


def test_the_real_detector_and_segmenter_find_a_ball():
    rows, columns = np.indices((96, 96))
    is_ball = np.hypot(rows - 30, columns - 60) < 12
    picture = np.where(is_ball[..., None], (220, 20, 20), (200, 200, 200)).astype(np.uint8)
    view = View(np.float32(1 - 0.1 * is_ball), np.float32([[90, 0, 60], [0, 90, 30], [0, 0, 1]]), np.eye(4, dtype="f4"))
    points = locate(picture, view, "red ball", str(hub_model(DETECTOR)), str(hub_model(SAM)))
    assert len(points) == pytest.approx(is_ball.sum(), rel=0.15)
    np.testing.assert_allclose(points.mean(0), (0, 0, 0.9), atol=0.02)
