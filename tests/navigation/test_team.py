import json
import threading
from dataclasses import replace

import av
import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra

import deft
from deft.cli import main
from deft.navigation import Body, Team, find_masks
from deft.navigation.adviser import EVERY
from deft.navigation.assign import cost_utility, nearest
from deft.navigation.goals import Frontier, find_frontiers, find_target
from deft.navigation.maps import CELL, SharedMap
from deft.navigation.search import Search
from deft.navigation.settings import Settings
from deft.navigation.terrain import FAR, Terrain, travel_times
from deft.robot.cloud import world_points
from deft.sim.homes.furniture import TARGETS
from deft.sim.homes.layout import distance, draw_layout
from tests.navigation.flats import DOOR, flat, frame_of


def mapped(home, turns=12, things=()):
    shared = SharedMap(Body())
    for _ in range(turns):
        shared.add(frame_of(home, 0, things).checked("it"))
        home.move(0, 0, np.pi / 6)
    return shared, Terrain(shared, Body(), [home.poses[0, :2]])


def drive(team, home, steps, robots=None, things=("bed",)):
    """Returns who found it, and how often a robot was stopped."""
    bumps = 0
    for _ in range(steps):
        frames = {str(i): frame_of(home, i, things) for i in robots or range(len(home.poses))}
        for name, motion in team.step(frames).items():
            if motion.has_found:
                return int(name), bumps
            bumps += home.move(int(name), motion.forward, motion.turn) < motion.forward
    return None, bumps


def test_the_map_is_the_room_and_its_frontiers_lie_past_the_door():
    with flat((2, 1, 0.2)) as home:
        shared, terrain = mapped(home)
    solid = terrain.patch.points(shared.solid[terrain.crop] > 0)
    assert distance(solid[:, None], home.layout.solids).min(1).max() < CELL
    wall = np.linspace((0.06, 0.2), (0.06, 3.8), 50)
    assert np.linalg.norm(wall[:, None] - solid, axis=-1).min(1).max() < 1.5 * CELL
    assert terrain.explored[terrain.patch.cells(np.random.default_rng(0).uniform(0.3, 3.7, (200, 2)))].all()
    goals = np.array([frontier.goal for frontier in find_frontiers(terrain)])
    assert len(goals) >= 2
    assert (goals[:, 0] > DOOR[0] - 0.1).all()


def test_holes_show_nothing_and_a_teammate_is_no_obstacle():
    with flat((1, 2, 0), (2.5, 2, 0)) as home:
        frame, counts = frame_of(home, 0), []
    for teammates in ([], [np.array([2.5, 2])]):
        (shared := SharedMap(Body())).add(frame.checked("it"), teammates)
        counts.append(np.count_nonzero(shared.solid[shared.whole.discs([np.array([2.5, 2])], 0.4)]))
    assert counts[0] > counts[1] == 0
    (shared := SharedMap(Body())).add(replace(frame, depth=np.full_like(frame.depth, np.nan)).checked("it"))
    assert shared.explored.sum() * CELL**2 < 0.4


def test_what_has_gone_is_cleared():
    with flat((0.5, 1, 0), (3, 1, 0)) as home:
        shared, place = SharedMap(Body()), np.array([3.0, 1])
        shared.add(frame_of(home, 0).checked("it"))
        assert shared.solid[shared.whole.discs([place], 0.3)].any()
        home.poses[1, :2] = 1, 3.5
        home.move(1, 0, 0)
        for _ in range(3):
            shared.add(frame_of(home, 0).checked("it"))
    assert not shared.solid[shared.whole.discs([place], 0.3)].any()


def test_a_stair_that_leads_down_is_an_obstacle():
    with flat((0.5, 1, 0)) as home:
        frame = frame_of(home, 0)
    points, shared = world_points(frame.view), SharedMap(Body())
    is_lower = (points[..., 2] < 0.01) & (points[..., 0] > 2.5)
    shared.add(replace(frame, depth=frame.depth * np.where(is_lower, (0.88 + 0.2) / 0.88, 1)).checked("it"))
    assert not shared.solid[shared.whole.discs([np.array([2.1, 1])], 0.3)].any()
    assert shared.solid[shared.whole.discs([np.array([2.55, 1])], 0.1)].any()


def test_one_false_alarm_is_doubted_and_then_forgotten():
    with flat((5, 1, 0.8)) as home:
        shared, frame, found = SharedMap(Body()), frame_of(home, 0, ["bed"]), []
    nothing = replace(frame, masks={"bed": np.zeros_like(frame.masks["bed"])})
    for each in (frame, nothing, nothing, frame, frame, frame, frame):
        shared.add(each.checked("it"))
        sighting = find_target(shared, Terrain(shared, Body(), []), "bed")
        found.append(sighting and sighting.is_sure)
    assert found == [False, False, None, False, False, False, True]


def test_fast_marching_agrees_with_dijkstra_around_a_wall():
    passable, goal = np.ones((40, 40), bool), np.zeros((40, 40), bool)
    passable[:30, 19:22], passable[35:, 34], passable[34, 34:], goal[2, 2] = False, False, False, True
    cells = np.argwhere(passable)
    lengths = np.linalg.norm(cells[:, None] - cells, axis=-1)
    truth = CELL * dijkstra(coo_array(lengths * (lengths < 2.3)), indices=np.flatnonzero(goal[passable])[0])
    times = travel_times(goal, passable)
    assert times[2, 38] == pytest.approx(truth[(cells == (2, 38)).all(1)][0], rel=0.06)
    assert times[38, 38] == times[5, 20] == FAR


