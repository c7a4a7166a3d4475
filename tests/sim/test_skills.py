"""The tasks alone. These also run on MuJoCo 4, so they import neither Meta-World nor a policy."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import deft
from deft.sim.skills.bodies import grip_effort
from deft.sim.skills.scene import HALF
from deft.sim.skills.suite import NAMES, SKILLS, STATE_NOISE, Skill


def play(skill, act, episode=0):
    skill.reset("evaluation", 0, episode)
    statuses = []
    while len(statuses) < skill.max_steps and not (statuses and statuses[-1].is_over):
        statuses.append(skill.step(act()))
    return statuses


@pytest.mark.parametrize("name", NAMES)
def test_the_expert_succeeds_in_stages(name):
    with Skill(name) as skill:
        for episode in range(3):
            statuses = play(skill, skill.expert_action, episode)
            progress = [status.progress for status in statuses]
            assert statuses[-1].succeeded
            assert progress == sorted(progress)
            assert progress[0] < 0.5


@pytest.mark.parametrize("task", SKILLS)
def test_standing_still_fails(task):
    with Skill(f"skills/{task}") as skill:
        wins = [play(skill, lambda: skill.task.world.rest, episode)[-1].succeeded for episode in range(4)]
    assert sum(wins) <= (2 if task == "ball" else 0)  # the ball may roll into the paddle


@pytest.mark.parametrize("task", ["place", "handover", "hand"])
@pytest.mark.filterwarnings("ignore:.*(symmetric and normalized|render modes)")
def test_gymnasium_accepts_the_environment(task):
    with gymnasium.make(f"deft.sim.skills.gym:skills/{task}", depth=True) as env:
        check_env(env.unwrapped, skip_close_check=True, skip_render_check=True)
        env.reset(seed=0)
        total, is_done = 0, False
        while not is_done:
            _, reward, is_done, is_late, info = env.step(env.unwrapped.skill.expert_action())
            total += reward
            assert not is_late
        assert (total, info["is_success"]) == (pytest.approx(1), True)


def test_an_episode_depends_on_its_number_alone_and_looking_changes_nothing():
    with Skill("skills/conveyor") as skill:

        def last(split, episode, looks):
            skill.reset(split, 0, episode)
            for _ in range(5):
                for _ in range(looks):
                    skill.observe()
                skill.step(skill.expert_action())
            return skill.observe()

        first, others = last("evaluation", 1, 0), [last("evaluation", 2, 0), last("demonstration", 1, 0)]
        np.testing.assert_equal(first, last("evaluation", 1, 2))
        assert not any(np.array_equal(first["images"]["scene"], other["images"]["scene"]) for other in others)


@pytest.mark.parametrize("name", ["skills/place", "skills/place-hard"])
def test_depth_and_calibration_put_pixels_where_things_are(name):
    with Skill(name, side=128) as skill:
        skill.reset("evaluation", 0, 0)
        seen = skill.observe(depth=True)
        for camera, (intrinsics, extrinsics) in skill.calibration().items():
            rays = (
                np.stack([*np.meshgrid(range(128), range(128)), np.ones((128, 128))], -1) @ np.linalg.inv(intrinsics).T
            )
            points = (rays * seen["depth"][camera][..., None]) @ extrinsics[:3, :3].T + extrinsics[:3, 3]
            assert abs(np.median(points[..., 2])) < 5e-4  # the table
            if camera == "scene":
                tops = points[np.abs(points[..., 2] - 2 * HALF) < 5e-4]
                blocks = np.array([skill.task.world.at(thing) for thing in skill.task.things[:3]])
                assert np.linalg.norm(tops[:, None, :2] - blocks[:, :2], axis=-1).min(1).max() < 0.027
                assert len(tops) > 50


def test_a_recorded_box_frames_its_block():
    with Skill("skills/fragile", side=128) as skill:
        skill.reset("evaluation", 0, 0)
        red, _, blue = skill.observe()["images"]["scene"].astype(int).transpose(2, 0, 1)
        rows, columns = np.nonzero(red > blue + 40)
        painted = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        np.testing.assert_allclose(skill.labels()["objects.boxes.scene"][0] * 128, painted, atol=1.5)


@pytest.mark.parametrize("task", ["box", "shell"])
def test_nothing_shows_the_answer_once_the_robot_may_move(task):
    """The same episode with each of the three answers, and a robot that tries to point at it early."""
    seen = []
    with Skill(f"skills/{task}") as skill:
        for answer in range(3):
            skill.reset("evaluation", 0, 0)
            skill.task.answer, frames = answer, []
            for _ in range(skill.task.show):
                skill.step({"hand": np.array([0.1 * answer, 0, 0.2]), "grip": np.zeros(1)})
                frames.append(skill.observe())
            seen.append(frames)
    for other in seen[1:]:
        assert not np.array_equal(seen[0][9]["images"]["scene"], other[9]["images"]["scene"])
        for ours, theirs in zip(seen[0][-7:], other[-7:], strict=True):
            np.testing.assert_equal(ours["images"], theirs["images"])
            np.testing.assert_allclose(ours["state"]["hand"], theirs["state"]["hand"], atol=1e-5)


@pytest.mark.parametrize("task", ["conveyor", "ball"])
def test_a_moving_things_first_place_does_not_tell_its_velocity(task):
    with Skill(f"skills/{task}") as skill:
        places, answers = [], []
        for episode in range(150):
            skill.reset("evaluation", 0, episode)
            places.append(skill.task.world.at(skill.task.things[0])[0])
            answers.append(skill.task._spin if task == "conveyor" else skill.task._last)
    assert abs(np.corrcoef(places, answers)[0, 1]) < 0.2


def test_the_socket_is_felt_and_not_seen():
    with Skill("skills/plug") as skill:
        for episode in range(5):
            skill.reset("evaluation", 0, episode)
            world, before = skill.task.world, skill.observe()["images"]
            offset = (world.at("socket") - world.at("cover"))[:2]
            for _ in range(12):
                skill.step(
                    {
                        "hand": world.at("cover") + np.array([0, 0, 0.14 if skill.task.step < 5 else 0.05]),
                        "grip": np.ones(1),
                    }
                )
            push = -skill.observe()["physics"]["torque.wrist"][:2]
            assert push @ offset / np.linalg.norm(push) / np.linalg.norm(offset) > 0.9
            assert np.abs(skill.task.hand - world.at("cover"))[:2].max() < STATE_NOISE
            skill.reset("evaluation", 0, episode)
            skill.task.world.model.body("socket").pos[:2] -= 2 * offset
            skill.task.world.refresh()
            np.testing.assert_equal(before, skill.observe()["images"])


@pytest.mark.parametrize(("margin", "succeeds"), [(0.8, False), (1.3, True), (2.0, True), (2.5, False)])
def test_the_parcel_slips_and_breaks_where_friction_and_its_strength_say(margin, succeeds):
    with Skill("skills/fragile") as skill:

        def act():
            weight, action = skill.task.world.model.body("parcel").mass[0] * 9.81, skill.expert_action()
            return action | {"grip": np.where(action["grip"] > -1, grip_effort(margin * weight / 2), -1)}

        assert play(skill, act)[-1].succeeded == succeeds


def test_lifting_the_wrong_block_ends_the_episode():
    with Skill("skills/place") as skill:

        def act():
            task, wrong = skill.task, skill.task._blocks[1]
            return task.lift(0.1) if task.world.holds(wrong, task.arm) else task.pick(task.world.at(wrong))

        assert play(skill, act)[-1].has_failed


def test_demonstrations_hold_forces_subtasks_poses_and_boxes(tmp_path):
    dataset = deft.open_dataset(deft.collect(["skills/place", "skills/plug"], tmp_path / "data", episodes=1))
    place, plug = dataset.episodes
    subtasks = list(dict.fromkeys(place.column("subtask")))
    thing = subtasks[0].removeprefix("move to the ")
    assert [text.split()[0] for text in subtasks] == ["move", "pick", "put"]
    assert thing in place.instructions[0]
    poses = place.column("objects.poses").reshape(len(place), -1, 7)
    carried = poses[-3, place.column("objects.names")[0].split(", ").index(thing), :3]
    np.testing.assert_allclose(carried, place.state["hand"][-3], atol=0.025)
    assert place.column("objects.boxes.wrist").shape == (len(place), 24)
    assert np.abs(plug.physics["torque.wrist"]).max() > 5
    assert not deft.check_data(dataset).bad_episodes


def test_mistakes_are_named(tmp_path):
    with pytest.raises(deft.DeftError, match="skills/hand has 'skills-hand'"):
        deft.collect(["skills/place", "skills/hand"], tmp_path / "data")
    with pytest.raises(deft.DeftError, match="skills/conveyor"):
        Skill("skills/conveyer")
    with Skill("skills/place") as skill, pytest.raises(deft.DeftError, match="'hand' should be 3 finite"):
        skill.step({"hand": np.full(3, np.nan), "grip": np.zeros(1)})
    assert not list(tmp_path.iterdir())
