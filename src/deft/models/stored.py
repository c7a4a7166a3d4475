"""What every layout of stored weights offers, to acting and to training alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from deft.errors import require
from deft.files import reading
from deft.models.family import Family
from deft.models.model import Model
from deft.nn.weights import TensorFiles, fill
from deft.robot.robot import choose_robot
from deft.robot.scaling import Scaling


class Stored(ABC):
    """Where a `robot` is None or unknown, the answer is what a new robot should start from."""

    family: Family[Any]
    folder: Path
    files: TensorFiles
    tokenizer: Tokenizer
    robots: Sequence[str] = ()
    trained_on: Sequence[str] = ()
    """Fingerprints of episodes."""
    vlm: str | None = None
    """The Hub id that RLDX-1's own code takes the tokenizer from, if there is one."""
    unused: str | None = None
    """A pattern for the tensors that may stay unread."""
    provides = ""
    """A pattern for the network's tensors that are stored."""
    knows_advantage = False
    no_robot = "It is a start for `deft train --model`."

    @abstractmethod
    def config(self, robot: str | None) -> Any: ...

    def scaling(self, robot: str) -> Scaling:
        raise NotImplementedError

    @abstractmethod
    def read(self, name: str, robot: str | None) -> Tensor:
        """One of a network's tensors. Those of `action.robots` are `robot`'s, whichever slot `name` has."""

    def load(self, robot: str | None, device: torch.device, dtype: torch.dtype) -> Model:
        require(self.robots, f"{self.folder} has no statistics of a robot, so it cannot act. {self.no_robot}")
        chosen = choose_robot(robot, self.robots, self.folder)
        with reading(f"the config of {self.folder}", ArithmeticError, RuntimeError):
            config, scaling = self.config(chosen), self.scaling(chosen)
            model = self.family.model(self.family.blank(config), self.tokenizer, scaling, 0, self.knows_advantage)
        fill(model.network.to(dtype), lambda name: self.read(name, chosen), self.folder, device)
        self.require_all_used()
        return model

    def require_all_used(self) -> None:
        self.files.require_all_used(but=self.unused)
