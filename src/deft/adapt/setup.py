"""What both methods start from: the policy, the task, its demonstrations, and the length of a rollout."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from deft.adapt.choices import Chooser, chooser_for
from deft.adapt.settings import Settings
from deft.data.dataset import Dataset, open_dataset
from deft.errors import require
from deft.models.model import Model
from deft.robot.robot import Robot, choose_robot
from deft.runtime.checkpoint import open_checkpoint
from deft.runtime.devices import choose_device
from deft.sim.simulator import Simulator
from deft.sim.tasks import open_task
from deft.train.recipe import Recipe, resolve
from deft.train.run import RECORD, read_record
from deft.train.start import Origin

SLACK = 1.6  # a rollout's length, over the median demonstration's
SAMPLED_STARTS = 48
MOMENTS = 32  # of a rollout, that are kept for rehearsing
MOST_BATCH = 64


@dataclass(frozen=True)
class Start:
    settings: Settings
    checkpoint: str
    robot: Robot
    horizon: int
    device: str
    recipe: Recipe
    """The one that made the policy, if that is known."""
    trained_on: Sequence[tuple[str, str | None]]

    @staticmethod
    def open(checkpoint: str | Path, robot: str | None, device: str | None, settings: Settings) -> "Start":
        stored = open_checkpoint(checkpoint)
        require(stored.robots, f"{checkpoint} has no statistics of a robot, so it cannot act. Fine-tune it first.")
        name = choose_robot(robot, stored.robots, stored.folder)
        own, origin = stored.scaling(name).robot, Origin(stored.config(name), stored)
        require(own.cameras, "A critic needs pictures, and this policy has no camera.")
        record = read_record(stored.folder) if (stored.folder / RECORD).exists() else None
        recipe = record.recipe if record else resolve({}, origin.default_recipe())
        sizes = min(recipe.batch_size, MOST_BATCH), settings.micro_batch or recipe.micro_batch
        recipe = replace(recipe, steps=settings.steps, minutes=None, seed=settings.seed, ema=0, log=(), questions=None)
        recipe = replace(recipe, batch_size=sizes[0], micro_batch=sizes[1], general_share=0)
        folder, horizon = str(stored.folder.resolve()), origin.config.window.horizon
        return Start(settings, folder, own, horizon, str(choose_device(device)), recipe, record.data if record else [])


@dataclass(frozen=True)
class Setup:
    """Small enough to send to every worker."""

    start: Start
    simulator: Callable[[], Simulator]
    task: str
    seen_robot: Robot
    """With the simulator's picture sizes and rate."""
    instructions: list[str]
    """The task's wordings."""
    replan: int
    plans: int

    @property
    def stride(self) -> int:
        """Steps between the moments that are rehearsed. It divides the steps between plans."""
        wanted = max(1, round(self.plans * self.replan / MOMENTS))
        return max(steps for steps in range(1, wanted + 1) if self.replan % steps == 0)

    def chooser(self, model: Model) -> Chooser:
        return chooser_for(model, self.start.settings.noise, self.start.settings.temperature, self.replan)


def set_up(start: Start, task: str | Callable[[], Simulator], given: Sequence[Dataset]) -> tuple[Setup, list[Dataset]]:
    """Also returns the task's demonstrations."""
    settings, instructions = start.settings, []
    make = functools.partial(open_task, task) if isinstance(task, str) else task
    with make() as probe:
        start.robot.require_signals_of(probe.robot, f"the task {probe.name}")
        for episode in range(SAMPLED_STARTS):
            probe.reset("practice", settings.seed, episode)
            instructions.append(probe.observe(())["instruction"])
    demonstrations = _demonstrations(start, given, set(instructions))
    require(
        demonstrations or (settings.critic != "learned" and settings.method == "grpo"),
        f"The policy's training data is gone, or has no demonstration of {instructions[0]!r}. Give some with --data.",
    )
    usual = statistics.median(
        [len(episode) for each in demonstrations for episode in each.episodes] or [probe.max_steps]
    )
    replan = settings.replan or min(probe.replan or max(1, start.horizon // 2), start.horizon)
    require(replan <= start.horizon, f"Replan every 1 to {start.horizon} steps, not {replan}.")
    plans = min(math.ceil((settings.max_steps or SLACK * usual) / replan), probe.max_steps // replan)
    cameras = tuple(camera for camera in probe.robot.cameras if camera.name in start.robot.camera_names)
    seen_robot = replace(start.robot, cameras=cameras, fps=probe.robot.fps)
    return Setup(start, make, probe.name, seen_robot, list(dict.fromkeys(instructions)), replan, plans), demonstrations


def _demonstrations(start: Start, given: Sequence[Dataset], instructions: set[str]) -> list[Dataset]:
    """The episodes with the task's instructions. If `given` has none, it is of a related task, and all count."""
    found = given or [open_dataset(*pair, skip_damaged=True) for pair in start.trained_on if Path(pair[0]).is_dir()]
    own = [
        replace(dataset, episodes=[episode for episode in dataset.episodes if episode.instructions[0] in instructions])
        for dataset in found
        if dataset.robot.name == start.robot.name
    ]
    return [dataset for dataset in own if dataset.episodes] or list(given)
