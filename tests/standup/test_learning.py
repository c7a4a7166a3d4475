import json

import av
import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

import deft
from deft.cli import main
from deft.standup import ppo, training
from deft.standup.checkpoint import SHIPPED, load_controller, new_controller
from deft.standup.environment import open_environment
from deft.standup.practice import Help, Practice, eased
from deft.standup.senses import Mirror, frame_mirror, joint_mirror
from deft.standup.settings import Settings
from deft.standup.trials import has_stood
from tests.standup.test_environment import SMALL

SHORT = {"robot": SMALL, "robots": 16, "steps": 16 * ppo.HORIZON * 4, "device": "cpu"}


def test_advantages_are_discounted_sums_that_stop_at_an_episodes_end():
    rewards, values = torch.tensor([1.0, 2, 3]).view(3, 1, 1), torch.tensor([5.0, 6, 7, 8]).view(4, 1, 1)
    ended, gamma, decay = torch.tensor([[False], [True], [False]]), ppo.DISCOUNT, ppo.DISCOUNT * ppo.TRACE
    for is_broken, second in ((ended & False, 2 + gamma * 6 - 6), (ended, 2 - 6)):
        expected = [1 + gamma * 6 - 5 + decay * second, second, 3 + gamma * 8 - 7]
        np.testing.assert_allclose(ppo.advantages(rewards, values, ended, is_broken).flatten(), expected, rtol=1e-5)


def test_help_shrinks_with_success_and_only_the_pull_comes_back():
    help = Help(torch.tensor([0.6, 0.3]), torch.tensor([1.0, 0.5]))
    for _ in range(40):
        help = eased(help, torch.tensor([True, False]), 0.6)
    np.testing.assert_allclose(torch.stack(help), [[0, 0.6], [0.25, 0.5]])


def test_experience_holds_what_the_actor_saw_even_where_episodes_end():
    controller, cpu = new_controller(SMALL, 4), torch.device("cpu")
    environment = open_environment(controller.scene.humanoid, "simple", ["ground"] * 64, cpu, np.random.default_rng(0))
    practice = Practice(environment, Settings(crouched=0.9), Help(torch.zeros(64), torch.ones(64)))
    learner = ppo.Learner(actor := controller.actor, controller.critics, Settings())
    learner.is_rough = False
    experience, _ = learner.collect(practice)
    assert (experience.following == torch.arange(64 * ppo.HORIZON)).sum() > 64
    torch.testing.assert_close(actor.drive(actor.plain(), experience.history), experience.drive)


def test_a_wider_actor_acts_as_before():
    narrow, history = new_controller(SMALL, 4), torch.randn(5, 6 * 31)
    torch.testing.assert_close((wider := narrow.widened()).actor(history), narrow.actor(history))
    assert wider.description.actor_widths == (256, 128)


def test_success_is_the_papers_rule():
    heights = [[0.1, 0.71, 0.51], [0.1, 0.69, 0.69], [0.71, 0.49, 0.8], [0.6, 0.1, 0.8], [np.nan, 0.8, 0.8]]
    assert has_stood(torch.tensor(heights).T).tolist() == [True, False, False, True, False]


def test_the_actor_is_its_own_mirror_and_its_noise_is_as_likely_as_it_says():
    actor = (controller := load_controller(None)).actor.requires_grad_(False)
    joints, history = joint_mirror(controller.scene), 0.3 * torch.randn(4, 456)
    frames = Mirror.of(*[frame_mirror(joints)] * 6)
    mirrored = actor(history[:, frames.order] * torch.tensor(frames.signs).float())
    np.testing.assert_allclose(mirrored, actor(history).numpy()[:, joints.order] * joints.signs, atol=1e-4)
    root = actor.explore(torch.zeros(23, 23), torch.eye(23))
    truth, taken = torch.distributions.MultivariateNormal(torch.zeros(23), root.T @ root), 0.3 * torch.randn(5, 23)
    np.testing.assert_allclose(actor.log_probability(0 * taken, taken).diff(), truth.log_prob(taken).diff(), atol=0.01)


def test_the_shipped_policy_stands_up_and_is_filmed(tmp_path, capsys):
    assert SHIPPED.stat().st_size < 2e6
    assert main(["standup", "eval", "--episodes", "20", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["success_rate"] >= 0.85
    video = tmp_path / "up.mp4"
    assert main(["standup", "play", "--out", str(video)]) == 0
    with av.open(video) as container:
        first, *_, last = (frame.to_ndarray(format="gray").astype(int) for frame in container.decode(video=0))
    assert np.abs(first - last).mean() > 1
    assert main(["standup", "play", "--out", str(video)]) == 2


def test_onnx_runtime_gives_the_same_actions(tmp_path):
    session = onnxruntime.InferenceSession(deft.export_standup(tmp_path / "g1.onnx"))
    history, layout = 0.5 * torch.randn(7, 456), json.loads(session.get_modelmeta().custom_metadata_map["deft"])
    (actions,) = session.run(None, {"observation": history.numpy()})
    np.testing.assert_allclose(actions, load_controller(None).actor(history).detach(), atol=1e-4)
    assert layout["frames"] * sum(part["width"] for part in layout["frame"]) == 456
    assert dict(zip(layout["joints"], layout["kp"], strict=True))["left_knee_joint"] == 200


def test_another_humanoid_learns(tmp_path):
    curve = deft.train_standup(tmp_path, **SHORT | {"robots": 128, "steps": 250_000, "full_model": 0}).curve
    assert sum(curve[-1].rewards) > sum(curve[0].rewards)
    assert curve[-1].rewards[0] > curve[0].rewards[0] + 0.1


def test_a_stopped_run_goes_on_from_what_it_had_learned(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "SECONDS_BETWEEN_SAVES", 0)
    weights, learn = [], ppo.Learner.learn

    def stopping(learner, *args, **options):
        weights.append(learner.actor.layers[0].weight.detach().clone())
        if len(weights) == 3:
            raise KeyboardInterrupt
        learn(learner, *args, **options)

    monkeypatch.setattr(ppo.Learner, "learn", stopping)
    with pytest.raises(KeyboardInterrupt):
        deft.train_standup(tmp_path, **SHORT)
    assert deft.train_standup(tmp_path, **SHORT).steps == SHORT["steps"]
    assert len(weights) == 5
    assert torch.equal(weights[2], weights[3])
    assert not torch.equal(weights[0], weights[3])
    assert load_file(tmp_path / "state.safetensors")["actor/log_deviation/step"] == 4 * ppo.EPOCHS * 2
    assert (tmp_path / "training.png").exists()
    with pytest.raises(deft.DeftError, match="holds another run"):
        deft.train_standup(tmp_path, **SHORT, seed=1)

    deft.train_standup(tmp_path / "tuned", tmp_path, **SHORT, task=("prone", "wall", "platform", "slope"), refine=True)
    assert load_controller(tmp_path / "tuned").description.steps == 2 * SHORT["steps"]
    deft.train_standup(tmp_path / "plain", **SHORT, without=("critics", "l2c2"), pull=0)
    assert len(load_controller(tmp_path / "plain").critics) == 1


def test_a_bad_policy_is_named(tmp_path):
    (tmp_path / "cut").write_bytes(SHIPPED.read_bytes()[:-100])
    for model, robot, message in (
        (tmp_path / "cut", None, "Cannot read"),
        (tmp_path, None, "missing"),
        ("g1", SMALL, "drives the joints"),
    ):
        with pytest.raises(deft.DeftError, match=message):
            deft.evaluate_standup(model, robot=robot)
