"""What every family's model offers: a network with all that it needs to read a robot. Training and control share it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from deft.errors import require
from deft.models.advantage import POSITIVE
from deft.nn.flow import Field, FlowConfig, Leftover
from deft.robot.depth import View
from deft.robot.images import PictureRule
from deft.robot.robot import Robot
from deft.robot.scaling import Scaling, Signals
from deft.robot.window import Samples, Window

MAX_CHARACTERS = 4096
MAX_TOKENS = 512
Run = Callable[..., Any]
"""`run(function, *tensors)` calls a part of the network on its device: as a CUDA graph, or as training needs."""


class Config(Protocol):
    """A frozen dataclass of everything that fixes a network and its inputs."""

    @property
    def images(self) -> PictureRule: ...
    @property
    def window(self) -> Window: ...
    @property
    def state_width(self) -> int: ...
    @property
    def noise_shapes(self) -> dict[str, tuple[int, int]]:
        """Of what the network returns, starting with `action`; and of the noise that it starts from, if it does."""


class Query(NamedTuple):
    """One call's inputs, beside its context and images. Values are scaled and padded."""

    state: Tensor  # [B, state width]
    noise: list[Tensor]  # [B, H, A], then [B, H, P] if the physical signal is predicted
    leftover: Leftover
    physics: Tensor | None = None  # [B, L, P]
    has_physics: Tensor | None = None  # bool [B]
    earlier: Tensor | None = None  # [B, K - 1, M, D]: memory entries, oldest first
    is_present: Tensor | None = None  # bool [B, K - 1]: slots that the present entry fills, as an episode starts
    columns: Tensor | None = None  # [B, 1, A]: 0 on padding columns, if they are held at zero
    views: View | None = None  # [B, V, ...]
    thing: Tensor | None = None  # [B, Q, 3]: points on what the hands move, as the episode began


class Job(NamedTuple):
    context: Any
    """What `read` and `advance` have worked out so far."""
    images: list[Tensor]  # uint8 [B, F, h, w, 3] for each camera: the frames that the context lacks
    query: Query
    instructions: Sequence[str]
    subtasks: Sequence[str | None]
    """Where one is given, it stands in for the one that the policy would write."""

    @property
    def tensors(self) -> tuple[Any, list[Tensor], Query]:
        return self.context, self.images, self.query


class Answer(NamedTuple):
    flows: list[Tensor]  # float32, shaped as the noise
    entry: Tensor | None = None  # [B, M, D]: what memory should keep of this moment
    subtasks: Sequence[str] | None = None
    finished: Tensor | None = None  # bool [B]
    spatial: dict[str, Tensor] | None = None
    """A 3D policy's keyposes, and what led to them."""


