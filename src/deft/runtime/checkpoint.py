"""Deft's checkpoint: a folder of JSON and safetensors that holds all that a policy needs."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from deft.errors import require, require_choice
from deft.files import locate, parse, read_json, reading, write_json
from deft.models.bridge.released import TUNED
from deft.models.families import FAMILIES, family_of, open_foreign, split_prefix
from deft.models.pretrained import StoredVLM
from deft.models.stored import Stored
from deft.nn import lora
from deft.nn.tokens import read_tokenizer
from deft.nn.weights import TensorFiles
from deft.robot.robot import Robot
from deft.robot.scaling import Scaling
from deft.runtime.backbone import Backbone

FORMAT_VERSION = 1
MANIFEST = "deft.json"
HUB_FILES = ("*.json", "*.txt", "model*.safetensors", "policy_*.safetensors", "pytorch_model.bin", "*_checkpoint.pt")
FOREIGN = ("config.json", "assets/**/norm_stats.json", TUNED, "model.safetensors.index.json")
ROBOT_LAYERS = r"^action\.robots\.\d+\."


@dataclass(frozen=True)
class Manifest:
    """All of a checkpoint but its tensors."""

    config: Any
    tokenizer: Tokenizer
    scalings: Sequence[Scaling]
    """One for each robot, in the order of their slots."""
    general_slot: int | None = None
    """Robot layers that learned from every robot, as a start for new ones."""
    lora_scale: float | None = None
    vlm: str | None = None
    trained_on: Sequence[str] = ()
    knows_advantage: bool = False

    @property
    def slots(self) -> int:
        return len(self.scalings) + (self.general_slot is not None)

    def write(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        """Fill a draft from `files.new_folder`."""
        save_file(tensors, folder / "model.safetensors")
        (folder / "tokenizer.json").write_text(self.tokenizer.to_str(), "utf-8")
        content = {
            "format_version": FORMAT_VERSION,
            "family": family_of(self.config).name,
            "config": asdict(self.config),
        }
        content["robots"] = [{"robot": asdict(s.robot), "statistics": s.statistics()} for s in self.scalings]
        content |= {"general_slot": self.general_slot, "lora_scale": self.lora_scale, "vlm": self.vlm}
        content |= {"trained_on": list(self.trained_on), "knows_advantage": self.knows_advantage}
        write_json(folder / MANIFEST, content)

    @staticmethod
    def read(folder: Path) -> "Manifest":
        content = read_json(path := folder / MANIFEST)
        with reading(path):
            version = content["format_version"]
            require(
                version == FORMAT_VERSION, f"{path} has format version {version}, which this Deft predates. Upgrade it."
            )
            require_choice("model family", content["family"], FAMILIES)
            scalings = [
                Scaling.from_statistics(parse(Robot, e["robot"], path), e["statistics"]) for e in content["robots"]
            ]
            config, tokenizer = (
                parse(FAMILIES[content["family"]].config, content["config"], path),
                read_tokenizer(folder / "tokenizer.json")[0],
            )
            return Manifest(
                config,
                tokenizer,
                scalings,
                **{key: content[key] for key in ("general_slot", "lora_scale", "vlm", "trained_on")},
                knows_advantage=content.get("knows_advantage") is True,
            )


class Checkpoint(Stored):
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest, self.files = folder, Manifest.read(folder), TensorFiles(folder)
        self.tokenizer, self.vlm, self.trained_on = self.manifest.tokenizer, self.manifest.vlm, self.manifest.trained_on
        self.family, self.knows_advantage = family_of(self.manifest.config), self.manifest.knows_advantage
        self.robots, self.unused = [scaling.robot.name for scaling in self.manifest.scalings], ROBOT_LAYERS

    def config(self, robot: str | None) -> Any:
        return self.manifest.config

    def scaling(self, robot: str) -> Scaling:
        return self.manifest.scalings[self.robots.index(robot)]

    def read(self, name: str, robot: str | None) -> Tensor:
        slot = self.robots.index(robot) if robot in self.robots else self.manifest.general_slot or 0
        name = re.sub(ROBOT_LAYERS, f"action.robots.{slot}.", name)
        tensor, layer = self.files.read(name), name.removesuffix("weight")
        if self.manifest.lora_scale and f"{layer}lora_a" in self.files:
            a, b = self.files.read(f"{layer}lora_a"), self.files.read(f"{layer}lora_b")
            return lora.merged(tensor, a, b, self.manifest.lora_scale)
        return tensor


def run_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(run.glob("checkpoint-" + "[0-9]" * 9))


def open_checkpoint(source: str | Path, or_vlm: bool = False) -> Stored:
    """From its folder, its run's folder or a Hub id."""
    prefix, source = split_prefix(source)
    folder = locate(source, "model", HUB_FILES)
    if (folder / MANIFEST).exists():
        stored: Stored = Checkpoint(folder)
    elif any(any(folder.glob(sign)) for sign in FOREIGN):
        stored = open_foreign(folder, source, prefix, or_vlm)
    else:
        saved = run_checkpoints(folder) or run_checkpoints(folder / "policy")  # the demo keeps its run there
        require(saved, f"{source} holds no checkpoint: there is no {MANIFEST}, config.json or checkpoint folder in it.")
        stored = Checkpoint(saved[-1])
    if prefix and not isinstance(stored, StoredVLM):
        is_plain = or_vlm and stored.family.name == "rt2" and stored.config(None).head == "serial"
        require(is_plain, f"{source} is already a policy. Leave out {prefix}: before it.")
        return Backbone(stored, prefix)
    return stored
