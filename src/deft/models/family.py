"""How a family of policies makes a model for given robots and data."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from deft.errors import require
from deft.models.initial import Numerals, initial
from deft.models.model import Config, Model
from deft.models.sizes import require_sizes
from deft.nn.vlm import VLMConfig
from deft.nn.weights import Undrawn
from deft.robot.robot import Robot
from deft.robot.scaling import Scaling, Signals

C = TypeVar("C", bound=Config)


@dataclass(frozen=True)
class Corpus:
    """What a new model is fitted to."""

    scalings: Sequence[Scaling]
    """One for each robot."""
    texts: Sequence[str]
    """Instructions, subtasks, questions and answers."""
    chunks: Callable[[], Sequence[np.ndarray]]
    """A sample of scaled actions, [N, H, action width], from each dataset."""
    episodes: Callable[[], Iterable[tuple[Signals, Signals]]] = tuple
    """The states and actions of each, in the robot's units."""

    def widths(self, state: int, action: int) -> tuple[int, int]:
        """These widths, or as much more as a robot needs."""
        pairs = [(state, action), *((scaling.state_width, scaling.action_width) for scaling in self.scalings)]
        return max(pair[0] for pair in pairs), max(pair[1] for pair in pairs)


class Family(ABC, Generic[C]):
    """Networks keep their vision-language model under `backbone`, which recipes may freeze."""

    name: ClassVar[str]
    config: type[C]
    model: ClassVar[type[Model]]
    presets: ClassVar[Mapping[str, Any]]
    beside_adapters: ClassVar[str]
    """A pattern for the tensors that LoRA tunes whole."""
    fresh: ClassVar[Mapping[str, float]] = {}
    added: ClassVar[Mapping[str, float]] = {}
    """Deviations of first values, by a pattern of names: in a model from random weights, and added to a trained one."""
    on_vlm: ClassVar[Mapping[str, Callable[[VLMConfig], Any]]] = {}
    """Configs made from a pretrained vision-language model, by their prefix in `--model`."""

    @abstractmethod
    def network(self, config: C, robots: int) -> nn.Module: ...

    @abstractmethod
    def configure(self, config: C, robots: Sequence[Robot]) -> C:
        """Further keyword arguments are the recipe's settings that this family takes."""

    @abstractmethod
    def fit(self, config: C, corpus: Corpus, tokenizer: Tokenizer | None) -> tuple[C, Tokenizer]:
        """With room for the robots, and a new tokenizer unless a pretrained one is given."""

    def scaling(self, config: C, robot: Robot, fit: Callable[[Robot, bool], Scaling]) -> Scaling:
        """`fit(robot, is_plain)` is `fit_scaling` on the training data."""
        return fit(robot, False)

    def numerals(self, config: C, tokenizer: Tokenizer) -> Sequence[Numerals]:
        """Sets of tokens that stand for numbers. In a new word table, those of near values start alike."""
        return ()

    def initial(self, name: str, shape: torch.Size, config: C, tokenizer: Tokenizer, is_added: bool) -> Tensor:
        """First values for a tensor that no checkpoint provides."""
        numerals = self.numerals(config, tokenizer) if name in ("backbone.words", "backbone.head") else ()
        return initial(name, shape, self.added if is_added else self.fresh, numerals)

    def blank(self, config: C, robots: int = 1) -> nn.Module:
        """Without values, on the meta device."""
        require_sizes(config)
        with torch.device("meta"), Undrawn():
            return self.network(config, robots)

    def with_settings(self, config: C, robots: Sequence[Robot], settings: Mapping[str, Any]) -> C:
        known = list(inspect.signature(self.configure).parameters)[2:]
        for setting in settings:
            require(
                setting in known, f"{setting} does not apply to {self.name} models, which take: {', '.join(known)}."
            )
        return self.configure(config, robots, **settings)
