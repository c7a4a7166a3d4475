"""PPI's inputs and losses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deft.assist.features import patch_features
from deft.models.model import Answer, Job, Run
from deft.models.ppi.diffusion import TRAINING_STEPS, add_noise
from deft.models.ppi.network import POSE, PPI, Scene
from deft.models.spatial import SpatialModel
from deft.nn.tokens import pad_ids
from deft.robot.depth import View
from deft.robot.poses import to_matrix, to_vector
from deft.robot.scaling import Signals
from deft.robot.window import Samples

LEAST_KEYFRAMES = 10
MISPLACED = 0.25  # the share of samples whose thing is somewhere else, as when a detector errs
BUCKET = 32  # tokens, on a GPU


class Batch(NamedTuple):
    images: list[Tensor]  # uint8 [B, 1, h, w, 3] for each camera
    views: View
    ids: Tensor
    state: Tensor
    tracks: Tensor  # [B, 1 + K, Q, 3]
    poses: Tensor  # [B, H + K, hands, 10]


class Draws(NamedTuple):
    step: Tensor  # [N]
    noise: Tensor  # [N, H + K, hands, 10]
    miss: Tensor  # [N, 3]: mostly zero


@dataclass(frozen=True, eq=False)
class PPIModel(SpatialModel):
    network: PPI

    @property
    def keyframes(self) -> tuple[int, int]:
        return self.config.keyframes, LEAST_KEYFRAMES

    @property
    def follows_thing(self) -> bool:
        return bool(self.config.queries)

    def state(self, state: Signals, jitter: np.ndarray | float = 0) -> Tensor:
        places = [self.config.workspace.to_cube(state[hand.state][..., :3]) for hand in self.hands]
        return torch.from_numpy(
            np.concatenate([self.scaling.encode_state(state) + jitter, *places], -1, dtype=np.float32)
        )

    def look(self, run: Run, job: Job) -> Scene:
        query, ids = job.query, self._ids(job.instructions, BUCKET if self.is_on_gpu else 1)
        points = torch.zeros(len(ids), 0, 3) if query.thing is None else query.thing
        return run(self.network.encode, job.images, self._maps(job.images), query.views, ids, query.state, points)

    def act(self, run: Run, job: Job) -> Answer:
        scene, box, thing = self.look(run, job), self.config.workspace, job.query.thing
        flows = run(self.network, scene, job.query.noise)
        shown = {"keyposes": flows[1].unflatten(2, (-1, POSE))[..., :3]} if self.config.has_keyposes else {}
        if thing is not None:
            shown["point_flow"] = torch.cat([thing[:, None].to(scene.flow.device), scene.flow], 1)
        return Answer(flows, spatial={name: box.in_world(x) for name, x in shown.items()})

    def actions(self, scaled: np.ndarray, state: Signals) -> dict[str, np.ndarray]:
        found, box = {}, self.config.workspace
        for hand, pose in zip(self.hands, np.split(scaled, len(self.hands), -1), strict=True):
            at = box.to_world(pose[..., :3]).clip(box.low, box.high)
            whole = np.concatenate([at, pose[..., 3:9]], -1)
            found[hand.pose.name] = hand.vector(to_matrix(whole, "rot6d")) if hand.pose.rotation else at
            found[hand.grip] = self.grip(hand).decode(pose[..., 9:]).astype(np.float32)
        return {group.name: found[group.name] for group in self.robot.action}

    def batch(self, samples: Samples, jitter: np.ndarray | float = 0) -> Batch:
        config, count = self.config, len(samples.instructions)
        poses = [self._poses(x) for x in (samples.action, samples.keyposes)][: 1 + config.has_keyposes]
        tracks = np.zeros((count, 1 + config.keyframes, 0, 3)) if samples.tracks is None else samples.tracks
        return Batch(
            self.pictures(samples),
            self.views(samples.views),
            self._ids(samples.instructions),
            self.state(samples.state, jitter),
            torch.from_numpy(config.workspace.to_cube(tracks)),
            torch.from_numpy(np.concatenate(poses, 1, dtype=np.float32)),
        )

    def draw(self, count: int, random: np.random.Generator) -> Draws:
        rows = sum(shape[0] for shape in self.config.noise_shapes.values())
        noise = random.standard_normal((count, rows, len(self.hands), POSE), np.float32)
        miss = random.uniform(-1, 1, (count, 3)) * (1, 1, 0.3) * (random.random((count, 1)) < MISPLACED)
        return Draws(*map(torch.from_numpy, (random.integers(TRAINING_STEPS, size=count), noise, np.float32(miss))))

    def divisors(self, batch: Batch, draws: Draws) -> Tensor:
        return torch.tensor([float(len(batch.state))])

    def losses(self, batch: Batch, draws: Draws, over: Tensor) -> dict[str, Tensor]:
        """Mean absolute errors, with the paper's weights. A sample's draws share its scene."""
        config, network, repeats = self.config, self.network, len(draws.step) // len(batch.state)
        miss = draws.miss[::repeats]
        queries = batch.tracks[:, 0] + miss[:, None]
        scene = network.encode(batch.images, self._maps(batch.images), batch.views, batch.ids, batch.state, queries)
        each, clean = tree_map_only(Tensor, lambda x: x.repeat_interleave(repeats, 0), (scene, batch.poses))
        found = network.predict(each, add_noise(clean, draws.noise, draws.step), draws.step)
        wanted = clean if config.predicts == "data" else torch.cat([draws.noise[..., :9], clean[..., 9:]], -1)
        at, turn, grip = (x.mean(-1) for x in (found - wanted).abs().split([3, 6, 1], -1))
        errors = (30 * at + 10 * config.rotates * turn + 30 * grip).sum(2).unflatten(0, (-1, repeats)).mean(1)
        parts = errors.split([shape[0] for shape in config.noise_shapes.values()], 1)
        terms = {name: part.mean(1) for name, part in zip(config.noise_shapes, parts, strict=True)}
        if config.queries:
            terms["flow"] = config.flow_weight * (scene.flow - batch.tracks[:, 1:]).abs().mean((1, 2, 3)) * ~miss.any(1)
        return {name: x / over[0] for name, x in (terms | {"loss": torch.stack([*terms.values()]).sum(0)}).items()}

    def _poses(self, action: Mapping[str, np.ndarray]) -> np.ndarray:  # [B, T, d] each -> [B, T, hands, 10]
        found = []
        for hand in self.hands:
            at, turn = np.split(to_vector(hand.matrix(action[hand.pose.name]), "rot6d"), [3], -1)
            grip = self.grip(hand).encode(action[hand.grip])
            found.append(np.concatenate([self.config.workspace.to_cube(at), turn, grip], -1))
        return np.stack(found, -2)

    def _maps(self, images: list[Tensor]) -> Tensor | None:
        if not self.config.encoder:
            return None
        pictures = torch.cat(images, 1)
        return patch_features(self.config.encoder, pictures.flatten(0, 1), self.config.grid).unflatten(
            0, pictures.shape[:2]
        )

    def _ids(self, texts: Sequence[str], bucket: int = 1) -> Tensor:
        return pad_ids(list(map(self.tokenize, texts)), bucket, least=1)
