"""Deft's checkpoint: a folder of JSON and safetensors that holds all that a policy needs."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from deft.errors import require, require_choice
from deft.files import locate, parse, read_json, reading, write_json
from deft.models.rldx.config import RLDXConfig
from deft.models.rldx.released.load import Released
from deft.models.rldx.stored import Stored
from deft.models.rldx.vlm import KINDS, StoredVLM
from deft.nn import lora
from deft.nn.tokens import read_tokenizer
from deft.nn.weights import TensorFiles
from deft.robot.robot import Robot
from deft.robot.scaling import Scaling

FORMAT_VERSION = 1
MANIFEST = "deft.json"
HUB_FILES = ("*.json", "*.txt", "model*.safetensors")
ROBOT_LAYERS = r"^action\.robots\.\d+\."


@dataclass(frozen=True)
class Manifest:
    """All of a checkpoint but its tensors."""

    config: RLDXConfig
    tokenizer: Tokenizer
    scalings: Sequence[Scaling]
    """One for each robot, in the order of their slots."""
    general_slot: int | None = None
    """Robot layers that learned from every robot, as a start for new ones."""
    lora_scale: float | None = None
    vlm: str | None = None
    trained_on: Sequence[str] = ()

    @property
    def slots(self) -> int:
        return len(self.scalings) + (self.general_slot is not None)

    def write(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        """Fill a draft from `files.new_folder`."""
        save_file(tensors, folder / "model.safetensors")
        (folder / "tokenizer.json").write_text(self.tokenizer.to_str(), "utf-8")
        content = {"format_version": FORMAT_VERSION, "family": "rldx", "config": asdict(self.config)}
        content["robots"] = [{"robot": asdict(s.robot), "statistics": s.statistics()} for s in self.scalings]
        content |= {"general_slot": self.general_slot, "lora_scale": self.lora_scale, "vlm": self.vlm}
        write_json(folder / MANIFEST, content | {"trained_on": list(self.trained_on)})

    @staticmethod
    def read(folder: Path) -> "Manifest":
        content = read_json(path := folder / MANIFEST)
        with reading(path):
            version = content["format_version"]
            require(
                version == FORMAT_VERSION, f"{path} has format version {version}, which this Deft predates. Upgrade it."
            )
            require_choice("model family", content["family"], ["rldx"])
            scalings = [
                Scaling.from_statistics(parse(Robot, e["robot"], path), e["statistics"]) for e in content["robots"]
            ]
            config, tokenizer = parse(RLDXConfig, content["config"], path), read_tokenizer(folder / "tokenizer.json")[0]
            return Manifest(
                config,
                tokenizer,
                scalings,
                *(content[key] for key in ("general_slot", "lora_scale", "vlm", "trained_on")),
            )


class Checkpoint(Stored):
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest, self.files = folder, Manifest.read(folder), TensorFiles(folder)
        self.tokenizer, self.vlm, self.trained_on = self.manifest.tokenizer, self.manifest.vlm, self.manifest.trained_on
        self.robots, self.unused = [scaling.robot.name for scaling in self.manifest.scalings], ROBOT_LAYERS

    def config(self, robot: str | None) -> RLDXConfig:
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
    folder = locate(source, "model", HUB_FILES)
    if (folder / MANIFEST).exists():
        return Checkpoint(folder)
    if (folder / "config.json").exists():
        kind = read_json(folder / "config.json").get("model_type")
        if kind in KINDS:
            require(
                or_vlm, f"{source} is a vision-language model, not a policy. `deft train --model` can start from it."
            )
            return StoredVLM(folder, None if Path(source).expanduser().is_dir() else str(source).partition("@")[0])
        require(kind in ("RLDX-1", "RLDX-1.1"), f"{source} holds a model of type {kind!r}, which Deft does not know.")
        return Released(folder)
    saved = run_checkpoints(folder) or run_checkpoints(folder / "policy")  # the demo keeps its run there
    require(saved, f"{source} holds no checkpoint: there is no {MANIFEST}, config.json or checkpoint folder in it.")
    return Checkpoint(saved[-1])
