"""Opening a folder in the released layout."""

from dataclasses import replace
from pathlib import Path

import torch

from deft.errors import require
from deft.files import locate, read_json, reading
from deft.models.rldx.model import Model
from deft.models.rldx.network import RLDX
from deft.models.rldx.released.config import physics_keys, read_config
from deft.models.rldx.released.robots import GENERAL, read_scaling, slot_of
from deft.models.rldx.released.weights import UNUSED, UNUSED_WITHOUT_PREDICTION, ReleasedWeights
from deft.nn.tokens import read_qwen_tokenizer
from deft.nn.weights import TensorFiles, fill
from deft.robot.robot import choose_robot

VLM_FILES = ("config.json", "preprocessor_config.json", "vocab.json", "merges.txt", "added_tokens.json")


def load_released(
    folder: Path, robot: str | None, device: torch.device, dtype: torch.dtype, for_new_robot: bool = False
) -> Model:
    """With `for_new_robot`, the weights are those that fine-tuning starts from, whichever robots the folder knows."""
    settings = read_json(folder / "config.json")
    kind = settings.get("model_type")
    require(kind == "RLDX-1", f"{folder} holds a model of type {kind!r}. Deft opens its own checkpoints and RLDX-1's.")
    side = folder / "processor" if (folder / "processor").is_dir() else folder
    statistics = read_json(side / "statistics.json")
    with reading(side / "processor_config.json"):
        processor = read_json(side / "processor_config.json")["processor_kwargs"]
        tags = list(processor["modality_configs"])
    tags = [tag for tag in tags if tag in statistics or tag == robot] or tags  # fine-tunes list robots they never saw
    tag = (GENERAL if GENERAL in tags else tags[0]) if for_new_robot else choose_robot(robot, tags, folder)
    slots = side / "embodiment_id.json"
    slot = slot_of(GENERAL if for_new_robot else tag, read_json(slots) if slots.exists() else {})

    with reading(f"the config of {folder}", ArithmeticError, RuntimeError):
        name = settings["model_name"]
        vlm = folder / name if (folder / name).is_dir() else locate(name, "model", VLM_FILES)
        config = read_config(
            settings, processor, read_json(vlm / "config.json"), read_json(vlm / "added_tokens.json"), tag
        )
        pixels = read_json(vlm / "preprocessor_config.json")
        require(pixels["image_mean"] == pixels["image_std"] == [0.5] * 3, f"{vlm} does not scale pixels to -1..1.")
        scaling = read_scaling(processor, statistics, tag, physics_keys(settings, processor))
        with torch.device("meta"):
            network = RLDX(replace(config, chunk_length=None) if for_new_robot else config)
    model = Model(network, read_qwen_tokenizer(vlm), scaling)

    files = TensorFiles(folder)
    fill(network, ReleasedWeights(files, config, settings, slot).read, folder, device, dtype)
    files.require_all_used(
        but=UNUSED + (UNUSED_WITHOUT_PREDICTION if config.physics and not config.physics.predict else "")
    )
    return model
