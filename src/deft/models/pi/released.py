"""pi as LeRobot stores it, and as openpi's PyTorch code does. Sizes are read from the tensors."""

import functools
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from deft.errors import DeftError, require
from deft.files import locate, reading
from deft.models.described import Described
from deft.models.pi import statistics
from deft.models.pi.config import FLOW, PiConfig
from deft.models.pi.family import LAST_SPARE, PI, TEMPLATE, pictures
from deft.models.stored import Stored
from deft.nn import hub
from deft.nn.decoder import DecoderConfig
from deft.nn.fast import FastTokenizer
from deft.nn.tokens import read_tokenizer
from deft.nn.tower import TowerConfig
from deft.nn.vlm import VLMConfig
from deft.nn.weights import TensorFiles
from deft.robot.scaling import Scaling

TOKENIZER = "google/paligemma-3b-pt-224"
VISION_HEADS = 16  # the one size that no tensor shows


class StoredPi(Described):
    family = PI
    unused = r"gemma_expert\.lm_head|embed_tokens"

    def __init__(self, folder: Path, settings: hub.Json) -> None:
        self.folder, self.files, self._settings = folder, TensorFiles(folder), settings
        self._top = "model." * any(name.startswith("model.") for name in self.files)
        self._gemma, self._expert = (f"{self._top}paligemma_with_expert.{n}." for n in ("paligemma", "gemma_expert"))
        self._is_pi05 = f"{self._top}time_mlp_in.weight" in self.files
        self._names = self._table()
        with reading(f"the config of {folder}"):
            if "type" in settings:
                self._scaling, self.descriptions = statistics.lerobot(folder, settings), {}
                self.robots, self.no_robot = ["lerobot"] * bool(self._scaling), Stored.no_robot
            else:
                self._scaling, self.descriptions = None, statistics.openpi_robots(folder, settings, self._is_pi05)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:  # type: ignore[override]
        return paligemma_tokenizer(self.folder)

    def config(self, robot: str | None) -> PiConfig:
        config, description = self._sizes, self.descriptions.get(robot or "")
        if not description:
            return config
        state: Any = config.state if description.state_in_prompt or not self._is_pi05 else "none"
        return replace(config, horizon=description.horizon, state=state)

    def scaling(self, robot: str) -> Scaling:
        is_twice = self._scaling and robot in self.descriptions
        require(not is_twice, f"{self.folder} describes its robot in its processor files. Load it without robot=.")
        return self._scaling or statistics.openpi(self.folder, robot, self.descriptions[robot], self._is_pi05)

    def read(self, name: str, robot: str | None) -> Tensor:
        if name.startswith("expert.modulate."):
            layers = (
                f"layers.{i}.{n}_layernorm"
                for i in range(self._sizes.vlm.decoder.depth)
                for n in ("input", "post_attention")
            )
            kind = name.rpartition(".")[2]
            parts = [self.files.read(f"{self._expert}model.{norm}.dense.{kind}") for norm in (*layers, "norm")]
            is_weight = torch.arange(len(parts[0])) < len(parts[0]) // 3  # they keep a norm's weight less one
            return torch.cat([part.float() + is_weight if kind == "bias" else part for part in parts])
        tensor = hub.read_backbone(self.files, name, self._names, self._sizes.vlm)
        return -tensor if name.startswith("expert.out.") else tensor  # their time runs the other way

    def _table(self) -> hub.Table:
        top, time = self._top, "time_mlp" if self._is_pi05 else "action_time_mlp"
        tower, words = hub.paligemma_tower(self.files), f"{self._gemma}lm_head.weight"
        own = {"embed": "action_in_proj", "out": "action_out_proj", "state": "state_proj"}
        own |= {"time__up": f"{time}_in", "time__down": f"{time}_out"}
        return [
            *(hub.leaves(backbone__words=words) if words in self.files else ()),
            *hub.backbone(f"{self._gemma}model.", tower, f"{self._gemma}model.language_model.", words),
            *hub.leaves(**{f"expert__{ours}": top + theirs for ours, theirs in own.items()}),
            (r"expert\.decoder\.", f"{self._expert}model.", hub.DECODER),
        ]

    @functools.cached_property
    def _sizes(self) -> PiConfig:
        get = self._settings.get
        hub.expect(
            self._settings, min_period=0.004, max_period=4.0, n_obs_steps=1, use_peft=False, fast_skip_tokens=128
        )
        stored = self.files, self._names
        tower = (vlm := paligemma_sizes(*stored)).tower
        last = vlm.vocabulary - 129 if vlm.vocabulary < LAST_SPARE else LAST_SPARE
        common: dict[str, Any] = {"last_spare": last, "horizon": get("chunk_size") or get("action_horizon") or 50}
        if get("type") == "pi0_fast":
            name = self._settings["action_tokenizer_name"]
            fast = FastTokenizer.load(self.folder / name if (self.folder / name).is_dir() else name)
            opening = (*TEMPLATE.before_prompt, *self.tokenizer.encode("Action: ").ids)
            return PiConfig(vlm, pictures(tower), None, "text", learns_fast=True, fast=fast, opening=opening, **common)
        steps, action = get("num_inference_steps", FLOW.steps), _shape(*stored, "expert.embed.weight")[1]
        return PiConfig(
            vlm,
            pictures(tower),
            _decoder(*stored, "expert.decoder", self._is_pi05),
            "text" if self._is_pi05 else "token",
            state_width=get("max_state_dim", 32) if self._is_pi05 else _shape(*stored, "expert.state.weight")[1],
            action_width=action,
            flow=replace(FLOW, steps=steps, guided_steps=steps),
            **common,
        )


