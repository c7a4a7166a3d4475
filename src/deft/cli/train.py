from dataclasses import fields, make_dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

import deft
from deft.train.recipe import Recipe


def _flag(spec: Any) -> tuple[str, Any, bool | None]:
    """Each setting of a recipe as an option that overrides it, if it is given."""
    if spec.type is bool and spec.default:
        return f"no_{spec.name}", Annotated[bool, tyro.conf.arg(help=f"Do not {spec.metadata['help'].lower()}")], False
    kind, unset = (bool, False) if spec.type is bool else (spec.type | None, None)
    return spec.name, Annotated[kind, tyro.conf.arg(help=spec.metadata["help"], help_behavior_hint="")], unset


Settings: Any = make_dataclass("Settings", [_flag(spec) for spec in fields(Recipe) if spec.metadata])


def main(
    model: str,
    data: list[str],
    out: Path,
    settings: tyro.conf.OmitArgPrefixes[Settings],
    recipe: str | None = None,
    robot: tuple[str, ...] = (),
    device: str | None = None,
) -> None:
    """Train a policy on recordings. The same command again resumes.

    Args:
        model: A preset, such as rldx-tiny, rldx-2b, pi05-tiny or rt2-small; or the folder or Hub id of a checkpoint or
            of a vision-language model. rt2:, oft:, pi0:, pi05: or pi0-fast: before the latter chooses that family.
        data: LeRobot datasets: folders or Hub ids.
        out: The run's folder.
        settings: These override the recipe.
        recipe: small, finetune, lora, midtrain, pretrain, pi05-pretrain, pi05-posttrain, rdt or a TOML file. The
            default depends on the model.
        robot: A TOML file that overrides what is inferred about the robot; or one for each dataset, with - for none.
        device: By default the GPU, if there is one.
    """
    given = {name: value for name, value in vars(settings).items() if value is not False}
    overrides = {name.removeprefix("no_"): False if name.startswith("no_") else value for name, value in given.items()}
    print(f"Saved {deft.train_policy(model, data, out, recipe=recipe, robot=robot, device=device, **overrides)}")