def test_cost_utility_parts_the_robots_and_nearest_does_not():
    frontiers = [Frontier(np.zeros((20, 2)), np.array(goal), 9) for goal in ((1.0, 0), (1.5, 0), (-4.0, 0))]
    costs = np.array([[1, 1.5, 4], [1.2, 1.7, 3.8], [FAR] * 3])
    assert nearest(frontiers, costs, []) == {0: 0, 1: 0}
    assert cost_utility(frontiers, costs, []) == {0: 0, 1: 2}


def test_four_robots_pass_one_door_without_touching():
    with flat((1, 1, 2), (1, 2, 2), (2, 1, 2), (2, 2, 2)) as home:
        finder, bumps = drive(Team("bed"), home, 60)
    assert home.layout.is_by("bed", home.poses[finder, :2])
    assert bumps == 0


def test_the_search_goes_on_without_a_robot():
    with flat((3, 1, 0), (1, 3, 3)) as home:
        assert drive(team := Team("bed"), home, 2)[0] is None
        assert drive(team, home, 80, robots=[1])[0] == 1


def test_a_robot_gets_around_what_its_camera_cannot_see():
    with flat((1, 2, 0)) as home:
        glass = np.array([2.5, 1.6, 2.6, 2.4])
        vars(home.layout)["solids"] = np.vstack([home.layout.solids, glass])
        finder, bumps = drive(Team("bed"), home, 120)
    assert finder == 0
    assert bumps > 0


def test_the_models_choice_is_followed_with_its_reason(endpoint):
    endpoint.replies = ['{"robot_0": "frontier_9", "reason": "x"}', '{"robot_0": "frontier_1", "reason": "a hunch"}']
    with flat((2, 2, 0)) as home:
        team = Team("bed", chat="m", endpoint=endpoint.address)
        frames = {"0": frame_of(home, 0)}
    team.step(frames)
    team.adviser.wait()
    offered = team.adviser._reply.result().frontiers[0]
    team.step(frames)
    assert team.assignments[-1].reason == "model: a hunch"
    assert np.linalg.norm(offered.goal - team.pilots["0"].goal) < 0.3
    assert endpoint.asked[0][1]["messages"][1]["content"][0]["type"] == "image_url"


def test_bad_and_late_replies_are_counted_and_hold_nobody_up(endpoint):
    endpoint.replies = ["no"] * 3
    with flat((2, 2, 2)) as home:
        drive(team := Team("tv", chat="m", endpoint=endpoint.address), home, 1)
        team.adviser.wait()
        drive(team, home, 1)
        assert (team.adviser.tally.bad, team.adviser.tally.followed) == (1, 0)

        class Silent:
            def ask(self, *_):
                done.wait()

        done = threading.Event()
        drive(team := Team("tv", chat=Silent()), home, EVERY + 2)
        done.set()
    assert (team.adviser.tally.asked, team.adviser.tally.late) == (1, 1)
    assert np.linalg.norm(home.poses[0, :2] - 2) > 1
    assert team.assignments[-1].reason.startswith("cost-utility")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: {"depth": 1000 * f.depth}, "other units"),
        (lambda f: {"depth": f.depth[:60]}, "aligned"),
        (lambda f: {"intrinsics": f.intrinsics * [[4], [4], [1]]}, "do not fit"),
        (lambda f: {"extrinsics": np.eye(4)}, "optical frame"),
        (lambda f: {"extrinsics": f.extrinsics + np.eye(4, k=3) * 50}, "larger side"),
        (lambda f: {"masks": {"bed": np.zeros((3, 3))}}, "masks"),
    ],
)
def test_bad_frames_are_refused(change, message):
    with flat((2, 2, 0)) as home:
        frame = frame_of(home, 0)
    with pytest.raises(deft.DeftError, match=message):
        Team("bed").step({"a": replace(frame, **change(frame))})


def test_homes_hold_every_target_and_the_start_does_not_depend_on_the_team():
    layout = draw_layout(np.random.default_rng(3))
    assert all((layout.is_by(kind, layout.cells) & layout.passable).any() for kind in TARGETS)
    one, four = (Search(Settings(robots=count), 0, None)._starts for count in (1, 4))
    np.testing.assert_array_equal(one[0], four[0])


def test_the_command_films_a_search_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = ["navigate", "--target", "chair", "--seed", "1", "--width", "160", "--json"]
    assert main(words) == 0
    score, result = json.loads(capsys.readouterr().out), json.loads((tmp_path / "runs/search-1/000.json").read_text())
    assert score["success_rate"] == 1
    assert 0 < score["spl"] <= 1
    assert "simulator's labels" in score["masks"]
    with av.open(tmp_path / "runs/search-1/000.mp4") as video:
        assert video.streams.video[0].frames == result["steps"] + 9
    assert main([*words, "--out", "runs/search-1"]) == 0
    assert json.loads(capsys.readouterr().out) == score
    assert main(["navigate", "--target", "piano"]) == 2
    assert "toilet" in capsys.readouterr().err


def test_the_real_detector_and_sam_mask_a_bed():
    with flat((4.6, 0.6, 0.8)) as home:
        frame = frame_of(home, 0, ["bed"], 640)
    try:
        masks = find_masks(frame.picture, ["bed", "toilet"])
    except deft.DeftError as error:
        pytest.skip(str(error))
    assert (masks["bed"] & frame.masks["bed"]).sum() / (masks["bed"] | frame.masks["bed"]).sum() > 0.5
    assert not masks["toilet"].any()