def paligemma_tokenizer(beside: Path) -> Tokenizer:
    try:
        folder = beside if (beside / "tokenizer.json").exists() else locate(TOKENIZER, "model", ["tokenizer.json"])
    except DeftError as error:
        raise DeftError(
            "This model needs PaliGemma's tokenizer, which is gated. "
            f"Accept its terms at https://huggingface.co/{TOKENIZER} and run `hf auth login`, "
            f"or put its tokenizer.json in {beside}. {error}"
        ) from error
    return read_tokenizer(folder / "tokenizer.json")[0]


def paligemma_sizes(files: TensorFiles, names: hub.Table) -> VLMConfig:
    shape = functools.partial(_shape, files, names)
    width, _, patch, _ = shape("backbone.tower.patches.weight")
    grid, mlp_width = (
        math.isqrt(shape("backbone.tower.positions")[0]),
        shape("backbone.tower.blocks.0.mlp.up.weight")[0],
    )
    depth = _depth(files, names, "backbone.tower.blocks")
    tower = TowerConfig(width, depth, VISION_HEADS, mlp_width, patch, grid, (), 1, "paligemma")
    return hub.paligemma(tower, _decoder(files, names, "backbone.decoder", False), shape("backbone.words")[0], TEMPLATE)


def _shape(files: TensorFiles, names: hub.Table, name: str) -> list[int]:
    """Of the first of their tensors that make up ours."""
    return files.shape(hub.translate(name, names)[0])


def _depth(files: TensorFiles, names: hub.Table, stack: str) -> int:
    return files.count(re.sub(r"0\.\D*$", "", hub.translate(f"{stack}.0.out.weight", names)[0]))


def _decoder(files: TensorFiles, names: hub.Table, name: str, adaptive: bool) -> DecoderConfig:
    """All heads share one key and value."""
    query, key, _ = map(files.shape, hub.translate(f"{name}.layers.0.qkv.weight", names))
    sizes = query[1], _depth(files, names, f"{name}.layers"), query[0] // key[0], 1, key[0]
    mlp_width = _shape(files, names, f"{name}.layers.0.mlp.up.weight")[0]
    return DecoderConfig(*sizes, mlp_width, qk_norm=False, activation="geglu", adaptive=adaptive)
