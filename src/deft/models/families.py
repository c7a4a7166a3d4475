"""Every family, and finding one by a preset's name or a folder's files."""

import re
from pathlib import Path
from typing import Any

from deft.errors import DeftError, require, require_choice
from deft.files import read_json
from deft.models.bridge.family import BRIDGE
from deft.models.bridge.released import TUNED, StoredBridge
from deft.models.family import Family
from deft.models.inverse import INVERSE
from deft.models.pi.family import PI
from deft.models.pi.released import StoredPi
from deft.models.ppi.family import PPI
from deft.models.pretrained import KINDS, StoredVLM
from deft.models.rdt.family import RDT
from deft.models.rdt.released import StoredRDT
from deft.models.rldx.family import RLDX
from deft.models.rldx.released.load import Released
from deft.models.rt2.family import RT2
from deft.models.rt2.released import StoredOFT
from deft.models.stored import Stored

FAMILIES: dict[str, Family[Any]] = {family.name: family for family in (RLDX, PI, RDT, RT2, BRIDGE, PPI, INVERSE)}
SMOL, QWEN = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "Qwen/Qwen3-VL-2B-Instruct"
PRETRAINED = {"rldx-small": SMOL, "rldx-2b": QWEN, "rt2-small": f"rt2:{SMOL}", "rt2-2b": f"rt2:{QWEN}"}
PRETRAINED |= {"bridge-small": f"bridge:{SMOL}"}


def add_family(family: Family[Any]) -> None:
    """Let this process train, load and serve a family of your own."""
    require(family.name not in FAMILIES, f"There is already a family called {family.name!r}.")
    FAMILIES[family.name] = family


def family_of(config: object) -> Family[Any]:
    return next(family for family in FAMILIES.values() if isinstance(config, family.config))


def find_preset(name: str | Path) -> Any:
    """None if `name` is pretrained, is a folder, or looks like a path or a Hub id."""
    presets = {name: config for family in FAMILIES.values() for name, config in family.presets.items()}
    if name in presets or (re.fullmatch(r"[\w-]+", str(name)) and name not in PRETRAINED and not Path(name).exists()):
        require_choice("preset or checkpoint folder", name, [*presets, *PRETRAINED])
        return presets[str(name)]
    return None


def family_on(prefix: str) -> Family[Any]:
    return next(family for family in FAMILIES.values() if prefix in family.on_vlm)


def split_prefix(source: str | Path) -> tuple[str | None, str | Path]:
    """`rt2:owner/name` asks for an RT-2 on that vision-language model."""
    source = PRETRAINED.get(str(source), source)
    prefix, _, rest = str(source).partition(":")
    return (prefix, rest) if rest and any(prefix in f.on_vlm for f in FAMILIES.values()) else (None, source)


def open_foreign(folder: Path, source: str | Path, prefix: str | None, or_vlm: bool) -> Stored:
    """Weights in another project's layout."""
    settings = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    kind = settings.get("model_type") or settings.get("type")
    index = folder / "model.safetensors.index.json"
    if any(folder.glob(TUNED)) or (index.exists() and "up0.net_out" in str(read_json(index).get("weight_map"))):
        return StoredBridge(folder)
    if kind in KINDS:
        require(or_vlm, f"{source} is a vision-language model, not a policy. `deft train --model` can start from it.")
        family = family_on(prefix or "rldx")
        hub_id = None if Path(source).expanduser().is_dir() else str(source).partition("@")[0]
        return StoredVLM(folder, hub_id, family, family.on_vlm[prefix or "rldx"])
    if kind in ("RLDX-1", "RLDX-1.1"):
        return Released(folder)
    if kind in ("pi0", "pi05", "pi0_fast") or "paligemma_variant" in settings or not settings:
        return StoredPi(folder, settings)
    if kind == "openvla":
        return StoredOFT(folder, settings)
    if "rdt" in settings:
        return StoredRDT(folder, settings)
    raise DeftError(f"{source} holds a model of type {kind!r}, which Deft does not know.")
