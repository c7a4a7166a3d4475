"""The actor and the critics. Each treats left and right alike, which halves what there is to learn."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.standup.environment import FINAL_BOUND
from deft.standup.scene import Scene
from deft.standup.senses import ANGLES_FROM, FRAMES, Insight, Mirror, frame_mirror, joint_mirror, per_number

SPRING_SECONDS = 0.05  # a stiffness of kd over this cannot ring, even with the action's delay
PAST_EMPHASIS = 0.2
Layers = list[tuple[Tensor, Tensor]]


class MirroredLinear(nn.Linear):
    """The mirror image of its input gives the mirror image of its output."""

    order: Tensor
    signs: Tensor

    def __init__(self, inputs: Mirror, outputs: Mirror, gain: float) -> None:
        super().__init__(len(inputs.order) + 1, len(outputs.order), bias=False)  # the last column is the bias
        inputs = Mirror.of(inputs, np.ones(1))
        order = outputs.order[:, None] * self.in_features + inputs.order
        self.register_buffer("order", torch.tensor(order), persistent=False)
        self.register_buffer("signs", torch.tensor(np.outer(outputs.signs, inputs.signs)).float(), persistent=False)
        nn.init.normal_(self.weight, std=gain * math.sqrt(2 / self.in_features))

    def plain(self) -> tuple[Tensor, Tensor]:
        weight = torch.addcmul(self.weight, self.signs, self.weight.take(self.order)) / 2
        return weight[:, :-1], weight[:, -1]


class MirroredMLP(nn.ModuleList):
    def __init__(self, inputs: Mirror, widths: Sequence[int], outputs: Mirror) -> None:
        *hidden, last = itertools.pairwise([inputs, *(Mirror.pair(np.ones(width // 2)) for width in widths), outputs])
        super().__init__([*(MirroredLinear(*sides, 1.4) for sides in hidden), MirroredLinear(*last, 0.05)])

    def plain(self) -> Layers:
        return [layer.plain() for layer in self]  # type: ignore[operator]


def run(layers: Layers, x: Tensor, is_rough: bool = False) -> list[Tensor]:
    """Each layer's output. `is_rough` has the hidden ones work in bfloat16."""
    outputs = [x]
    with torch.autocast(x.device.type, torch.bfloat16, enabled=is_rough):
        for layer in layers[:-1]:
            outputs.append(F.elu(F.linear(outputs[-1], *layer)))
    return [*outputs[1:], F.linear(outputs[-1].float(), *layers[-1])]


class Actor(nn.Module):
    """Its action is `tanh(drive * FINAL_BOUND / bound)`, so a smaller bound lowers the torque's limit and not its gain.

    The motors have no spring of their own. The drive includes one toward standing, as it is slow to learn.
    """

    pose: Tensor
    spring: Tensor
    emphasis: Tensor
    basis: Tensor

    def __init__(self, scene: Scene, widths: Sequence[int]) -> None:
        super().__init__()
        joints, pose = joint_mirror(scene), scene.pose("target")
        spring = scene.values("kd") / SPRING_SECONDS / (scene.values("kp") * FINAL_BOUND)
        frame, count = frame_mirror(joints), len(pose)
        self.layers = MirroredMLP(Mirror.of(*[frame] * FRAMES), widths, joints)
        self.angles_from = (FRAMES - 1) * len(frame.order) + ANGLES_FROM
        emphasis = np.outer([PAST_EMPHASIS] * (FRAMES - 1) + [1], per_number("emphasis", count)).ravel()
        # Noise is drawn apart for motions that are their own mirror image, and for those that it reverses.
        units, side = np.eye(count), np.where(np.arange(count) <= joints.order, 1, -1)[:, None]
        basis = units + side * units[joints.order] * joints.signs[:, None] * (joints.order != np.arange(count))[:, None]
        basis /= np.linalg.norm(basis, axis=1, keepdims=True)
        is_even = (basis * basis[:, joints.order] * joints.signs).sum(1) > 0
        self.log_deviation = nn.Parameter(torch.tensor(np.where(is_even, 1.0, 0.5)).log().float())
        for name, value in (("pose", pose), ("spring", spring), ("emphasis", emphasis), ("basis", basis)):
            self.register_buffer(name, torch.as_tensor(value).float(), persistent=False)

    def plain(self) -> Layers:
        (weight, bias), *others = self.layers.plain()
        return [(weight * self.emphasis, bias), *others]

    def drive(self, layers: Layers, history: Tensor, is_rough: bool = False) -> Tensor:  # [N, frames * frame] -> [N, J]
        return self.think(layers, history, is_rough)[0]

    def think(self, layers: Layers, history: Tensor, is_rough: bool) -> tuple[Tensor, Tensor]:
        """The drive, and the first layer's output."""
        first, *_, drive = run(layers, history, is_rough)
        angles = history[:, self.angles_from : self.angles_from + len(self.pose)]
        return drive + self.spring * (self.pose - angles), first

    def forward(self, history: Tensor) -> Tensor:
        """At the final bound, with no noise."""
        return self.drive(self.plain(), history).tanh()

    def explore(self, drive: Tensor, noise: Tensor) -> Tensor:
        return drive + (noise * self.log_deviation.exp()) @ self.basis

    def log_probability(self, drive: Tensor, taken: Tensor) -> Tensor:
        """Up to a constant."""
        noise = (taken - drive) @ self.basis.T / self.log_deviation.exp()
        return -noise.square().sum(1) / 2 - self.log_deviation.sum()


def squash(drive: Tensor, bound: Tensor) -> Tensor:
    return (drive * (FINAL_BOUND / bound[:, None])).tanh()


class Critics(nn.ModuleList):
    def __init__(self, joints: Mirror, widths: Sequence[int], count: int) -> None:
        inputs = Mirror.of(frame_mirror(joints), Insight.MIRROR)
        super().__init__(MirroredMLP(inputs, widths, Mirror.of(np.ones(1))) for _ in range(count))

    def forward(self, x: Tensor, is_rough: bool = False) -> Tensor:  # -> [N, critics]
        x = x.bfloat16() if is_rough else x
        return torch.cat([run(critic.plain(), x, is_rough)[-1] for critic in self], 1)  # type: ignore[operator]