@dataclass(frozen=True, eq=False)
class Model(ABC):
    network: Any
    tokenizer: Tokenizer
    scaling: Scaling
    slot: int = 0
    """Which of the network's robots this is, where each has layers of its own. A policy has only one."""
    knows_advantage: bool = False

    def __post_init__(self) -> None:
        for kind, width, room in (
            ("state", self.scaling.state_width, self.config.state_width),
            ("action", self.scaling.action_width, self.config.noise_shapes["action"][1]),
        ):
            problem = f"The {kind} of {self.robot.name!r} is {width} wide, and this model takes at most {room}."
            require(width <= room, problem)

    @property
    def config(self) -> Any:
        return self.network.config

    @property
    def robot(self) -> Robot:
        return self.scaling.robot

    @property
    def is_on_gpu(self) -> bool:
        """There, text is padded generously, because each length needs a graph."""
        return next(self.network.parameters()).is_cuda

    def tokenize(self, text: str) -> list[int]:
        require(len(text) <= MAX_CHARACTERS, f"The instruction is over {MAX_CHARACTERS} characters long.")
        ids = self.tokenizer.encode(text).ids
        require(len(ids) < MAX_TOKENS, f"The instruction is over the limit of {MAX_TOKENS} tokens.")
        return ids

    def state(self, state: Signals, jitter: np.ndarray | float = 0) -> Tensor:  # [..., d] each -> [..., state width]
        """`jitter` is added to the scaled state, in training."""
        return pad_to(self.scaling.encode_state(state) + np.float32(jitter), self.config.state_width)

    def pictures(self, samples: Samples) -> list[Tensor]:  # -> uint8 [B * K, F, h, w, 3] for each camera
        return [torch.from_numpy(samples.images[name]).flatten(0, 1) for name in self.robot.camera_names]

    def targets(self, samples: Samples) -> tuple[Tensor, Tensor]:  # -> [B, H, A], twice
        """The scaled actions, and a mask that is false on padding and past the episode's end."""
        action, shape = self.scaling.encode_action(samples.action, samples.state), self.config.noise_shapes["action"]
        return pad_to(action, *shape), pad_to(np.broadcast_to(samples.action_valid[..., None], action.shape), *shape)

    def actions(self, scaled: np.ndarray, state: Signals) -> dict[str, np.ndarray]:  # [..., H, A] -> [..., H, d] each
        return self.scaling.decode_action(scaled, state)

    # Acting

    def wording(self, instruction: str) -> str:
        """What the network is told."""
        return instruction + POSITIVE * self.knows_advantage

    def read(self, run: Run, instructions: Sequence[str]) -> Any:
        """The context: whatever depends on the instructions alone. The engine keeps it from call to call."""
        for instruction in instructions:
            self.tokenize(instruction)

    def advance(self, run: Run, context: Any, images: list[Tensor]) -> Any:
        """The context after a past frame. Only a model that sees several frames needs this."""
        raise NotImplementedError

    @abstractmethod
    def look(self, run: Run, job: Job) -> Any:
        """The vision tower's share of `act`."""

    @abstractmethod
    def act(self, run: Run, job: Job) -> Answer: ...

    # What only some families have

    @property
    def flow(self) -> FlowConfig | None:
        """Real-Time Chunking needs one."""
        return None

    def field(self, run: Run, job: Job) -> tuple[Field, Answer]:
        """A flow's velocity, for another solver than its own; and the rest of the answer."""
        raise NotImplementedError

    @property
    def writes_subtasks(self) -> bool:
        return False

    @property
    def needs_physics(self) -> bool:
        return False

    @property
    def follows_thing(self) -> bool:
        """Whether it finds a thing as an episode begins, and keeps its points."""
        return False

    @property
    def learns_from(self) -> str | None:
        """The recipe's setting for pictures without a robot, if its `question_batch` takes any."""
        return None

    def question_batch(self, images: np.ndarray, questions: Sequence[str], answers: Sequence[Any]) -> Any:
        raise NotImplementedError

    def columns(self) -> Tensor | None:  # -> [1, 1, A]
        """1 on the robot's own action columns, if the others are to be held at zero."""
        return None

    def physics(self, physics: Signals, count: int) -> tuple[Tensor | None, Tensor | None]:
        """[count, L, d] each, or none -> the scaled signal [count, L, P], and whether each row has it, if optional."""
        return None, None

    def blank_entry(self) -> Tensor | None:  # -> [1, M, D]
        """None without memory."""
        return None

    def entry(self, run: Run, context: Any, images: list[Tensor]) -> Tensor:  # -> [B, M, D]
        """What memory keeps of a window."""
        raise NotImplementedError

    # Training

    @abstractmethod
    def batch(self, samples: Samples, jitter: np.ndarray | float = 0) -> Any:
        """A named tuple of tensors, among them `images`: uint8 [B * K, F, h, w, 3] for each camera."""

    @abstractmethod
    def draw(self, count: int, random: np.random.Generator) -> Any:
        """All that is random in the loss, as tensors of `count` rows. That may be several for each sample."""

    @abstractmethod
    def divisors(self, batch: Any, draws: Any) -> Tensor:
        """What each term of the loss is averaged over. These add up over the pieces of a large batch."""

    @abstractmethod
    def losses(self, batch: Any, draws: Any, over: Tensor) -> dict[str, Tensor]:
        """Each sample's share, [B], of the `loss` and of its terms. `over` is the whole batch's `divisors`."""

    def predict(self, run: Run, samples: Samples, noise: list[Tensor]) -> Tensor:  # -> [B, H, A]
        """The chunks that a policy would plan at these moments."""
        images = [torch.from_numpy(samples.images[name][:, -1]) for name in self.robot.camera_names]
        query = Query(self.state(samples.state), noise, Leftover.nothing(noise[0]), columns=self.columns())
        texts, query = samples.instructions, self.with_depth(query, samples.views, samples.tracks)
        return self.act(run, Job(self.read(run, texts), images, query, texts, [None] * len(texts))).flows[0]

    def with_depth(self, query: Query, views: Mapping[str, View], tracks: np.ndarray | None) -> Query:
        """`views` are batches, and `tracks` [B, 1 or more, Q, 3] begin with a thing's points in the world."""
        return query


def pad_to(x: np.ndarray, *sizes: int) -> Tensor:
    """Extend the last axes with zeros."""
    padded = np.zeros((*x.shape[: -len(sizes)], *sizes), x.dtype)
    padded[tuple(map(slice, x.shape))] = x
    return torch.from_numpy(padded)
