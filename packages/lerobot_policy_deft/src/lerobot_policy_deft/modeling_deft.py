import os
import time
from typing import Any, Self

import numpy as np
import torch
from deft_client import Controller
from lerobot.policies.pretrained import PreTrainedPolicy
from torch import Tensor

from lerobot_policy_deft.configuration_deft import ONLY_ACTS, DeftConfig


class DeftPolicy(PreTrainedPolicy):
    """Use it with LeRobot's default, synchronous inference: the controller already plans while the arm moves."""

    config_class = DeftConfig
    name = "deft"

    def __init__(self, config: DeftConfig, **_: object) -> None:
        super().__init__(config)
        self._controller = Controller(config.address, os.environ.get("DEFT_KEY"))
        self._robot = self._controller.describe()["robot"]  # LeRobot touches the hardware only after this
        require_whole_vectors(self._robot)
        self._last: dict[str, np.ndarray] | None = None

    @classmethod
    def from_pretrained(cls, pretrained_name_or_path: str, *, config: DeftConfig, **_: object) -> Self:
        return cls(config)

    def reset(self) -> None:
        self._controller.reset()
        self._last = None

    def select_action(self, batch: dict[str, Any]) -> Tensor:  # -> [1, A]
        observation, groups = self._observation(batch), self._robot["action"]
        action = self._controller.tick(observation)
        while action is None and self._last is None:  # nothing has been commanded yet, so the arm is at rest
            time.sleep(1 / (self._robot["fps"] or 30))
            action = self._controller.tick(observation)
        # LeRobot must be given something. With no action, targets stay where they were and velocities are zero.
        self._last = action or {g["name"]: self._last[g["name"]] * (not g["delta"]) for g in groups}
        return torch.from_numpy(np.concatenate([self._last[group["name"]] for group in groups]))[None]

    def forward(self, *_: object, **__: object) -> None:
        raise TypeError(ONLY_ACTS)

    predict_action_chunk = get_optim_params = forward

    def _observation(self, batch: dict[str, Any]) -> dict[str, Any]:
        state, images = batch["observation.state"][0].cpu().numpy(), {}
        for camera in self._robot["cameras"]:
            planes = batch[camera_key(camera)][0]
            images[camera["name"]] = (255 * planes).round().byte().permute(1, 2, 0).cpu().numpy()
        parts = np.split(state, np.cumsum([group["width"] for group in self._robot["state"]])[:-1])
        groups = {group["name"]: part for group, part in zip(self._robot["state"], parts, strict=True)}
        return {"images": images, "state": groups, "instruction": batch["task"]}


def camera_key(camera: dict[str, Any]) -> str:
    return camera["column"] or f"observation.images.{camera['name']}"


def require_whole_vectors(robot: dict[str, Any]) -> None:
    """LeRobot passes bare vectors. Groups that a robot file reordered would reach the wrong joints."""
    for kind in ("state", "action"):
        starts = np.cumsum([0] + [group["width"] for group in robot[kind]])
        if any(group["column"] and group["start"] != start for group, start in zip(robot[kind], starts, strict=False)):
            raise ValueError(f"The policy's {kind} groups are not the recorded vector in its own order.")
