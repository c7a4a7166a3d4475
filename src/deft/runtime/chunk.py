"""A policy's answer, and how it carries into the next one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from deft.errors import require
from deft.models.model import Answer, Model, pad_to
from deft.nn.flow import Leftover, guidance_weights
from deft.robot.limits import enforce
from deft.robot.scaling import Signals

RTC_KINDS = ("guided", "trained")


@dataclass(frozen=True, eq=False)
class Chunk(Mapping[str, np.ndarray]):
    """Maps each action group to float32 [H, d], in the robot's units. Row 0 is for the step that was observed."""

    actions: dict[str, np.ndarray]
    physics: dict[str, np.ndarray]
    """The force and touch that the policy expects after each action, if it predicts them."""
    scaled: dict[str, np.ndarray]
    """The network's own output, unclipped and padded, with the keys and shapes of `noise`."""
    subtask: str | None = None
    """What these actions are for, if the policy writes subtasks."""
    finished: bool | None = None
    """Whether the policy thinks that this chunk ends the task, if it says so."""
    spatial: dict[str, np.ndarray] = field(default_factory=dict)
    """A 3D policy's `keyposes` [K, hands, 3] in the world, with its `point_flow` or its `views` and `heatmaps`."""

    def __getitem__(self, group: str) -> np.ndarray:
        return self.actions[group]

    def __iter__(self) -> Iterator[str]:
        return iter(self.actions)

    def __len__(self) -> int:
        return len(self.actions)

    def __repr__(self) -> str:
        return f"Chunk({ {name: list(rows.shape) for name, rows in self.actions.items()} })"


def decode(model: Model, answer: Answer, state: Signals, has_physics: bool) -> Chunk:
    scaled = dict(zip(model.config.noise_shapes, (flow[0].numpy() for flow in answer.flows), strict=True))
    require(
        all(np.isfinite(x).all() for x in scaled.values()),
        "The network gave NaN or infinity, so there is no action. Its weights are damaged, or an input is absurd.",
    )
    actions = model.actions(scaled["action"][: model.config.window.horizon], state)
    for group in model.robot.action:
        # A state of the same name may be in other units. Only one that the targets were learned against is trusted.
        actions[group.name] = enforce(
            group, actions[group.name], state[group.relative_to] if group.relative_to else None
        )
    require(all(np.isfinite(x).all() for x in actions.values()), "An action is NaN or infinite, so none is returned.")
    physics = model.scaling.decode_physics(scaled["physics"]) if has_physics and "physics" in scaled else {}
    finished = None if answer.finished is None else bool(answer.finished)
    spatial = {name: x[0].cpu().numpy() for name, x in (answer.spatial or {}).items()}
    return Chunk(actions, physics, scaled, answer.subtasks[0] if answer.subtasks else None, finished, spatial)


@dataclass(frozen=True)
class Chunking:
    """Real-Time Chunking: the next chunk is made to continue the actions that run while it is being worked out."""

    model: Model
    kind: str
    reanchor: bool

    @property
    def max_delay(self) -> int:
        flow = self.model.flow
        return 0 if not flow else flow.trained_delay if self.kind == "trained" else self.model.config.window.horizon - 1

    def leftover(self, last: Chunk | None, state: Signals, delay: int, executed: int) -> Leftover:
        shape, horizon = self.model.config.noise_shapes["action"], self.model.config.window.horizon
        require(self.model.flow or not delay, "Real-Time Chunking needs a flow policy, which this is not. Use delay=0.")
        require(
            delay <= self.max_delay,
            f'The policy was trained for delays up to {self.max_delay}, not {delay}. Use session(rtc="guided").',
        )
        actions, frozen, weights = np.zeros(shape, np.float32), np.zeros(shape[0], bool), np.zeros(shape[0], np.float32)
        left = horizon - executed
        if delay and last and left > 0:
            actions[:left] = self._remaining(last, state, executed)[:left]
            if self.kind == "trained":
                frozen[: min(delay, left)] = True
            weights[:] = guidance_weights(shape[0], min(delay, left), left)
        pulled = torch.from_numpy(weights)[None] if delay and self.kind == "guided" else None
        return Leftover(torch.from_numpy(actions)[None], torch.from_numpy(frozen)[None], pulled)

    def as_chunk(self, prefix: Signals, state: Signals) -> Chunk:
        """Committed actions [delay, d], as the end of a last chunk."""
        config = self.model.config
        rows = {name: np.resize(x, (config.window.horizon, x.shape[1])) for name, x in prefix.items()}
        scaled = pad_to(self.model.scaling.encode_action(rows, state, clip=False), *config.noise_shapes["action"])
        back = config.window.horizon - len(next(iter(prefix.values())))
        return Chunk(
            {name: np.roll(x, back, 0) for name, x in rows.items()}, {}, {"action": scaled.roll(back, 0).numpy()}
        )

    def _remaining(self, last: Chunk, state: Signals, executed: int) -> np.ndarray:  # -> [H, A]
        """Offsets in the last chunk were from the state back then. Taken as they are, the arm would jump."""
        scaled = np.roll(last.scaled["action"], -executed, 0)
        groups = self.model.robot.action
        if not self.reanchor or not any(group.relative_to for group in groups):
            return scaled
        targets = {name: np.roll(rows, -executed, 0) for name, rows in last.items()}
        again = self.model.scaling.encode_action(targets, state, clip=False)
        is_relative = np.repeat(
            [bool(group.relative_to) for group in groups], list(self.model.scaling.action_widths.values())
        )
        return np.where(pad_to(is_relative, scaled.shape[1]).numpy(), pad_to(again, *scaled.shape).numpy(), scaled)
