"""Handing a checkpoint to others: on the Hub, or in RLDX-1's released layout."""

from pathlib import Path

import torch

from deft.errors import DeftError, require, require_choice
from deft.files import new_folder, require_empty
from deft.models.rldx.released.export import write_released
from deft.robot.robot import Group, Robot
from deft.runtime.checkpoint import MANIFEST, Checkpoint, open_checkpoint
from deft.runtime.devices import DTYPES


def export(checkpoint: str | Path, out: str | Path, robot: str | None = None, dtype: str = "bfloat16") -> Path:
    """Write a fine-tuned RLDX-1 in the released layout, with its adapters merged."""
    require_choice("dtype", dtype, ("bfloat16", "float32"))
    require_empty(Path(out))
    stored = open_checkpoint(checkpoint)
    require(
        stored.family.name == "rldx", f"Only RLDX has a layout to export to, and {checkpoint} is {stored.family.name}."
    )
    require(
        not stored.knows_advantage, f"{checkpoint} must be told its advantage, which RLDX-1's own code does not do."
    )
    model = stored.load(robot, torch.device("cpu"), DTYPES[dtype])
    with new_folder(Path(out)) as draft:
        write_released(draft, model, stored.vlm, DTYPES[dtype])
    return Path(out)


def push(checkpoint: str | Path, repository: str, public: bool = False) -> str:
    """Upload what acting needs, with a model card, in one commit. Returns the repository's address."""
    from huggingface_hub import CommitOperationAdd, HfApi

    stored, hub = open_checkpoint(checkpoint), HfApi()
    if not isinstance(stored, Checkpoint):
        raise DeftError(f"{checkpoint} was not trained with Deft, so it is not Deft's to push.")
    files = [
        CommitOperationAdd(name, stored.folder / name) for name in (MANIFEST, "model.safetensors", "tokenizer.json")
    ]
    try:
        made = hub.create_repo(repository, private=not public, exist_ok=True)
        is_public = not hub.repo_info(made.repo_id).private
        require(public or not is_public, f"{repository} exists and is public. Pass --public to upload to it anyway.")
        if not hub.file_exists(made.repo_id, "README.md"):  # a card that someone has edited stays
            files.append(CommitOperationAdd("README.md", model_card(stored, made.repo_id).encode()))
        hub.create_commit(made.repo_id, files, commit_message=f"Upload {stored.folder.name}")
    except OSError as error:
        raise DeftError(f"The Hub refused {repository}: {str(error).splitlines()[0]} Try `hf auth login`.") from error
    return str(made)


def model_card(stored: Checkpoint, repository: str) -> str:
    def code(text: object) -> str:
        return "`" + " ".join(str(text).replace("`", "'").replace("|", "/").split()) + "`"

    def groups(found: tuple[Group, ...]) -> str:
        return ", ".join(f"{code(group.name)} ({group.width})" for group in found)

    def row(robot: Robot) -> str:
        cameras = ", ".join(f"{code(camera.name)} {camera.size}" for camera in robot.cameras)
        cells = code(robot.name), f"{robot.fps:g}", cameras, *map(groups, (robot.state, robot.action, robot.physics))
        return f"| {' | '.join(cells)} |"

    window, rows = stored.manifest.config.window, "\n".join(row(s.robot) for s in stored.manifest.scalings)
    return f"""---
library_name: deft
pipeline_tag: robotics
tags: [vision-language-action, {stored.family.name}]
---

# {repository}

A policy of the {stored.family.name} family, trained with Deft on {len(stored.trained_on)} episodes.
It sees frames at steps {list(window.frames)} and
plans {window.horizon} actions. If it began as another model, that model's licence applies to it.

```python
import deft

policy = deft.load("{repository}")
```

| Robot | Steps a second | Cameras | State | Action | Physics |
|---|---|---|---|---|---|
{rows}
"""
