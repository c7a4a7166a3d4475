"""Between a robot's named groups in its own units and the scaled vectors that a model sees."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deft.errors import require
from deft.robot.poses import from_learned, to_learned
from deft.robot.robot import POSE_WIDTHS, ActionGroup, Robot, widths

Signals = Mapping[str, np.ndarray]
FITTED = (0, 0.01, 0.99, 1)
MAX_FITTED = 4.0  # no training value is scaled beyond this


@dataclass(frozen=True, eq=False)
class Scale:
    """`(x - center) / spread`. Arrays are [d], or [H, d] where each step of a chunk has its own."""

    center: np.ndarray
    spread: np.ndarray
    """Zero marks a constant: it scales to 0 and comes back as `center`."""
    low: np.ndarray
    high: np.ndarray
    """Limits, in scaled units."""
    clip_encoded: bool = True
    clip_decoded: bool = True

    @staticmethod
    def between(low: np.ndarray, high: np.ndarray, clip: bool = True) -> "Scale":
        """Map `low`..`high` to -1..1."""
        spread = np.where(np.isclose(high, low), 0, (high - low) / 2)
        return Scale((low + high) / 2, spread, -np.ones_like(low), np.ones_like(low), clip)

    @staticmethod
    def fit(quantiles: np.ndarray) -> "Scale":  # [4, ..., d], at the shares in `FITTED`
        """Map the 1st..99th percentile to -1..1, and keep everything that was demonstrated within reach.

        Clipping at the percentiles would cut off the ends of each motion, and freeze a gripper that rarely closes.
        """
        least, low, high, most = quantiles
        center = (low + high) / 2
        spread = np.maximum((high - low) / 2, np.maximum(most - center, center - least) / MAX_FITTED)
        spread = np.where(np.isclose(most, least, atol=1e-6), 0, spread)
        divisor = np.where(spread == 0, np.inf, spread)
        return Scale(center, spread, (least - center) / divisor, (most - center) / divisor)

    def encode(self, x: np.ndarray, clip: bool = True) -> np.ndarray:
        y = (x - self.center) / np.where(self.spread == 0, np.inf, self.spread)
        return y.clip(self.low, self.high) if clip and self.clip_encoded else y

    def decode(self, y: np.ndarray) -> np.ndarray:
        return (y.clip(self.low, self.high) if self.clip_decoded else y) * self.spread + self.center

    def to_json(self) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Scale":
        center, spread, low, high = (np.array(content[name], float) for name in ("center", "spread", "low", "high"))
        return Scale(center, spread, low, high, content["clip_encoded"], content["clip_decoded"])


@dataclass(frozen=True, eq=False)
class Scaling:
    """A robot with its statistics. Training, evaluation and serving all go through these methods."""

    robot: Robot
    state: dict[str, Scale]
    action: dict[str, Scale]
    physics: dict[str, Scale] = field(default_factory=dict)
    angles: tuple[str, ...] = ()
    """State groups given to the model as sines and cosines."""
    limits: dict[str, np.ndarray] = field(default_factory=dict)
    """[2, d]: the least and most that was demonstrated of a relative group, which offsets alone would not respect."""
    six_d: tuple[str, ...] = ()
    """Poses whose rotation is learned as six numbers. Every shorter form jumps somewhere, which a network cannot."""

    def __post_init__(self) -> None:
        robot = self.robot
        for kind, sizes in (
            ("state", widths(robot.state)),
            ("action", self.action_widths),
            ("physics", widths(robot.physics)),
        ):
            for group, width in sizes.items():
                scale, name = getattr(self, kind).get(group), f"{kind} {group!r} of {robot.name!r}"
                require(scale, f"There are no statistics for {name}.")
                arrays = scale.center, scale.spread, scale.low, scale.high
                require(
                    all(array.shape[-1:] == (width,) and np.isfinite(array).all() for array in arrays),
                    f"The statistics for {name} should be {width} finite numbers each.",
                )

    @property
    def state_width(self) -> int:
        return sum(group.width * (2 if group.name in self.angles else 1) for group in self.robot.state)

    @property
    def action_widths(self) -> dict[str, int]:
        """As they are learned."""
        return widths(self.robot.action) | dict.fromkeys(self.six_d, POSE_WIDTHS["rot6d"])

    @property
    def action_width(self) -> int:
        return sum(self.action_widths.values())

    def encode_state(self, state: Signals) -> np.ndarray:  # [..., d] each -> [..., state_width]
        parts = []
        for group in self.robot.state:
            x = state[group.name]
            parts += [np.sin(x), np.cos(x)] if group.name in self.angles else [self.state[group.name].encode(x)]
        return _join(parts)

    def encode_physics(self, physics: Signals) -> np.ndarray:  # [..., d] each -> [..., P]
        return _join([self.physics[group.name].encode(physics[group.name]) for group in self.robot.physics])

    def decode_physics(self, scaled: np.ndarray) -> dict[str, np.ndarray]:
        parts = split(scaled, widths(self.robot.physics))
        return {name: self.physics[name].decode(part).astype(np.float32) for name, part in parts.items()}

    def encode_action(self, action: Signals, state: Signals, clip: bool = True) -> np.ndarray:
        """`action` [..., H, d] each, planned at `state` [..., d] each -> [..., H, action_width]."""
        parts = []
        for group in self.robot.action:
            x = to_learned(group, action[group.name], _origin(group, state), group.name in self.six_d)
            parts.append(self.action[group.name].encode(x, clip))
        return _join(parts)

    def decode_action(self, scaled: np.ndarray, state: Signals) -> dict[str, np.ndarray]:
        """The inverse of `encode_action`. Padding columns are dropped."""
        action = split(scaled, self.action_widths)
        for group in self.robot.action:
            x = self.action[group.name].decode(action[group.name])
            x = from_learned(group, x, _origin(group, state), group.name in self.six_d)
            if group.name in self.limits:
                x = x.clip(*self.limits[group.name])
            action[group.name] = x.astype(np.float32)
        return action

    def statistics(self) -> dict[str, Any]:
        scales = {"state": self.state, "action": self.action, "physics": self.physics}
        content = {kind: {name: scale.to_json() for name, scale in groups.items()} for kind, groups in scales.items()}
        limits = {name: pair.tolist() for name, pair in self.limits.items()}
        return content | {"angles": list(self.angles), "limits": limits, "six_d": list(self.six_d)}

    @staticmethod
    def from_statistics(robot: Robot, content: dict[str, Any]) -> "Scaling":
        state, action, physics = (
            {name: Scale.from_json(scale) for name, scale in content[kind].items()}
            for kind in ("state", "action", "physics")
        )
        limits = {name: np.array(pair, float) for name, pair in content["limits"].items()}
        return Scaling(robot, state, action, physics, tuple(content["angles"]), limits, tuple(content["six_d"]))


def _join(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts, -1, dtype=np.float32)


def split(joined: np.ndarray, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    return dict(zip(sizes, np.split(joined, np.cumsum(list(sizes.values())), -1)[:-1], strict=True))


def _origin(group: ActionGroup, state: Signals) -> np.ndarray | None:
    return state[group.relative_to][..., None, :] if group.relative_to else None
