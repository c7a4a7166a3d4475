"""What pi and RT-2 share: a vision-language model that may write a subtask, then acts, and still answers questions."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from deft.errors import require
from deft.models.model import Answer, Job, Model, Query, Run
from deft.nn.decoder import DecoderConfig
from deft.nn.tokens import PADDING, fit_tokenizer, pad_ids
from deft.nn.tower import TowerConfig
from deft.nn.vlm import Seen, Template, VLMConfig
from deft.nn.writing import Spelling, free_text, write
from deft.robot.images import SquareRule
from deft.robot.window import Samples

BUCKET = 64  # tokens of a prompt, on a GPU
MAX_SUBTASK = 24  # tokens
MAX_ANSWER = 64
NEW_WORDS = 768  # in a tokenizer that is fitted to the data; ids 766 and 767 open and close a text
FILLER = r"^\W*((no|nope|wait|stop|oops|ok|okay|actually|sorry)\s*[,.!]\s*|(please|now|can you|could you)\s+)*|(\W*\b(instead|please|first|now))*\W*$"  # noqa: E501

TINY = VLMConfig(
    TowerConfig(width=64, depth=1, heads=2, mlp_width=128, patch=8, position_grid=8, merge=1, form="paligemma"),
    DecoderConfig(width=64, depth=3, heads=2, kv_heads=1, head_width=32, mlp_width=128, activation="geglu"),
    NEW_WORDS,
    Template(before_prompt=(NEW_WORDS - 2,), end=NEW_WORDS - 1),
    causal=False,
)
TINY_PICTURES = SquareRule(64, fill=0)


class Exchange(NamedTuple):
    """Token ids, [B, T]. The prompt is padded on the left, and the answer on the right."""

    prompt: Tensor
    answer: Tensor | None


class Batch(NamedTuple):
    """Moments of a robot, or questions about pictures, which have only `text`."""

    images: list[Tensor]  # uint8 [B, 1, h, w, 3] for each camera
    text: Exchange | None
    acting: Exchange | None = None
    """Its answer is the actions, if they are learned as tokens."""
    state: Tensor | None = None  # [B, state width]
    action: Tensor | None = None  # [B, H, A]
    action_mask: Tensor | None = None  # bool [B, H, A]


@dataclass(frozen=True, eq=False)
class Talker(Model):
    """The config has `vlm` and `subtasks`, and the network a `backbone`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.robot.cameras, f"This model needs a camera, and {self.robot.name!r} has none.")
        size = self.config.vlm.vocabulary
        require(self.tokenizer.get_vocab_size() <= size, f"The tokenizer has more tokens than the model's {size}.")

    @property
    def writes_subtasks(self) -> bool:
        return self.config.subtasks

    @property
    def learns_from(self) -> str:
        return "questions"

    @abstractmethod
    def planning_prompt(self, instruction: str, state: np.ndarray) -> str: ...

    @abstractmethod
    def acting_prompt(self, instruction: str, subtask: str | None, state: np.ndarray) -> str: ...

    @abstractmethod
    def decide(self, run: Run, seen: Seen, prompt: Tensor, query: Query) -> Answer: ...

    @property
    @abstractmethod
    def spelling(self) -> Spelling | None:
        """If actions are written token by token."""

    @abstractmethod
    def from_tokens(self, rows: Sequence[Sequence[int]]) -> Answer: ...

    @abstractmethod
    def action_tokens(self, samples: Samples) -> Sequence[Sequence[int]] | None: ...

    @abstractmethod
    def acting_losses(self, seen: Seen, batch: Batch, draws: Any, over: Tensor) -> dict[str, Tensor]:
        """`over` counts the numbers of the actions, and their tokens."""

    def look(self, run: Run, job: Job) -> Seen:
        return run(self.network.backbone.look, job.images)

    def act(self, run: Run, job: Job) -> Answer:
        seen, prompt, subtasks = self.prepare(run, job)
        return self.decide(run, seen, prompt, job.query)._replace(subtasks=subtasks)

    def prepare(self, run: Run, job: Job) -> tuple[Seen, Tensor, list[str] | None]:
        """What `decide` goes by: the pictures, and the acting prompt. Also the subtasks in it."""
        seen, states, room = self.look(run, job), job.query.state.numpy(), self._room(job)
        subtasks: list[Any] = [given and as_command(given) for given in job.subtasks]
        if self.writes_subtasks and not all(subtasks):
            prompts = list(map(self.planning_prompt, job.instructions, states))
            written = self._write(run, seen, self._prompts(prompts, room), MAX_SUBTASK)
            subtasks = [given or self._shortened(own) for given, own in zip(subtasks, written, strict=True)]
        prompts = list(map(self.acting_prompt, job.instructions, subtasks, states))
        return seen, self._prompts(prompts, room), subtasks if self.writes_subtasks else None

    def answer(self, run: Run, images: Tensor, questions: Sequence[str]) -> list[str]:  # uint8 [B, 1, h, w, 3]
        seen = run(self.network.backbone.look, [images])
        return self._write(run, seen, self._prompts(list(map(self.question_prompt, questions)), 1), MAX_ANSWER)

    def question_prompt(self, question: str) -> str:
        return question

    def batch(self, samples: Samples, jitter: np.ndarray | float = 0) -> Batch:
        state, tokens = self.state(samples.state, jitter), self.action_tokens(samples)
        subtasks: Sequence[str | None] = samples.subtasks or [None] * len(state)
        prompts = list(map(self.acting_prompt, samples.instructions, subtasks, state.numpy()))
        acting = Exchange(self._prompts(prompts), None if tokens is None else pad_ids(tokens, left=False))
        planning = self._exchange(*self.plans(samples, state.numpy())) if self.writes_subtasks else None
        return Batch(self.pictures(samples), planning, acting, state, *self.targets(samples))

    def plans(self, samples: Samples, states: np.ndarray) -> tuple[list[str], list[list[int]]]:
        """The prompts for subtasks, and their answers."""
        prompts = list(map(self.planning_prompt, samples.instructions, states))
        return prompts, list(map(self._answer_tokens, samples.subtasks))

    def question_batch(self, images: np.ndarray, questions: Sequence[str], answers: Sequence[str]) -> Batch:
        """`images` are uint8 [B, h, w, 3]."""
        prompts, tokens = list(map(self.question_prompt, questions)), list(map(self._answer_tokens, answers))
        return Batch([torch.from_numpy(images)[:, None]], self._exchange(prompts, tokens))

    def divisors(self, batch: Batch, draws: Any) -> Tensor:
        answers = (None if exchange is None else exchange.answer for exchange in (batch.acting, batch.text))
        masks = batch.action_mask, *(None if answer is None else answer != PADDING for answer in answers)
        return torch.tensor([0.0 if mask is None else float(mask.sum()) for mask in masks])

    def losses(self, batch: Batch, draws: Any, over: Tensor) -> dict[str, Tensor]:
        vlm = self.network.backbone
        seen = vlm.look(batch.images)
        terms = self.acting_losses(seen, batch, draws, over[:2]) if batch.acting else {}
        if batch.text:
            text = vlm.surprise(vlm.read(seen, *batch.text).hidden, batch.text.answer) / over[2]
            terms |= {"loss": text + terms.get("loss", 0), "text": text}
        return terms

    def _prompts(self, texts: Sequence[str], room: int = 0) -> Tensor:
        """On a GPU, with `room` for that many tokens at least."""
        template = self.config.vlm.template
        rows = [[*template.before_prompt, *self.tokenize(text), *template.after_prompt] for text in texts]
        return pad_ids(rows, BUCKET, room) if room and self.is_on_gpu else pad_ids(rows)

    def _room(self, job: Job) -> int:
        """For the longest state and subtask, so that no prompt of an episode needs a new graph."""
        if not self.is_on_gpu:
            return 0
        widest, subtask = np.ones(job.query.state.shape[1]), "x" if self.writes_subtasks else None
        prompts = [self.acting_prompt(text, own, widest) for text in job.instructions for own in (None, subtask)]
        return self._prompts(prompts).shape[1] + MAX_SUBTASK * self.writes_subtasks

    def _shortened(self, subtask: str) -> str:
        """Garbled text can take more tokens to read than it took to write."""
        while len(self.tokenize(f" {subtask}")) > MAX_SUBTASK:
            subtask = subtask[:-1]
        return subtask

    def _answer_tokens(self, text: str) -> list[int]:
        return self.tokenize(self.config.vlm.template.lead + text)

    def _exchange(self, prompts: Sequence[str], answers: Sequence[list[int]]) -> Exchange:
        ended = [[*answer, self.config.vlm.template.end] for answer in answers]
        return Exchange(self._prompts(prompts), pad_ids(ended, left=False))

    def _write(self, run: Run, seen: Seen, prompts: Tensor, most: int) -> list[str]:
        config = self.config.vlm
        rows = write(run, self.network.backbone, seen, prompts, free_text(config.vocabulary, config.template.end), most)
        return [self.tokenizer.decode([i for i in row if i != config.template.end]).strip() for row in rows]


def as_command(correction: str) -> str:
    """ "No, pick up the blue block instead!" becomes "pick up the blue block", as subtasks are written."""
    command = re.sub(FILLER, "", " ".join(correction.split()), flags=re.IGNORECASE)
    return command[:1].lower() + command[1:] or correction


def new_tokenizer(texts: Sequence[str]) -> Tokenizer:
    return fit_tokenizer([f" {text}" for text in texts], NEW_WORDS - 2, numbers=256)


def number_tokens(tokenizer: Tokenizer) -> list[int] | None:
    """The ids of the integers below 256, if each has one."""
    rows = [tokenizer.encode(f" {number}").ids for number in range(256)]
    return [row[0] for row in rows] if all(len(row) == 1 for row in rows) else None
