"""Folders of long jobs, which the same command resumes and any other is kept out of."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from deft.errors import DeftError, require
from deft.files import read_json, require_empty, write_json

SETTINGS = "run.json"


def is_resumed(folder: Path, settings: dict[str, Any], name: str = SETTINGS, ignoring: str = "") -> bool:
    """Whether `folder` holds this very job. One that holds anything else is refused."""
    if not (folder / name).exists():
        require_empty(folder)
        return False
    stored, asked = read_json(folder / name), json.loads(json.dumps(settings))
    pairs = {key: (stored.get(key, "not set"), asked.get(key, "not set")) for key in stored | asked if key != ignoring}
    changes = [f"{key} was {before}, now {now}" for key, (before, now) in pairs.items() if before != now]
    require(
        not changes, f"{folder} holds another run ({'; '.join(changes)}). Repeat its command, or choose another folder."
    )
    return True


@contextmanager
def claim(folder: Path, settings: dict[str, Any], name: str = SETTINGS) -> Iterator[None]:
    """Make or reopen a job's folder, and keep other processes out of it."""
    if not is_resumed(folder, settings, name):
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / name, settings)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise DeftError(f"Another process is working in {folder}.") from error
    with lock:
        remove_drafts(folder)
        yield


def remove_drafts(folder: Path) -> None:
    """Those that a killed process left."""
    for draft in folder.glob(".*.partial*"):
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
