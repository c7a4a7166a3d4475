"""`deft standup train`"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from deft.errors import require
from deft.files import reading, replaced_file, writing
from deft.jobs import claim
from deft.progress import progress
from deft.runtime.devices import choose_device
from deft.standup.checkpoint import Controller, load_controller, new_controller
from deft.standup.curves import Point, plot_curves
from deft.standup.environment import FINAL_BOUND, open_environment
from deft.standup.ppo import Learner
from deft.standup.practice import Help, Practice
from deft.standup.rewards import GROUPS
from deft.standup.scene import Detail
from deft.standup.settings import Settings

JOB, STATE = "standup.json", "state.safetensors"
SECONDS_BETWEEN_SAVES = 30
SECONDS_BETWEEN_POINTS = 5
DEFAULT_MINUTES = 60


@dataclass
class Training:
    """What a run has done so far."""

    steps: int = 0
    seconds: float = 0
    rate: float = 1e-3
    curve: list[Point] = field(default_factory=list)


def train_standup(
    out: str | Path,
    model: str | Path | None = None,
    robot: str | Path | None = None,
    device: str | None = None,
    **options: Any,
) -> Training:
    """Teach a humanoid to stand up. The arguments are those of `deft standup train`, and the same ones resume."""
    out, settings, where = Path(out), Settings(**options), choose_device(device)
    require(model or not settings.refine, "--refine goes on from a policy. Name it with --model.")
    critics = 1 if "critics" in settings.without else len(GROUPS)
    with torch.random.fork_rng([]):
        torch.manual_seed(settings.seed)
        controller = load_controller(model, robot) if model else new_controller(robot, critics)
        controller = controller.widened() if settings.refine else controller
    require(len(controller.critics) == critics, f"{model} has {len(controller.critics)} critics, not {critics}.")
    job = asdict(settings) | {"model": model and str(model), "humanoid": asdict(controller.description.humanoid)}
    with claim(out, job, JOB):
        run = _Run(out, settings, controller.to(where), FINAL_BOUND if model else settings.bound)
        with progress("Learning to stand up", 1) as report:
            for detail, until in (("simple", 1 - settings.full_model), ("full", 1)):
                for point in run.learn(detail, until):  # type: ignore[arg-type]
                    report(run.share, f"{point.stood:.0%} stand, with a pull of {point.pull:.0%} of the weight")
        return run.done


class _Run:
    def __init__(self, out: Path, settings: Settings, controller: Controller, bound: float) -> None:
        self.out, self.settings, self.controller, self.device = out, settings, controller, controller.actor.pose.device
        self.learner, self.done = Learner(controller.actor, controller.critics, settings), Training()
        count = settings.robots or (256 if self.device.type == "cpu" else 4096)
        self.help = Help(*(torch.full((count,), float(x), device=self.device) for x in (settings.pull, bound)))
        self.has_stood = torch.zeros(count, dtype=torch.bool, device=self.device)
        if (out / STATE).exists():
            self._restore()

    @property
    def share(self) -> float:
        settings, done = self.settings, self.done
        return (
            done.steps / settings.steps if settings.steps else done.seconds / 60 / (settings.minutes or DEFAULT_MINUTES)
        )

    def learn(self, detail: Detail, until: float) -> Iterator[Point]:
        if self.share >= until:
            return
        done, settings, learner = self.done, self.settings, self.learner
        tasks = np.resize(settings.task, len(self.help.pull)).tolist()
        random = np.random.default_rng([settings.seed, 0, done.steps])
        humanoid = self.controller.scene.humanoid
        environment = open_environment(humanoid, detail, tasks, self.device, random, is_hard=settings.refine)
        practice, rewards, saved = Practice(environment, settings, self.help), [], done.seconds
        practice.has_stood = self.has_stood  # or the curve would fall to 0 until each robot had tried again
        while self.share < until:
            began = time.perf_counter()
            with _one_thread():
                experience, mean = learner.collect(practice)
            # Steps shrink over the last third, or the result would be wherever the last one happened to land.
            learner.learn(experience, environment.generator, care=min(1, 0.15 + 2.5 * (1 - self.share)))
            done.steps, done.seconds = done.steps + len(experience.bound), done.seconds + time.perf_counter() - began
            self.help, done.rate, is_over = practice.help, learner.rate, self.share >= until
            self.has_stood = practice.has_stood
            rewards.append(mean)
            if is_over or not done.curve or done.seconds > done.curve[-1].seconds + SECONDS_BETWEEN_POINTS:
                means = (x.float().mean().item() for x in (practice.has_stood, *self.help))
                done.curve.append(Point(done.steps, done.seconds, torch.stack(rewards).mean(0).tolist(), *means))
                rewards.clear()
            if is_over or done.seconds > saved + SECONDS_BETWEEN_SAVES:
                saved = done.seconds
                self._save()
            yield done.curve[-1]

    def _tensors(self) -> dict[str, Tensor]:
        optimizers = self.learner.optimizers.items()
        state = {f"{owner}/{name}": x for owner, optimizer in optimizers for name, x in optimizer.state().items()}
        return state | {"has_stood": self.has_stood}

    def _save(self) -> None:
        """The state goes last: a run that it calls finished has its policy."""
        with writing(self.out, SafetensorError):
            self.controller.save(self.out, self.done.steps)
            with replaced_file(self.out / "training.png") as draft:
                plot_curves(self.done.curve, draft)
            with replaced_file(self.out / STATE) as draft:
                save_file(self._tensors() | self.help._asdict(), draft, {"done": json.dumps(asdict(self.done))})

    def _restore(self) -> None:
        with reading(self.out / STATE, SafetensorError, RuntimeError), safe_open(self.out / STATE, "pt") as file:
            for name, tensor in self._tensors().items():
                tensor.copy_(file.get_tensor(name))
            self.help = Help(*(file.get_tensor(name).to(self.device) for name in Help._fields))
            done = json.loads(file.metadata()["done"])
            self.done = Training(**done | {"curve": [Point(*point) for point in done["curve"]]})
        self.learner.rate = self.done.rate


@contextmanager
def _one_thread() -> Iterator[None]:
    """PyTorch's idle threads spin for a while, on the cores that MuJoCo needs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
