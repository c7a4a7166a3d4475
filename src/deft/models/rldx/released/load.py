"""Opening a folder in the released layout."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from deft.errors import require
from deft.files import locate, read_json, reading
from deft.models.rldx.config import RLDXConfig
from deft.models.rldx.family import RLDX
from deft.models.rldx.released.config import chunk_length, flatten, physics_keys, read_config
from deft.models.rldx.released.robots import DEFAULT_SLOTS, GENERAL, LIMITS, read_scaling
from deft.models.rldx.released.weights import PER_ROBOT, head_layout, released_names
from deft.models.stored import Stored
from deft.nn import hub, lora
from deft.nn.tokens import read_qwen_tokenizer
from deft.nn.weights import TensorFiles
from deft.robot.scaling import Scaling

VLM_FILES = ("config.json", "preprocessor_config.json", "vocab.json", "merges.txt", "added_tokens.json")


class Released(Stored):
    family = RLDX

    def __init__(self, folder: Path) -> None:
        side = folder / "processor" if (folder / "processor").is_dir() else folder
        self.folder, self._statistics = folder, read_json(side / "statistics.json")
        with reading(side / "processor_config.json"):
            self._processor = read_json(side / "processor_config.json")["processor_kwargs"]
            tags = list(self._processor["modality_configs"])
        self.robots = [tag for tag in tags if tag in self._statistics] or tags  # fine-tunes list robots they never saw
        with reading(f"the config of {folder}"):
            self._settings = flatten(read_json(folder / "config.json"))
            name = self._settings["model_name"]
            self.vlm = None if (folder / name).is_dir() else name
            vlm = locate(name, "model", VLM_FILES) if self.vlm else folder / name
            hub.require_unit_pixels(read_json(vlm / "preprocessor_config.json"), vlm)
        self._vlm, self._special = read_json(vlm / "config.json"), read_json(vlm / "added_tokens.json")
        self.tokenizer, self.files = read_qwen_tokenizer(vlm), TensorFiles(folder)
        known = DEFAULT_SLOTS if self._settings.get("format_version", 1) == 1 else [GENERAL]  # 1.1's order is unknown
        listed = read_json(side / "embodiment_id.json") if (side / "embodiment_id.json").exists() else {}
        self._slots = {tag: slot for slot, tag in enumerate(known)} | listed
        self.unused = r"lm_head\.weight$|rope_embedder\.freqs_cis"
        if (physics := self._sizes.physics) and not physics.predict:
            self.unused += r"|physics_fut_encoder|physics_decoder|proj_out_physics"

    @functools.cached_property
    def _sizes(self) -> RLDXConfig:
        return self.config(None)

    def config(self, robot: str | None) -> RLDXConfig:
        with reading(f"the config of {self.folder}", ArithmeticError):
            senses, modalities = physics_keys(self._settings, self._processor), self._processor["modality_configs"]
            tag = robot or max(self.robots, key=lambda tag: sum(key in modalities[tag] for key in senses))
            config = read_config(self._settings, self._processor, self._vlm, self._special, modalities[tag])
            return replace(config, chunk_length=chunk_length(modalities[robot])) if robot else config

    def scaling(self, robot: str) -> Scaling:
        scaling = read_scaling(self._processor, self._statistics, robot, physics_keys(self._settings, self._processor))
        limits = self._settings.get(LIMITS, {})
        return replace(scaling, limits={name: np.array(pair, float) for name, pair in limits.items()})

    def read(self, name: str, robot: str | None) -> Tensor:
        sources = released_names(name)
        if name.startswith(PER_ROBOT):
            tag = robot if robot and robot in self.robots else GENERAL
            require(tag in self._slots, f"embodiment_id.json does not say which weights belong to {tag!r}.")
            return self.files.read(sources[0], row=self._slots[tag]).t()
        tensor = hub.to_ours(name, [self._merged(source) for source in sources], head_layout(self._sizes, name)[0])
        return tensor.flatten(1) if tensor.ndim == 5 else tensor  # the motion module's 1x1x1 convolutions

    def _merged(self, name: str) -> Tensor:
        """A tensor under any of its spellings, with its LoRA adapter added."""
        layer, _, kind = name.rpartition(".")
        if f"{layer}.base_layer.{kind}" not in self.files:
            older = name.replace(".physics.physics_", ".physics_")
            spellings = name, older, *(n.replace("physics_cond_encoder", "physics_encoder") for n in (name, older))
            return self.files.read(next((n for n in spellings if n in self.files), name))
        base = self.files.read(f"{layer}.base_layer.{kind}")
        if kind != "weight":
            return base
        key = f"{name.partition('.')[0]}_lora_alpha"
        require(key in self._settings, f"The checkpoint has LoRA weights, but its config.json does not give {key}.")
        a, b = (self.files.read(f"{layer}.lora_{side}.default.weight") for side in "AB")
        return lora.merged(base, a, b, self._settings[key] / len(a))
