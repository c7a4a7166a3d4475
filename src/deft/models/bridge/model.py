"""BridgeVLA's targets and losses, and the way from its keypose to a chunk of actions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy  # its parts load on first use, and every policy imports this file
import torch
from torch import Tensor
from torch.nn import functional as F

from deft.errors import require
from deft.models.bridge.network import BINS, ZOOM, Bridge, Look
from deft.models.bridge.views import gaussians, project
from deft.models.model import Answer, Job, Run
from deft.models.spatial import SpatialModel, colours
from deft.nn.tokens import pad_ids
from deft.robot.cloud import move_together
from deft.robot.depth import View
from deft.robot.images import SquareRule
from deft.robot.scaling import Signals
from deft.robot.window import Samples

SIGMA, BOX_SIGMA = 1.5, 2.0  # pixels
MISS = 0.1  # the most that training's second look is off the target, in the cube
UPRIGHT = math.cos(math.radians(1))
BUCKET = 32  # tokens, on a GPU


class Batch(NamedTuple):
    """Moments of a robot, or pictures with only their `heatmaps`."""

    images: list[Tensor]  # uint8 [B, 1, h, w, 3] for each camera
    prompt: Tensor
    views: View | None = None
    pose: Tensor | None = None  # [B, 4, 4], in the cube
    flags: Tensor | None = None  # [B, 2]
    heatmaps: Tensor | None = None  # [B, 1, S, S]


@dataclass(frozen=True, eq=False)
class BridgeModel(SpatialModel):
    network: Bridge

    def __post_init__(self) -> None:
        super().__post_init__()
        require(len(self.hands) == 1, f"BridgeVLA moves one hand, and {self.robot.name!r} has more. Try PPI.")

    @property
    def keyframes(self) -> tuple[int, int]:
        return 1, 0

    @property
    def learns_from(self) -> str:
        return "detections"

    def state(self, state: Signals, jitter: np.ndarray | float = 0) -> Tensor:
        """The network sees none."""
        return torch.zeros(*state[self.hands[0].state].shape[:-1], 0)

    def look(self, run: Run, job: Job) -> Any:
        blank = torch.zeros(len(job.instructions), 1, self.config.side, self.config.side, 3, dtype=torch.uint8)
        return run(self.network.backbone.look, [blank] * 3)

    def act(self, run: Run, job: Job) -> Answer:
        prompt = self._prompts(job.instructions, BUCKET if self.is_on_gpu else 1)
        keypose, shown = run(self.network, job.images, job.query.views, prompt)
        return Answer([keypose], spatial=shown)

    def actions(self, scaled: np.ndarray, state: Signals) -> dict[str, np.ndarray]:
        if scaled.ndim > 2:
            each = [self.actions(row, {name: x[i] for name, x in state.items()}) for i, row in enumerate(scaled)]
            return {name: np.stack([chunk[name] for chunk in each]) for name in each[0]}
        (hand,), config, (at, bins, (flag, is_direct)) = self.hands, self.config, np.split(scaled[0], [3, 6])
        goal, box = np.eye(4), config.workspace
        goal[:3, :3] = scipy.spatial.transform.Rotation.from_euler(
            "xyz", bins * (360 / BINS) - 180, degrees=True
        ).as_matrix()
        goal[:3, 3] = box.to_world(at).clip(box.low, box.high)
        poses, flags = config.driver.drive(hand, state, goal, flag > 0, is_direct > 0, config.horizon, self.robot.fps)
        found = {hand.pose.name: hand.vector(poses), hand.grip: self.grip(hand).decode(2.0 * flags[:, None] - 1)}
        return {group.name: found[group.name].astype(np.float32) for group in self.robot.action}

    def batch(self, samples: Samples, jitter: np.ndarray | float = 0) -> Batch:
        assert samples.is_direct is not None
        (hand,), next_ = self.hands, {name: x[:, 0] for name, x in samples.keyposes.items()}
        pose = hand.matrix(next_[hand.pose.name]).astype(np.float32)
        pose[:, :3, 3] = self.config.workspace.to_cube(pose[:, :3, 3])
        flags = np.stack([self.grip(hand).encode(next_[hand.grip])[:, 0] > 0, samples.is_direct], 1)
        given = self.pictures(samples), self._prompts(samples.instructions), self.views(samples.views)
        return Batch(*given, torch.from_numpy(pose), torch.from_numpy(flags).long())

    def question_batch(self, images: np.ndarray, questions: Sequence[str], answers: Sequence[Any]) -> Batch:
        """Phrases, each with the middles of its boxes."""
        side = self.config.side
        pictures = torch.from_numpy(np.stack(list(map(SquareRule(side).apply, images))))[:, None]
        maps = torch.stack([gaussians(torch.from_numpy(middles), side, BOX_SIGMA).mean(0) for middles in answers])
        return Batch([pictures], self._prompts(questions), heatmaps=maps[:, None])

    def draw(self, count: int, random: np.random.Generator) -> Tensor:  # [count, 7]: the shift, the miss, the turn
        return torch.from_numpy(random.uniform(-1, 1, (count, 7))).float()

    def divisors(self, batch: Batch, draws: Any) -> Tensor:
        return len(batch.prompt) * torch.tensor([batch.views is not None, batch.views is None], dtype=torch.float32)

    def losses(self, batch: Batch, draws: Tensor, over: Tensor) -> dict[str, Tensor]:
        network, config = self.network, self.config
        if batch.heatmaps is not None:
            surprise = _surprise(network.look(batch.images[0], batch.prompt), batch.heatmaps)
            return dict.fromkeys(("loss", "boxes"), surprise / over[1])
        assert batch.pose is not None
        assert batch.flags is not None
        shift, miss, turn = draws[:: len(draws) // len(batch.prompt)].split(3, 1)
        cloud, rgb = config.workspace.cloud(batch.views), colours(batch.images)
        cloud, pose = move_together(cloud, batch.pose, 2 * config.shift * shift, math.radians(config.turn) * turn[:, 0])
        at, offset = pose[:, :3, 3], ZOOM * MISS * miss
        pictures = torch.cat([network.draw(x, rgb) for x in (cloud, ZOOM * (cloud - at[:, None]) + offset[:, None])])
        both = network.look(pictures, batch.prompt.repeat(2, 1))
        coarse, fine = _surprise(both, gaussians(project(torch.cat([at, offset])), config.side, SIGMA)).chunk(2)
        bins = angle_bins(pose[:, :3, :3])
        angles, flags = network.read_out(both.features[len(at) :], offset, bins)
        terms = {
            "heatmaps": (coarse + fine) / 2,
            "flags": F.cross_entropy(flags.mT, batch.flags, reduction="none").sum(1),
        }
        if config.rotates:
            terms["angles"] = F.cross_entropy(angles.mT, bins, reduction="none").sum(1)
        return {name: x / over[0] for name, x in (terms | {"loss": torch.stack([*terms.values()]).sum(0)}).items()}

    def _prompts(self, texts: Sequence[str], bucket: int = 1) -> Tensor:
        template = self.config.vlm.template
        return pad_ids(
            [[*template.before_prompt, *self.tokenize(text), *template.after_prompt] for text in texts], bucket
        )


def angle_bins(turn: Tensor) -> Tensor:  # [B, 3, 3] -> [B, 3]
    """Of extrinsic x, y and z angles. Pointing straight up or down, x and z are one, and z is taken as 0."""
    sine = -turn[:, 2, 0]
    is_locked = sine.abs() > UPRIGHT
    x = torch.where(is_locked, (-turn[:, 1, 2]).atan2(turn[:, 1, 1]), turn[:, 2, 1].atan2(turn[:, 2, 2]))
    angles = torch.stack(
        [x, torch.where(is_locked, sine.sign(), sine).asin(), turn[:, 1, 0].atan2(turn[:, 0, 0]) * ~is_locked], 1
    )
    return ((angles / math.pi + 1) * (BINS / 2)).round().long() % BINS


def _surprise(look: Look, targets: Tensor) -> Tensor:  # -> [B]
    return -(targets.flatten(2) * look.logits.flatten(2).log_softmax(2)).sum(2).mean(1)
