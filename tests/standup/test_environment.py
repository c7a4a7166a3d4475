import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from deft.sim.render import import_mujoco
from deft.standup.environment import open_environment
from deft.standup.humanoid import read_humanoid
from deft.standup.mjx import Mjx
from deft.standup.physics import State
from deft.standup.rewards import Effort
from deft.standup.senses import Insight, Mirror, frame_mirror, joint_mirror
from deft.standup.tasks import TASKS

CPU = torch.device("cpu")
SMALL = Path(__file__).parents[2] / "examples" / "small_humanoid.toml"
mujoco = import_mujoco()


def started(tasks, robot=None, detail="full"):
    environment = open_environment(read_humanoid(robot), detail, tasks, CPU, np.random.default_rng(0))
    environment.restart(environment.everyone, environment.fallen())
    return environment


def posed(environment, qpos, qvel=None):
    """The state of the first robot, with its sensors up to date."""
    model = environment.worlds.models[0]
    data = mujoco.MjData(model)
    data.qpos[:], data.qvel[:] = qpos, 0 if qvel is None else qvel
    mujoco.mj_forward(model, data)
    return State(*(torch.tensor(x[None]).float() for x in (data.qpos, data.qvel, data.sensordata.reshape(-1, 3))))


def test_a_step_is_the_papers_pd_law_with_its_delay_and_pull():
    """Against explicit torques on a robot in the air, at a tenth of the time step."""
    environment = started(["prone"])
    model, scene = environment.worlds.models[0], environment.worlds.scene
    environment.state.qpos[:, 2], environment.pull[:], environment.bound[:] = 2, 0.5, 0.5
    environment.share_new[0, :, 0] = torch.tensor([0, 0, 1, 1])
    actions = torch.rand(6, 1, 23, generator=torch.Generator().manual_seed(0)) - 0.5
    truth = model.__copy__()
    truth.opt.timestep, truth.actuator_gainprm[:], truth.actuator_biasprm[:] = 0.0005, 0, 0
    data, previous = mujoco.MjData(truth), np.zeros(23)
    data.qpos[:], data.qvel[:] = environment.state.qpos[0], environment.state.qvel[0]
    data.xfrc_applied[model.body("torso_link").id, 2] = 0.5 * 9.81 * scene.model.body_mass.sum()
    kp, kd, offset = (x[0].numpy() for x in (environment.gain, environment.kd, environment.offset))
    for action in actions:
        environment.step(action)
        for step in range(40):
            target = data.qpos[7:] + 0.5 * (previous if step < 20 else action[0].numpy())
            torque = kp * (target - data.qpos[7:]) - kd * data.qvel[6:] + offset
            data.qfrc_applied[6:] = torque.clip(-scene.values("torque"), scene.values("torque"))
            mujoco.mj_step(truth, data)
        previous = action[0].numpy()
    np.testing.assert_allclose(environment.state.qpos[0], data.qpos, atol=0.03)


def test_the_actor_sees_six_noisy_frames_in_the_pelvis_frame():
    environment = started(["ground"])
    for _ in range(7):
        before, _ = environment.observe()
        environment.step(action := torch.full((1, 23), 0.3))
    frames, (qpos, qvel) = environment.observe()[0].view(6, 76), (x[0].numpy() for x in environment.state[:2])
    down = Rotation.from_quat(qpos[3:7], scalar_first=True).inv().apply([0, 0, -1])
    truth = np.r_[0.25 * qvel[3:6], down, qpos[7:], 0.05 * qvel[6:], action[0], 0.25]
    noise = np.repeat([0.05, 0.05, 0.01, 0.075, 0, 0.025], [3, 3, 23, 23, 23, 1])
    assert (np.abs(frames[-1].numpy() - truth) <= noise + 1e-6).all()
    assert np.abs(frames[-1].numpy() - truth).max() > 0.03
    assert torch.equal(frames[:-1], before.view(6, 76)[1:])


def test_each_task_starts_at_rest_on_its_terrain():
    environment = started([task for task in TASKS for _ in range(6)])
    body, worlds = environment.insight.read(environment.state), environment.worlds
    ground, prone, platform, wall, slope = np.arange(30).reshape(5, 6)
    assert environment.state.qvel[:, :3].norm(dim=1).median() < 0.2
    assert (body.gravity[np.r_[ground, platform, slope], 0] < -0.8).all()
    assert (body.gravity[prone, 0] > 0.8).all()
    np.testing.assert_allclose(body.height[np.r_[ground, prone, slope]], 0.09, atol=0.06)
    np.testing.assert_allclose(body.height[platform].numpy() - worlds.block[platform], 0.08, atol=0.06)
    assert np.corrcoef(-body.gravity[wall, 2], np.sin(worlds.ramp[wall]))[0, 1] > 0.8


