"""OpenVLA and OpenVLA-OFT as their authors store them."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deft.errors import require, require_choice
from deft.files import read_json, reading
from deft.models.described import Described, libero, split_scaling, unclipped
from deft.models.rt2.family import OPENVLA, RT2, rare
from deft.models.rt2.network import RT2Config
from deft.nn import hub
from deft.nn.tokens import read_tokenizer
from deft.nn.tower import TowerConfig
from deft.nn.weights import TensorFiles
from deft.robot.images import SquareRule
from deft.robot.scaling import Scale, Scaling

DINO, SIGLIP = "vision_backbone.featurizer.", "vision_backbone.fused_featurizer."
BLOCK = hub.leaves(qkv="attn.qkv", out="attn.proj", mlp__up="mlp.fc1", mlp__down="mlp.fc2")
TIMM: hub.Table = [*hub.leaves(patches="patch_embed.proj", positions="pos_embed"), (r"(blocks\.\d+\.)", r"\1", BLOCK)]
L1: hub.Table = [
    *hub.leaves(norm1="layer_norm1", up="fc1", norm2="layer_norm2", out="fc2"),
    (r"blocks\.(\d)\.", r"mlp_resnet_blocks.\1.ffn.", []),
]
NAMES: hub.Table = [
    *hub.backbone(DINO, TIMM, "language_model.model.", "language_model.lm_head.weight"),
    *hub.leaves(**{f"backbone__projector__{2 * i}": f"projector.fc{i + 1}" for i in range(3)}),
    *hub.leaves(state__up="proprio_projector.fc1", state__down="proprio_projector.fc2"),
    (r"backbone\.tower2\.", SIGLIP, TIMM),
    (r"l1\.", "action_head.model.", L1),
]
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
IMAGENET = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class StoredOFT(Described):
    family = RT2

    def __init__(self, folder: Path, settings: hub.Json) -> None:
        self.folder, self.files = folder, TensorFiles(folder)
        self.tokenizer = read_tokenizer(folder / "tokenizer.json")[0]
        for part in ("action_head", "proprio_projector"):
            found = list(folder.glob(f"{part}--*checkpoint.pt"))
            require(len(found) < 2, f"{folder} holds several {part} files. Keep the one that belongs to its weights.")
            for path in found:
                self.files.add_pickled(path, f"{part}.")
        path = folder / "dataset_statistics.json"
        self._statistics = read_json(path) if path.exists() else settings.get("norm_stats", {})
        with reading(f"the config of {folder}"):
            self._sizes = self._read_sizes(settings)
        # Other folders do not say whether they decode in parallel, nor how many pictures and steps they have.
        is_known = self._sizes.head == "l1" and self._sizes.has_state
        self.descriptions = {
            n: libero(8, statistics=n) for n in self._statistics if is_known and n.startswith("libero")
        }
        last = self._sizes.vlm.tower.depth, (self._sizes.vlm.second_tower or self._sizes.vlm.tower).depth
        self.unused = rf"featurizer\.(norm|attn_pool)\.|{DINO}blocks\.{last[0]}\.|{SIGLIP}blocks\.{last[1]}\.|inv_freq"

    def config(self, robot: str | None) -> RT2Config:
        config, description = self._sizes, self.descriptions.get(robot or "")
        if not description:
            return config
        head: Any = "l1" if config.head == "l1" else description.head
        require(head, f'Set head for {robot!r}: "tokens" if this is an OpenVLA-OFT, or "serial" if an OpenVLA.')
        vlm, widths = replace(config.vlm, causal=head == "serial"), (description.state, description.action)
        state, action = (sum(groups.values()) for groups in widths)
        return replace(config, vlm=vlm, head=head, horizon=description.horizon, state_width=state, action_width=action)

    def scaling(self, robot: str) -> Scaling:
        description = self.descriptions[robot]
        name = description.statistics or (next(iter(self._statistics)) if len(self._statistics) == 1 else "")
        require_choice("set of statistics", name, self._statistics)
        found, bounds = self._statistics[name], ("min", "max") if "aloha" in name else ("q01", "q99")
        action, state = _scale(found["action"], bounds), Scale.between(*np.zeros((2, sum(description.state.values()))))
        if self._sizes.has_state:
            state = replace(_scale(found["proprio"], bounds), clip_encoded=True)
        if name.startswith("libero"):  # the model opens at 1 and closes at 0; LIBERO opens at -1 and closes at 1
            action.center[-1], action.spread[-1] = 1 - 2 * action.center[-1], -2 * action.spread[-1]
        return split_scaling(description.robot(robot), state, action)

    def read(self, name: str, robot: str | None) -> Tensor:
        if name == "backbone.tower.registers":
            return torch.cat([self.files.read(DINO + part)[0] for part in ("cls_token", "reg_token")])
        if name.startswith("backbone.tower.patches."):  # DINOv2's own scaling of pixels, from ours
            (mean, deviation), weight = IMAGENET, self.files.read(f"{DINO}patch_embed.proj.weight").float()
            if name.endswith("weight"):
                return hub.to_ours(name, [weight / (2 * deviation[:, None, None])], None)
            return self.files.read(f"{DINO}patch_embed.proj.bias") + weight.sum((2, 3)) @ ((0.5 - mean) / deviation)
        tensor = hub.read_backbone(self.files, name, NAMES, self._sizes.vlm)
        if scaled := re.match(r"backbone\.tower\.(blocks\.\d+)\.(out|mlp\.down)\.", name):
            scale = self.files.read(f"{DINO}{scaled[1]}.ls{1 if scaled[2] == 'out' else 2}.scale_factor").float()
            return tensor * (scale if tensor.ndim == 1 else scale[:, None])
        return tensor[0] if name.endswith("positions") else tensor

    def _tower(self, prefix: str, like: TowerConfig) -> TowerConfig:
        """Features come from the block before the last."""
        (width, _, patch, _), shape = self.files.shape(f"{prefix}patch_embed.proj.weight"), self.files.shape
        depth, grid = self.files.count(f"{prefix}blocks.") - 1, math.isqrt(shape(f"{prefix}pos_embed")[1])
        mlp_width = shape(f"{prefix}blocks.0.mlp.fc1.weight")[0]
        return replace(like, width=width, depth=depth, mlp_width=mlp_width, patch=patch, position_grid=grid)

    def _read_sizes(self, settings: hub.Json) -> RT2Config:
        hub.expect(settings, n_action_bins=256, use_fused_vision_backbone=True, image_resize_strategy="resize-naive")
        shape, layers = self.files.shape, "language_model.model.layers."
        vocabulary, width = shape("language_model.lm_head.weight")
        text = {"hidden_size": width, "intermediate_size": shape(f"{layers}0.mlp.up_proj.weight")[0]}
        tower, second = self._tower(DINO, OPENVLA.tower), self._tower(SIGLIP, replace(OPENVLA.tower, registers=0))
        decoder = hub.text_decoder(settings.get("text_config", {}) | text, self.files.count(layers), "llama")
        template = replace(OPENVLA.template, after_prompt=(self.tokenizer.get_vocab()[SPACE],))
        has_l1, has_state = (f"{n}.fc1.weight" in self.files for n in ("action_head.model", "proprio_projector"))
        sizes: dict[str, Any] = {"tower": tower, "second_tower": second, "decoder": decoder, "vocabulary": vocabulary}
        return RT2Config(
            replace(OPENVLA, template=template, causal=not (has_l1 or has_state), **sizes),
            # Fine-tunes saw random crops of 90% of the area, and are evaluated on the middle one.
            SquareRule(tower.position_grid * tower.patch, None, "cubic", math.sqrt(0.9)),
            "l1" if has_l1 else "tokens" if has_state else "serial",
            8 if has_l1 or has_state else 1,
            shape("proprio_projector.fc1.weight")[1] if has_state else 0,
            shape("action_head.model.fc2.weight")[0] if has_l1 else 0,
            has_state,
            bins=tuple(rare(self.tokenizer)),
            is_openvla=True,
        )


def _scale(found: hub.Json, bounds: tuple[str, str]) -> Scale:
    low, high = (np.array(found[key], float) for key in bounds)
    is_scaled = np.array(found.get("mask", np.ones(len(low))), bool)
    return unclipped((low + high) / 2 * is_scaled, np.where(is_scaled, (high - low) / 2, 1))
