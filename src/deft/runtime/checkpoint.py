"""Deft's checkpoint: a folder of JSON and safetensors that holds all that a policy needs."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from deft.errors import require, require_choice
from deft.files import locate, parse, read_json, reading, write_json
from deft.models.rldx.config import RLDXConfig
from deft.models.rldx.model import Model
from deft.models.rldx.network import RLDX
from deft.models.rldx.released.load import load_released
from deft.nn.weights import TensorFiles, fill
from deft.robot.robot import Robot, choose_robot
from deft.robot.scaling import Scaling

FORMAT_VERSION = 1
MANIFEST = "deft.json"
HUB_FILES = ("*.json", "*.txt", "model*.safetensors")


def write_checkpoint(folder: Path, model: Model, trained_on: Sequence[str] = ()) -> None:
    """Fill a draft from `files.new_folder`. `trained_on` holds the fingerprints of the episodes that were learned."""
    save_file(model.network.state_dict(), folder / "model.safetensors")
    model.tokenizer.save(str(folder / "tokenizer.json"))
    robots = [{"robot": asdict(model.robot), "statistics": model.scaling.statistics()}]
    content = {"format_version": FORMAT_VERSION, "family": "rldx", "config": asdict(model.config), "robots": robots}
    write_json(folder / MANIFEST, content | {"trained_on": list(trained_on)})


def run_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(run.glob("checkpoint-" + "[0-9]" * 9))


def find_checkpoint(source: str | Path) -> Path:
    """A checkpoint's folder, from itself, from its run's folder or from a Hub id."""
    folder = locate(source, "model", HUB_FILES)
    if (folder / MANIFEST).exists() or (folder / "config.json").exists():
        return folder
    saved = run_checkpoints(folder) or run_checkpoints(folder / "policy")  # the demo keeps its run there
    require(saved, f"{source} holds no checkpoint: there is no {MANIFEST}, config.json or checkpoint folder in it.")
    return saved[-1]


def trained_on(folder: Path) -> list[str]:
    return read_json(folder / MANIFEST).get("trained_on", []) if (folder / MANIFEST).exists() else []


def read_checkpoint(
    folder: Path, robot: str | None, device: torch.device, dtype: torch.dtype, for_new_robot: bool = False
) -> Model:
    path = folder / MANIFEST
    if not path.exists():
        return load_released(folder, robot, device, dtype, for_new_robot)
    manifest = read_json(path)
    with reading(path, ArithmeticError, RuntimeError):
        version = manifest["format_version"]
        require(
            version == FORMAT_VERSION, f"{path} has format version {version}, which this Deft predates. Upgrade it."
        )
        require_choice("model family", manifest["family"], ["rldx"])
        robots = {entry["robot"]["name"]: entry for entry in manifest["robots"]}
        entry = robots[choose_robot(robot, list(robots), folder)]
        scaling = Scaling.from_statistics(parse(Robot, entry["robot"], path), entry["statistics"])
        config = parse(RLDXConfig, manifest["config"], path)
        with torch.device("meta"):
            network = RLDX(config)
    with reading(folder / "tokenizer.json", Exception):  # the library raises nothing narrower
        tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    model, files = Model(network, tokenizer, scaling), TensorFiles(folder)
    fill(network, files.read, folder, device, dtype)
    files.require_all_used()
    return model
