"""pi's prompts, its FAST and box tokens, and its losses."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deft.models.model import Answer, Job, Query, Run, pad_to
from deft.models.pi.network import Pi
from deft.models.talker import Batch, Talker
from deft.nn.flow import Field, FlowConfig
from deft.nn.vlm import Seen
from deft.nn.writing import Spelling, write
from deft.robot.window import Samples

MAX_FAST_TOKENS = 256  # what follows them is the highest frequencies
BOX_PLACES = 1024


class Draws(NamedTuple):
    t: Tensor  # [N]
    noise: Tensor  # [N, H, A]


@dataclass(frozen=True, eq=False)
class PiModel(Talker):
    network: Pi

    @property
    def flow(self) -> FlowConfig | None:
        return self.config.flow if self.config.expert else None

    def planning_prompt(self, instruction: str, state: np.ndarray, cue: str = "Subtask:") -> str:
        return self._task(instruction, state) + cue

    def acting_prompt(self, instruction: str, subtask: str | None, state: np.ndarray) -> str:
        """The second level is told the subtask alone."""
        has_cue = self.config.state == "text" and not self.config.opening
        return self._task(subtask or instruction, state) + "Action: " * has_cue

    def question_prompt(self, question: str) -> str:
        return f"{question}\n"

    def decide(self, run: Run, seen: Seen, prompt: Tensor, query: Query) -> Answer:
        if self.spelling:
            return self.from_tokens(write(run, self.network.backbone, seen, prompt, *self.spelling))
        return Answer(run(self.network.sample, seen, prompt, query))

    def field(self, run: Run, job: Job) -> tuple[Field, Answer]:
        seen, prompt, subtasks = self.prepare(run, job)
        condition = run(self.network.consider, seen, prompt, job.query.state)
        return lambda xs, t: [run(self.network.velocity, condition, xs[0], t)], Answer([], subtasks=subtasks)

    @functools.cached_property
    def spelling(self) -> Spelling | None:
        config, count = self.config, self.config.horizon * self.scaling.action_width
        if config.expert:
            return None
        ids = range(config.last_spare, config.last_spare - len(config.fast), -1)
        return Spelling(config.fast.grammar(count, ids), min(MAX_FAST_TOKENS, 2 * count), config.opening)

    def from_tokens(self, rows: Sequence[Sequence[int]]) -> Answer:
        config, width = self.config, self.scaling.action_width
        chunks = [config.fast.decode([config.last_spare - i for i in row], config.horizon, width, True) for row in rows]
        return Answer([pad_to(np.stack(chunks), config.action_width)])

    def action_tokens(self, samples: Samples) -> Sequence[Sequence[int]] | None:
        """A spectrum cannot leave steps out, so past an episode's end it holds those of a robot that stays."""
        config = self.config
        if not config.learns_fast:
            return None
        still = {g.name: samples.action[g.name] * samples.action_valid[..., None] for g in self.robot.action if g.delta}
        tokens = map(config.fast.encode, self.scaling.encode_action(samples.action | still, samples.state))
        return [[*config.opening, *(config.last_spare - k for k in row[:MAX_FAST_TOKENS])] for row in tokens]

    def plans(self, samples: Samples, states: np.ndarray) -> tuple[list[str], list[list[int]]]:
        """A box is written as PaliGemma writes one: top, left, bottom, right."""
        prompts, answers = super().plans(samples, states)
        for i, box in enumerate(samples.boxes):
            if box is not None:
                places = (box[[1, 0, 3, 2]] * BOX_PLACES).clip(0, BOX_PLACES - 1).astype(int)
                prompts[i] = self.planning_prompt(samples.instructions[i], states[i], "Box, subtask:")
                answers[i] = (self.config.last_spare - BOX_PLACES + 1 + places).tolist() + answers[i]
        return prompts, answers

    def draw(self, count: int, random: np.random.Generator) -> Draws:
        noise = random.standard_normal((count, *self.config.noise_shapes["action"]), np.float32)
        return Draws(self.config.flow.draw_times(count, random), torch.from_numpy(noise))

    def acting_losses(self, seen: Seen, batch: Batch, draws: Draws, over: Tensor) -> dict[str, Tensor]:
        assert batch.acting
        config, vlm, terms = self.config, self.network.backbone, {}
        reading = vlm.read(seen, *batch.acting)
        if batch.acting.answer is not None:
            terms["loss"] = terms["tokens"] = vlm.surprise(reading.hidden, batch.acting.answer) / over[1]
        if config.expert:
            assert batch.state is not None
            assert batch.action is not None
            errors = self.network.errors(reading, batch.state, batch.action, draws.noise, draws.t)
            action = (errors.unflatten(0, (len(seen.x), -1)).mean(1) * batch.action_mask).sum((1, 2)) / over[0]
            terms |= {"loss": config.flow_weight * action + terms.get("loss", 0), "action": action}
        return terms

    def _task(self, instruction: str, state: np.ndarray) -> str:
        text = instruction.strip().replace("_", " ").replace("\n", " ")
        if self.config.state != "text":
            return f"{text}\n"
        bins = np.floor(128 * (state[: self.scaling.state_width].astype(float) + 1)).clip(-1, 255).astype(int)
        return f"Task: {text}, State: {' '.join(map(str, bins.tolist()))};\n"
