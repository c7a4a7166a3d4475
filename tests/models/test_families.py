"""The contract that every family keeps."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_map_only

import deft
from deft.data.steps import Steps
from deft.data.windows import gather_once
from deft.runtime.graphs import eagerly
from deft.runtime.remote import RemoteSession
from tests.cases import assert_close, assert_same_chunk
from tests.factories import copy_of, named_observation, train
from tests.runtime.robots import Robot
from tests.runtime.stand_in import NoHostTensors, as_if_on_a_gpu
from tests.train.test_recipes import model_of

RUNS = {
    "rldx": ("rldx-tiny", {}),
    "pi0": ("pi0-tiny", {}),
    "pi05": ("pi05-tiny", {"modules": ["fast", "subtasks", "boxes"], "insulate": True}),
    "pi0-fast": ("pi0-fast-tiny", {}),
    "rdt": ("rdt-tiny", {"frames": 2, "condition_dropout": 0.3, "state_noise": 0.01}),
    "rt2": ("rt2-tiny", {"modules": ["subtasks"], "horizon": 2}),
    "oft-l1": ("oft-tiny", {}),
    "oft-tokens": ("oft-tiny", {"head": "tokens"}),
}


@pytest.fixture(scope="module", params=RUNS)
def checkpoint(request, named_data, tmp_path_factory):
    model, options = RUNS[request.param]
    return train(named_data, tmp_path_factory.mktemp("runs") / "run", model, steps=3, picture_side=16, **options)


@pytest.fixture(scope="module")
def policy(checkpoint):
    return deft.load(checkpoint, device="cpu")


def test_a_session_acts_as_the_network_did_in_training(checkpoint, policy, named_data):
    model, episode = model_of(checkpoint), deft.open_dataset(named_data).episodes[0]
    samples = gather_once(Steps([episode]), policy.window, model.config.images, np.array([0]))
    noise = torch.randn(1, *model.config.noise_shapes["action"], generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model.predict(lambda function, *args: function(*args), samples, [noise])
    state = {name: rows[0] for name, rows in episode.state.items()}
    seen = {"images": {"top": next(episode.frames("top"))}, "state": state, "instruction": episode.instructions[0]}
    chunk = policy.session().act(seen, 0, noise={"action": noise[0]})
    assert_close(chunk.scaled["action"], expected[0])
    assert {name: x.shape for name, x in chunk.items()} == {
        "joints": (policy.window.horizon, 3),
        "base": (policy.window.horizon, 1),
    }
    assert (chunk["joints"][:, 2] == 0.25).all()


def test_a_control_loop_and_a_batch_equal_lone_calls(policy):
    robots = [Robot(policy, seed) for seed in range(2)]
    robots[1].instruction = "turn right, slowly and well"
    for steps in (1, 3, 3):
        robots[0].run(steps)
    robots[1].sense()
    windows, noises = [robot.window(len(robot.sent) - 1) for robot in robots], [robot.noise() for robot in robots]
    for chunk, window, noise in zip(
        policy.act_batch([policy.session(), policy.session()], windows, noises=noises), windows, noises, strict=True
    ):
        alone = policy.session().act(window, noise=noise)
        assert_same_chunk(chunk, alone)
        assert (chunk.subtask, chunk.finished) == (alone.subtask, alone.finished)


def test_the_server_gives_the_same_actions_and_refuses_a_wrong_camera(policy):
    wrong = named_observation(images={"side": np.zeros((32, 32, 3), np.uint8)})
    local = policy.session(3).act(named_observation(), 0)
    with deft.Server(policy, port=0) as server:
        remote = RemoteSession(server.address, 3)
        chunk = remote.act(named_observation(), 0)
        assert_same_chunk(chunk, local, 0)
        assert (chunk.subtask, chunk.finished) == (local.subtask, local.finished)
        for session in (remote, policy.session()):
            with pytest.raises(deft.DeftError, match=r"Wrong cameras: got \['side'\], expected \['top'\]"):
                session.act(wrong, 1)
        remote.close()


def test_a_delay_is_refused_by_a_policy_that_cannot_continue_its_chunk(policy):
    session = policy.session(0)
    session.act(named_observation(), 0)
    assert session.max_delay == (7 if policy.model.flow else 0)
    with nullcontext() if session.max_delay else pytest.raises(deft.DeftError, match="needs a flow policy"):
        session.act(named_observation(), 1, delay=1)


@torch.no_grad()
def test_no_stage_reads_a_value_or_touches_the_host(checkpoint, policy):
    """As a CUDA graph requires. Each stage is run again on meta tensors, which have no values."""
    model, stages = model_of(checkpoint), []

    def run(function, *args):
        stages.append((function, args))
        return eagerly(torch.device("cpu"), function, *args)

    job = policy.session().prepare(named_observation(), 0).job
    model.act(run, job._replace(context=model.read(run, job.instructions)))
    model.network.to("meta")
    for function, args in dict(stages).items():
        function(*(args := tree_map_only(torch.Tensor, lambda x: x.to("meta"), args)))  # makes the plans
        with NoHostTensors():
            function(*args)


@pytest.mark.parametrize("dtype", ["bfloat16", "fp8"])
def test_narrow_precisions_act(checkpoint, policy, dtype):
    """A token that changes may move an action far, so only continuous heads are compared."""
    chunk, exact = (
        p.session(0).act(named_observation(), 0) for p in (deft.load(checkpoint, device="cpu", dtype=dtype), policy)
    )
    assert_same_chunk(chunk, exact, 0.3 if policy.session().max_delay and not chunk.subtask else 10)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_graphs_on_a_gpu_act_as_the_cpu_does(checkpoint, policy):
    robot = Robot(deft.load(checkpoint, device="cuda", dtype="float32"), 0)
    for steps in (1, 3, 3):
        robot.run(steps, against=policy)


def test_graphs_are_all_recorded_by_the_first_call(checkpoint, policy, monkeypatch):
    recorded = as_if_on_a_gpu(monkeypatch)
    robot = Robot(deft.load(checkpoint, device="cpu"), 0)
    robot.run(1)
    at_start = len(recorded)
    for steps in (3, 3, 3):
        robot.run(steps, against=policy)
    assert len(recorded) == at_start, "the robot would have waited for a recording"


def test_lora_starts_from_the_same_actions(checkpoint, policy, named_data, tmp_path, request):
    options = RUNS[request.node.callspec.params["checkpoint"]][1]
    adapted = train(named_data, tmp_path / "run", checkpoint, recipe="lora", steps=1, learning_rate=1e-9, **options)
    assert any(name.endswith("lora_b") and x.any() for name, x in load_file(adapted / "model.safetensors").items())
    assert_same_chunk(*(p.session(0).act(named_observation(), 0) for p in (deft.load(adapted, device="cpu"), policy)))


@pytest.mark.parametrize("fault", ["lacks the tensor", "no place for", "does not match"])
def test_a_missing_unused_or_misshapen_tensor_is_named(checkpoint, tmp_path, fault):
    folder, name = copy_of(checkpoint, tmp_path), "backbone.tower.positions"
    tensors = load_file(folder / "model.safetensors")
    kept = tensors.pop(name)
    tensors |= {"no place for": {name: kept, f"{name}2": kept + 0}, "does not match": {name: kept[1:]}}.get(fault, {})
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(deft.DeftError, match=f"{fault}.*{name}"):
        deft.load(folder, device="cpu")


def test_a_setting_of_another_family_is_refused(named_data, tmp_path):
    with pytest.raises(deft.DeftError, match="trained_delay does not apply to rdt models"):
        train(named_data, tmp_path / "run", "rdt-tiny", trained_delay=2)
    assert not (tmp_path / "run").exists()
