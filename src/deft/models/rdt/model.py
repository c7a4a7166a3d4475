"""RDT's inputs: a robot in the 128 slots, its control frequency, and conditions that training hides at random."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deft.assist.text import encode_text
from deft.errors import require
from deft.models.model import Answer, Job, Model, Run
from deft.models.rdt.diffusion import TRAINING_STEPS, add_noise
from deft.models.rdt.network import RDT, Context
from deft.models.rdt.slots import SLOTS, action_poses, camera_order, slots_of, state_poses
from deft.nn.tokens import PADDING, pad_ids
from deft.robot.poses import swap_6d, to_six_d
from deft.robot.robot import widths
from deft.robot.scaling import Signals, split
from deft.robot.window import Samples

BUCKET = 64  # tokens, on a GPU


class Batch(NamedTuple):
    images: list[Tensor]  # uint8 [B, F, h, w, 3] for each camera
    text: tuple[Tensor, Tensor]  # for `RDT.read`: each distinct instruction once, then the empty one
    instruction: Tensor  # [B]: rows of `text`
    state: Tensor  # [B, 128]
    action: Tensor  # [B, H, 128]
    action_valid: Tensor  # bool [B, H]


class Draws(NamedTuple):
    step: Tensor  # [N]
    noise: Tensor  # [N, H, 128]
    kept: Tensor  # bool [N, 4 + pictures]: instruction, frequency, state, its mask, and each picture


@dataclass(frozen=True, eq=False)
class RDTModel(Model):
    network: RDT

    def __post_init__(self) -> None:
        require(self.robot.fps, f"RDT is told the control frequency, and {self.robot.name!r} has no fps.")
        require(self.robot.cameras, f"RDT needs a camera, and {self.robot.name!r} has none.")
        _ = self._order, self._masks  # refuse a robot that does not fit

    def state(self, state: Signals, jitter: np.ndarray | float = 0) -> Tensor:
        """`jitter` is in halves of the demonstrated range."""
        scales, poses, parts = self.scaling.state, state_poses(self.robot), []
        jitters = split(np.zeros(self.scaling.state_width) + jitter, widths(self.robot.state))
        for name, shaking in jitters.items():
            x = scales[name].encode(state[name]) + shaking * (scales[name].high - scales[name].low) / 2
            parts += [x[..., :3], swap_6d(to_six_d(state[name], poses[name]))[..., 3:]] if name in poses else [x]
        return _scatter(np.concatenate(parts, -1), self._state_slots)

    def targets(self, samples: Samples) -> tuple[Tensor, Tensor]:
        action = self._swapped(self.scaling.encode_action(samples.action, samples.state))
        return _scatter(action, self._action_slots), torch.from_numpy(samples.action_valid)

    def actions(self, scaled: np.ndarray, state: Signals) -> dict[str, np.ndarray]:
        return self.scaling.decode_action(self._swapped(scaled[..., self._action_slots]), state)

    def read(self, run: Run, instructions: Sequence[str]) -> Context:
        return run(self.network.read, *self._text(instructions, BUCKET if self.is_on_gpu else 1))

    def advance(self, run: Run, context: Context, images: list[Tensor]) -> Context:
        return run(self.network.advance, context, images, self._order)

    def look(self, run: Run, job: Job) -> Context:
        return self.advance(run, job.context, job.images)

    def act(self, run: Run, job: Job) -> Answer:
        return Answer([run(self.network.decide, self.look(run, job), *self._body(job.query.state), job.query.noise[0])])

    def batch(self, samples: Samples, jitter: np.ndarray | float = 0) -> Batch:
        distinct = {text: row for row, text in enumerate(dict.fromkeys(samples.instructions))}
        rows, state = torch.tensor([distinct[text] for text in samples.instructions]), self.state(samples.state, jitter)
        return Batch(self.pictures(samples), self._text([*distinct, ""], 1), rows, state, *self.targets(samples))

    def draw(self, count: int, random: np.random.Generator) -> Draws:
        config = self.config
        noise = random.standard_normal((count, config.horizon, SLOTS), np.float32)
        kept = random.random((count, 4 + config.frames * config.cameras)) >= config.condition_dropout
        return Draws(*map(torch.from_numpy, (random.integers(TRAINING_STEPS, size=count), noise, kept)))

    def divisors(self, batch: Batch, draws: Draws) -> Tensor:
        return batch.action_valid.sum()[None].float() * (len(self._action_slots) if self.config.mask_padding else SLOTS)

    def losses(self, batch: Batch, draws: Draws, over: Tensor) -> dict[str, Tensor]:
        """A sample's draws share its conditions, and the first says which are hidden."""
        network, repeats = self.network, len(draws.step) // len(batch.state)
        has_text, has_frequency, has_state, has_mask, has_pictures = draws.kept[::repeats].tensor_split([1, 2, 3, 4], 1)
        rows = batch.instruction.where(has_text[:, 0], len(batch.text[0]) - 1)
        context = tree_map_only(Tensor, lambda x: x.index_select(0, rows), network.read(*batch.text))
        pictures = network.advance(context, batch.images, self._order).seen.where(
            has_pictures[..., None, None], context.blank
        )
        state, mask, frequency = self._body(batch.state.where(has_state, self._middle.to(rows.device)), has_mask)
        condition = network.denoiser.condition(
            context.language, pictures.flatten(1, 2), state, mask, frequency * has_frequency[:, 0]
        )
        condition, clean = tree_map_only(Tensor, lambda x: x.repeat_interleave(repeats, 0), (condition, batch.action))
        counted = condition.mask if self.config.mask_padding else 1
        errors = (
            network.denoiser(condition, add_noise(clean, draws.noise * counted, draws.step), draws.step) - clean
        ).square()
        shares = ((errors * counted).sum(2).unflatten(0, (-1, repeats)).mean(1) * batch.action_valid).sum(1) / over[0]
        return {"loss": shares, "action": shares}

    def _body(self, state: Tensor, has_mask: Tensor | int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """The state beside its mask, [B, 256]; the actions' mask, [B, 1, 128]; and the frequency, [B]."""
        known, moved = (mask.to(state.device).expand_as(state) for mask in self._masks)
        return (
            torch.cat([state, known * has_mask], 1),
            moved[:, None],
            state.new_full(state.shape[:1], self.robot.fps or 0),
        )

    def _text(self, instructions: Sequence[str], bucket: int) -> tuple[Tensor, Tensor]:
        config, rows = self.config, [[*self.tokenize(f" {text}"), self.config.vocabulary - 1] for text in instructions]
        if config.text_encoder:
            device = self.network.denoiser.positions.device
            encoded = [encode_text(config.text_encoder, device, text) for text in instructions]
            rows = [[0] * len(x) for x in encoded]
        require(max(map(len, rows)) <= config.text_length, f"The instruction is over {config.text_length} tokens long.")
        ids = pad_ids(rows, bucket, left=False)[:, : config.text_length]
        if config.text_encoder:
            return torch.stack(
                [torch.nn.functional.pad(x, (0, 0, 0, ids.shape[1] - len(x))) for x in encoded]
            ), ids == 0
        return ids, ids != PADDING

    def _swapped(self, action: np.ndarray) -> np.ndarray:
        """RDT's 6D rotation is a matrix's first two columns, and ours its first two rows."""
        parts = split(action, self.scaling.action_widths).items()
        return np.concatenate([swap_6d(x) if name in self.scaling.six_d else x for name, x in parts], -1)

    @functools.cached_property
    def _order(self) -> tuple[int | None, ...]:
        return camera_order(self.robot, self.config.cameras)

    @functools.cached_property
    def _state_slots(self) -> list[int]:
        return slots_of(self.robot.state, state_poses(self.robot), self.robot.name)

    @functools.cached_property
    def _action_slots(self) -> list[int]:
        return slots_of(self.robot.action, action_poses(self.robot), self.robot.name)

    @functools.cached_property
    def _masks(self) -> list[Tensor]:
        return [_scatter(np.ones(len(slots)), slots) for slots in (self._state_slots, self._action_slots)]

    @functools.cached_property
    def _middle(self) -> Tensor:  # [128]
        """What a hidden state becomes: the middle of the demonstrated range, with no rotation."""
        poses = state_poses(self.robot)
        parts = (((s.low + s.high) / 2, name in poses) for name, s in self.scaling.state.items())
        return _scatter(
            np.concatenate([np.pad(x[:3], (0, 6)) if is_pose else x for x, is_pose in parts]), self._state_slots
        )


def _scatter(x: np.ndarray, slots: list[int]) -> Tensor:  # [..., len(slots)] -> [..., 128]
    spread = np.zeros((*x.shape[:-1], SLOTS), np.float32)
    spread[..., slots] = x
    return torch.from_numpy(spread)