def test_standing_still_earns_what_the_paper_gives_and_a_mirror_changes_nothing():
    environment = started(["ground"])
    scene, still = environment.worlds.scene, Effort(torch.zeros(1, 3, 23), *torch.zeros(3, 1, 23))

    def judged(qpos, qvel=None):
        body = environment.insight.read(state := posed(environment, qpos, qvel))
        environment.state = state
        return environment.rewards(body, still)[0], environment.observe()[1][0, :-8].numpy()

    standing = np.r_[0, 0, 0.75, 1, 0, 0, 0, scene.pose("target")]
    style, tall = 5 * np.exp(-0.6) + 10 + 20 + 1, 50 + 2.5 * np.exp(-0.4)
    np.testing.assert_allclose(judged(standing)[0], [1, 0.02 * style, 0, 0.02 * tall], atol=1e-4)
    standing[7 + scene.names.index("waist_yaw_joint")] = -1.5
    assert judged(standing)[0][1] == pytest.approx(0.02 * (style - 10), abs=1e-4)

    def reflect(x, mirror):
        return x[mirror.order] * mirror.signs

    random, joints = np.random.default_rng(0), joint_mirror(scene)
    qpos = np.r_[
        0, 0.2, 0.7, Rotation.from_rotvec([0.3, 0.2, 0.5]).as_quat(scalar_first=True), random.normal(0, 0.5, 23)
    ]
    qvel = random.normal(0, 0.5, 29)
    rewards, insight = judged(qpos, qvel)
    other_rewards, other_insight = judged(
        reflect(qpos, Mirror.of(np.array([1, -1, 1, 1, -1, 1, -1]), joints)),
        reflect(qvel, Mirror.of(np.array([1, -1, 1, -1, 1, -1]), joints)),
    )
    np.testing.assert_allclose(other_rewards, rewards, atol=1e-3)
    whole = Mirror.of(frame_mirror(joints), Insight.MIRROR)
    np.testing.assert_allclose(other_insight, reflect(insight, Mirror(*(x[:-8] for x in whole))), atol=1e-3)


def test_a_robot_whose_physics_diverges_is_not_taken_to_stand(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where MuJoCo writes its log
    environment = started(["ground"] * 2)
    environment.state.qvel[1] = 1e11
    outcome = environment.step(torch.zeros(2, 23))
    assert outcome.is_broken.tolist() == [False, True]
    assert outcome.rewards.isfinite().all()


def test_no_contact_is_missed_wherever_the_centre_of_mass_lies():
    """Against testing every pair of shapes."""
    environment = started(["ground", "prone", "platform", "wall", "slope"] * 4)
    for model, qpos in zip(environment.worlds.models, environment.state.qpos, strict=True):
        found = []
        for flags in (0, int(mujoco.mjtDisableBit.mjDSBL_MIDPHASE)):
            data, model.opt.disableflags = mujoco.MjData(model), flags
            data.qpos[:] = qpos
            mujoco.mj_forward(model, data)
            found.append(sorted(data.contact.geom.tolist()))
        assert found[0] == found[1]


def test_mjx_steps_as_mujoco_does(monkeypatch):
    """On the full model, where both use Newton's solver. Each step starts alike, as contacts magnify any difference."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    environment = started(["ground", "slope"], SMALL, "full")
    state, mjx, pull = environment.state, Mjx(environment.worlds, CPU), torch.tensor([0.0, 20.0])
    for controls in 2 * torch.randn(5, 2, 4, 8, generator=torch.Generator().manual_seed(0)):
        ours, state = mjx.step(state, controls, pull), environment.physics.step(state, controls, pull)
        np.testing.assert_allclose(ours.qpos, state.qpos, atol=0.01)
        np.testing.assert_allclose(ours.sensors[:, :13], state.sensors[:, :13], atol=0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"torso": "chest"}, "has no body 'chest'"), ({"mjcf": "absent.xml"}, "absent.xml"), ({"package": "a.b"}, "a.b")],
)
def test_a_bad_humanoid_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        open_environment(dataclasses.replace(read_humanoid(SMALL), **change), "full", ["ground"], CPU, None)
