"""Meta-World tasks, as a robot would meet them: pictures, an instruction and its own state."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from deft.errors import require_choice
from deft.extras import import_extra
from deft.robot.robot import ActionGroup, Camera, Group, Robot
from deft.robot.scaling import Signals
from deft.sim.render import FreeView, Renderer, import_mujoco
from deft.sim.simulator import Scripted, Split, Status, episode_random

WOBBLE = 0.3
PATIENCE = 100  # steps; an expert of `TASKS` that needs more has fumbled
IMAGE_SIZE = (64, 64)
VIEWS: dict[str, str | FreeView] = {
    "wrist": "gripperPOV",
    "scene": FreeView((0, 0.8, 0.15), distance=0.55, azimuth=270, elevation=-20),
}
SAWYER = Robot(
    name="sawyer",
    cameras=tuple(Camera(name, IMAGE_SIZE) for name in VIEWS),
    state=(Group("hand", 3, ("x", "y", "z")), Group("gripper", 1, ("opening",))),
    action=(ActionGroup("move", 3, ("dx", "dy", "dz"), delta=True), ActionGroup("grip", 1, ("effort",))),
    fps=80,
)


@dataclass(frozen=True)
class Task:
    instruction: str
    hidden_sites: tuple[str, ...] = ()
    """Goal markers that would give the instruction away."""
    object_range: tuple[tuple[float, ...], tuple[float, ...]] | None = None


# Meta-World places the faucet over a narrower range for opening, which would hint at the task. Both get the wider.
_FAUCET = ("goal_open", "goal_close"), ((-0.1, 0.8, 0.0), (0.1, 0.85, 0.0))
TASKS = {
    "pick-place": Task("carry the puck to the blue goal"),
    "faucet-open": Task("open the faucet", *_FAUCET),
    "faucet-close": Task("close the faucet", *_FAUCET),
}


def find_task(name: str) -> Task:
    """One of `TASKS`, or `metaworld/<name>`: any of Meta-World's fifty, with its name as the instruction."""
    import_mujoco()
    import_extra("metaworld", "sim")
    if name in TASKS:
        return TASKS[name]
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS

    require_choice("Meta-World task", own := _own_name(name), [key.removesuffix("-v3") for key in ALL_V3_ENVIRONMENTS])
    return Task(TASKS[own].instruction if own in TASKS else own.replace("-", " "))


def _own_name(task: str) -> str:
    return task.removeprefix("metaworld/").removesuffix("-v3")


class MetaWorld(Scripted):
    """One task's scene. Success is Meta-World's own test."""

    robot = SAWYER
    max_steps = 500  # Meta-World's own limit
    packages = ("metaworld", "mujoco")

    def __init__(self, task: str) -> None:
        self.name, self.task = task, find_task(task)
        from gymnasium.spaces import Box
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS
        from metaworld.policies import ENV_POLICY_MAP

        self._expert = ENV_POLICY_MAP[f"{_own_name(task)}-v3"]()
        warnings.filterwarnings("ignore", r"Constant\(s\) may be too high")  # the expert's, about clipping that we do
        self._env: Any = ALL_V3_ENVIRONMENTS[f"{_own_name(task)}-v3"]()
        env = self._env
        # Draw a new layout at each reset instead of one of 50 stored ones, and show the goal to the expert.
        env._set_task_called, env._freeze_rand_vec, env.seeded_rand_vec = True, False, True
        env._partially_observable = False
        del env.sawyer_observation_space  # cached with bounds that clip the goal to zero
        if self.task.object_range:
            env._random_reset_space = Box(*map(np.array, self.task.object_range), dtype=np.float64)
        for site in self.task.hidden_sites:
            env.model.site(site).rgba[3] = 0
        self._renderer = Renderer(env.model, env.data)

    def reset(self, split: Split, seed: int, episode: int) -> None:
        self._env.np_random = episode_random(self.name, split, seed, episode)
        self._env.reset()
        import_mujoco().mj_forward(self._env.model, self._env.data)  # or the first picture shows the last layout
        self._truth = self._env._get_obs()

    def observe(self, cameras: Iterable[str] | None = None) -> dict[str, Any]:
        names = VIEWS if cameras is None else cameras
        return {
            "images": {name: self._renderer.draw(VIEWS[name], *IMAGE_SIZE) for name in names},
            "state": {"hand": self._truth[:3].astype(np.float32), "gripper": self._truth[3:4].astype(np.float32)},
            "instruction": self.task.instruction,
        }

    def step(self, action: Signals) -> Status:
        self._truth, _, _, _, info = self._env.step(np.concatenate([action["move"], action["grip"]]).clip(-1, 1))
        return Status(float(info["success"]))

    def expert_action(self) -> dict[str, np.ndarray]:
        action = self._expert.get_action(self._truth.copy()).clip(-1, 1)
        return {"move": action[:3], "grip": action[3:]}

    def demonstration(self, random: np.random.Generator) -> Iterator[tuple[Signals, Signals]]:
        for push in random.normal(0, WOBBLE, (PATIENCE if self.name in TASKS else self.max_steps, 3)):
            action = self.expert_action()
            yield action, action | {"move": action["move"] + push}

    def picture(self) -> np.ndarray:
        return self._renderer.draw(FreeView((0, 0.7, 0.12), distance=0.95, azimuth=215, elevation=-25), 240, 320)

    def close(self) -> None:
        self._renderer.close()
