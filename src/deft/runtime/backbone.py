"""The vision-language model inside a trained RT-2, as the start of a policy of any family."""

from typing import Any

from torch import Tensor

from deft.models.families import family_on
from deft.models.pretrained import StoredVLM
from deft.models.stored import Stored


class Backbone(Stored):
    provides, unused = StoredVLM.provides, "."

    def __init__(self, policy: Stored, prefix: str) -> None:
        self._policy, self.family = policy, family_on(prefix)
        self.folder, self.files, self.tokenizer, self.vlm = policy.folder, policy.files, policy.tokenizer, policy.vlm
        self.trained_on, self._config = policy.trained_on, self.family.on_vlm[prefix](policy.config(None).vlm)

    def config(self, robot: str | None) -> Any:
        return self._config

    def read(self, name: str, robot: str | None) -> Tensor:
        return self._policy.read(name, None)
