"""A vision-language model looks at the cube, then at a quarter of it around its first answer."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.models.bridge.views import best_point, project, render
from deft.models.spatial import colours
from deft.nn.layers import sinusoid
from deft.nn.tokens import PADDING
from deft.nn.vlm import VLM, VLMConfig
from deft.robot.cloud import Workspace
from deft.robot.depth import DepthRule, View
from deft.robot.driver import Driver
from deft.robot.window import Window

ZOOM = 4
BINS = 72


@dataclass(frozen=True)
class BridgeConfig:
    vlm: VLMConfig
    images: DepthRule
    side: int
    """Of the rendered views."""
    radius: float
    """Of a point in them, in pixels."""
    hidden: int
    """The upsampler's width."""
    shift: float = 0.125
    turn: float = 45
    """The most that training moves a scene, as a share of the cube's side; and turns it, in degrees."""
    rotates: bool = True
    horizon: int | None = None
    workspace: Workspace | None = None
    driver: Driver | None = None
    """These four follow from the robot and its demonstrations."""
    state_width: int = 0

    @property
    def window(self) -> Window:
        return Window(self.horizon or 1)

    @property
    def noise_shapes(self) -> dict[str, tuple[int, int]]:
        """One keypose: xyz in the cube, three angles' bins, the gripper's flag, and whether to go straight."""
        return {"action": (1, 8)}

    @property
    def stride(self) -> int:
        return self.vlm.tower.patch * self.vlm.tower.merge


class Look(NamedTuple):
    pictures: Tensor  # uint8 [B, V, S, S, 3]
    features: Tensor  # [B, V, D, S / stride, S / stride]
    logits: Tensor  # float32 [B, V, S, S]

    @property
    def heatmaps(self) -> Tensor:
        return self.logits.flatten(2).softmax(2).view_as(self.logits)


class ConvexUpsampler(nn.Module):
    """Each fine logit is a learned mix of the nine coarse ones around it."""

    def __init__(self, width: int, hidden: int, stride: int) -> None:
        super().__init__()
        first, second, third = (
            nn.Conv2d(*sizes, 3, padding=1) for sizes in ((width, hidden), (hidden, hidden), (hidden, 1))
        )
        self.net_out, self.stride = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third), stride
        self.net_mask = nn.Sequential(
            nn.Conv2d(width, hidden, 3, padding=1), nn.ReLU(), nn.Conv2d(hidden, 9 * stride**2, 1)
        )

    def forward(self, x: Tensor) -> Tensor:  # [N, D, h, w] -> [N, h * stride, w * stride]
        mixes = (0.1 * self.net_mask(x).float()).unflatten(1, (9, -1)).softmax(1)
        around = F.unfold(self.net_out(x).float(), 3, padding=1).unflatten(2, (1, *x.shape[2:]))
        return F.pixel_shuffle((mixes * around).sum(1), self.stride)[:, 0]


class FrozenBatchNorm(nn.Module):
    """Its statistics are the checkpoint's. Those of a batch would tie a run to its micro-batch."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.running_mean) * (self.running_var + 1e-5).rsqrt() * self.weight + self.bias


class Bridge(nn.Module):
    def __init__(self, config: BridgeConfig) -> None:
        super().__init__()
        self.config, self.backbone, width = config, VLM(config.vlm), config.vlm.decoder.width
        self.upsampler, self.flags = ConvexUpsampler(width, config.hidden, config.stride), _head(width, 4)
        self.norm = FrozenBatchNorm(6 * width) if config.rotates else None
        self.angles = nn.ModuleList(_head(width, BINS) for _ in range(3 * config.rotates))

    def forward(self, images: list[Tensor], views: View, prompt: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The keypose [B, 1, 8], and what led to it."""
        box = self.config.workspace
        assert box
        cloud, rgb = box.cloud(views), colours(images)
        whole = self.look(self.draw(cloud, rgb), prompt)
        first = best_point(whole.heatmaps)
        close = self.look(self.draw(ZOOM * (cloud - first[:, None]), rgb), prompt)
        offset = best_point(close.heatmaps)
        angles, flags = self.read_out(close.features, offset)
        bins, at = angles.argmax(2) if self.angles else torch.full_like(first, BINS // 2), first + offset / ZOOM
        shown = {
            "views": torch.stack([whole.pictures, close.pictures], 1),
            "heatmaps": torch.stack([whole.heatmaps, close.heatmaps], 1),
            "first_estimate": box.in_world(first),
            "keyposes": box.in_world(at)[:, None, None],
        }
        return torch.cat([at, bins, flags.argmax(2)], 1)[:, None].float(), shown

    def draw(self, cloud: Tensor, rgb: Tensor) -> Tensor:
        return render(cloud, rgb, self.config.side, self.config.radius)

    def look(self, pictures: Tensor, prompt: Tensor) -> Look:
        vlm, template, grid = self.backbone, self.config.vlm.template, self.config.side // self.config.stride
        seen = vlm.look(list(pictures.split(1, 1)))
        hidden = vlm(seen, vlm.embed(prompt), prompt != PADDING, 0, None).hidden
        each = hidden[:, len(template.first) : seen.x.shape[1]].unflatten(1, (pictures.shape[1], -1))
        features = each.narrow(2, len(template.image_start), grid**2).unflatten(2, (grid, grid)).movedim(-1, 2)
        return Look(pictures, features, self.upsampler(features.flatten(0, 1)).unflatten(0, pictures.shape[:2]))

    def read_out(self, features: Tensor, at: Tensor, bins: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Logits of the angles [B, 3 or 0, 72] and of the flags [B, 2, 2]. Each angle is told the `bins` before it."""
        side, grid = self.config.side, features.shape[-1]
        cells = (project(at).flip(-1) * side - 0.5) / self.config.stride  # the released model takes no half cell off
        places = (cells * 2 / max(grid - 1, 1) - 1).view(-1, 1, 1, 2)
        sampled = F.grid_sample(features.flatten(0, 1).float(), places, padding_mode="border", align_corners=True)
        x = torch.cat([features.amax((3, 4)).mT.flatten(1), sampled.view(len(at), -1).type_as(features)], 1)
        flags, angles = self.flags(x).float().view(-1, 2, 2), [x.new_zeros(len(x), 0, BINS, dtype=torch.float32)]
        x = self.norm(x) if self.norm else x
        for i, head in enumerate(self.angles):
            angles.append(head(x).float()[:, None])
            x = x + sinusoid(angles[-1][:, 0].argmax(1) if bins is None else bins[:, i], x.shape[1]).type_as(x)
        return torch.cat(angles, 1), flags


def _head(width: int, outputs: int) -> nn.Sequential:
    first, second = nn.Linear(6 * width, 2 * width), nn.Linear(2 * width, width)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Linear(width, outputs))
