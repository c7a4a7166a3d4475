"""LeRobot's Diffusion Policy on one task: DATA TASK MINUTES EPISODES. Prints one JSON object.

Run it in an environment of its own, with `lerobot[diffusion]` and Deft's `skills` extra. It gets the pictures that
rldx-tiny gets, LeRobot's default of two steps of history, and the force readings as part of its state. Its ResNet and
U-Net are cut down and its rate is raised: at LeRobot's sizes, a CPU takes too few steps to learn anything.
"""

import json
import math
import sys
import time
from collections import deque
from dataclasses import asdict

import numpy as np
import torch
import torchvision
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy
from torch import Tensor, nn

import deft
from deft.data.frames import DecodedFrames
from deft.data.steps import Moments, Steps
from deft.robot.images import ImageRule
from deft.robot.robot import widths
from deft.robot.scaling import Signals, split
from deft.robot.window import Window

SIDE, HISTORY, HORIZON, BATCH, RATE = 32, 2, 8, 64, 2e-3
RULE = ImageRule(SIDE**2, multiple=16, min_area=0)


def small_backbone(weights: None) -> nn.Module:
    def layer(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(layer(3, 16, 2), layer(16, 32, 2), layer(32, 32, 1), nn.Identity(), nn.Identity())


def join(signals: Signals) -> Tensor:
    return torch.from_numpy(np.concatenate(list(signals.values()), -1))


class Baseline:
    """With the face of a Deft policy, so that the same evaluator scores it."""

    device, dtype, source = "cpu", "float32", "diffusion"
    window = Window(HORIZON - HISTORY + 1, frames=tuple(range(1 - HISTORY, 1)))

    def __init__(self, data: str) -> None:
        self._steps = steps = Steps(deft.open_dataset(data).episodes)
        self.robot, self._frames = steps.robot, DecodedFrames(steps, RULE, np.arange(len(steps)))
        self._state, self._action = join(steps.state | steps.physics), join(steps.action)
        self._ranges = [torch.aminmax(x, dim=0) for x in (self._state, self._action)]
        pictures = dict.fromkeys(self._keys, PolicyFeature(FeatureType.VISUAL, (3, SIDE, SIDE)))
        torchvision.models.resnet_small = small_backbone
        config = DiffusionConfig(
            input_features=pictures | {"observation.state": PolicyFeature(FeatureType.STATE, self._state.shape[1:])},
            output_features={"action": PolicyFeature(FeatureType.ACTION, self._action.shape[1:])},
            device="cpu",
            n_obs_steps=HISTORY,
            horizon=HORIZON,
            n_action_steps=self.window.horizon,
            vision_backbone="resnet_small",
            pretrained_backbone_weights=None,
            down_dims=(32, 64),
            kernel_size=3,
            diffusion_step_embed_dim=32,
            noise_scheduler_type="DDIM",
            num_inference_steps=10,
            prediction_type="sample",
        )
        self.network = DiffusionPolicy(config)

    def train(self, minutes: float) -> list[float]:
        """Returns each step's loss."""
        steps, random, losses = self._steps, np.random.default_rng(0), []
        moments = Moments(steps, steps.starts + (steps.idle_starts() - 2).clip(0), steps.ends)
        optimizer = torch.optim.AdamW(self.network.parameters(), betas=(0.95, 0.999), weight_decay=1e-6, fused=True)
        began = time.monotonic()
        while (done := (time.monotonic() - began) / (60 * minutes)) < 1:
            optimizer.param_groups[0]["lr"] = RATE * min(1, 1e-2 + 20 * done) * (1 + math.cos(math.pi * done)) / 2
            rows = moments[random.integers(len(moments), size=BATCH)]
            seen, (ahead, is_inside) = steps.around(rows, self.window.frames)[0], self._ahead(rows)
            batch = self._inputs(self._frames.take(seen), self._state[seen])
            batch |= {"action": self._scale(self._action[ahead], 1), "action_is_pad": torch.from_numpy(~is_inside)}
            loss, _ = self.network(batch)
            loss.backward()
            nn.utils.clip_grad_norm_(self.network.parameters(), 10)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        self.network.eval()
        return losses

    def session(self, seed: int) -> "Baseline":
        torch.manual_seed(seed)
        self._seen: deque[dict] = deque(maxlen=HISTORY)
        return self

    def observe(self, observation: dict, step: int) -> None:
        self._seen.extend([observation] * (1 if step else HISTORY))

    def act(self, observation: dict, step: int, delay: int) -> dict[str, np.ndarray]:
        self.observe(observation, step)
        images = {n: np.array([[RULE.apply(x["images"][n]) for x in self._seen]]) for n in self.robot.camera_names}
        names = [group.name for group in self.robot.state + self.robot.physics]
        state = torch.stack([join({n: (x["state"] | x["physics"])[n] for n in names}) for x in self._seen])[None]
        scaled, (low, high) = self.network.predict_action_chunk(self._inputs(images, state))[0], self._ranges[1]
        return split(((scaled + 1) / 2 * (high - low) + low).numpy(), widths(self.robot.action))

    @property
    def _keys(self) -> list[str]:
        return [f"observation.images.{name}" for name in self.robot.camera_names]

    def _ahead(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._steps.around(rows, range(1 - HISTORY, 1 - HISTORY + HORIZON))

    def _scale(self, x: Tensor, kind: int) -> Tensor:
        low, high = self._ranges[kind]
        return 2 * (x - low) / (high - low).clamp(min=1e-8) - 1

    def _inputs(self, images: Signals, state: Tensor) -> dict[str, Tensor]:
        planes = (torch.from_numpy(x).permute(0, 1, 4, 2, 3) / 64 - 2 for x in images.values())
        return dict(zip(self._keys, planes, strict=True)) | {"observation.state": self._scale(state, 0)}


if __name__ == "__main__":
    data, task, minutes, episodes = sys.argv[1:]
    torch.manual_seed(0)
    baseline = Baseline(data)
    losses = baseline.train(float(minutes))
    score = deft.evaluate_task(baseline, task, int(episodes))
    quarters = [float(part.mean()) for part in np.array_split(losses, 4)]
    print(json.dumps(asdict(score) | {"steps": len(losses), "loss_by_quarter": quarters}))
