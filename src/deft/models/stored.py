"""What every layout of stored weights offers, to acting and to training alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from deft.files import reading
from deft.models.rldx.config import RLDXConfig
from deft.models.rldx.model import Model
from deft.models.rldx.network import RLDX
from deft.nn.weights import TensorFiles, fill
from deft.robot.robot import choose_robot
from deft.robot.scaling import Scaling


class Stored(ABC):
    """Where a `robot` is None or unknown, the answer is what a new robot should start from."""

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

    @abstractmethod
    def config(self, robot: str | None) -> RLDXConfig: ...

    @abstractmethod
    def scaling(self, robot: str) -> Scaling: ...

    @abstractmethod
    def read(self, name: str, robot: str | None) -> Tensor:
        """One of a network's tensors. Those of `action.robots` are `robot`'s, whichever slot `name` has."""

    def load(self, robot: str | None, device: torch.device, dtype: torch.dtype) -> Model:
        chosen = choose_robot(robot, self.robots, self.folder)
        with reading(f"the config of {self.folder}", ArithmeticError, RuntimeError):
            config, scaling = self.config(chosen), self.scaling(chosen)
            with torch.device("meta"):
                model = Model(RLDX(config), self.tokenizer, scaling)
        fill(model.network.to(dtype), lambda name: self.read(name, chosen), self.folder, device)
        self.files.require_all_used(but=self.unused)
        return model
