"""LIBERO's and robomimic's HDF5 demonstrations, as a LeRobot dataset."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deft.data.writer import Recording, write_dataset
from deft.errors import require
from deft.extras import import_extra
from deft.files import reading
from deft.progress import progress
from deft.robot.robot import ActionGroup, Camera, Group, Robot, widths
from deft.robot.scaling import split

LIBERO_STATE = ("ee_pos", "ee_ori", "gripper_states")
# The robot's own readings. `object` and `states` are the simulator's secrets, which no real robot would have.
ROBOMIMIC_STATE = r"robot\d_(eef_pos|eef_quat|gripper_qpos)"


def import_hdf5(sources: str | Path | Sequence[str | Path], out: str | Path, instruction: str | None = None) -> Path:
    """Convert files, or folders of them. `instruction` is for files that hold none, as robomimic's do not."""
    paths = [Path(source) for source in ([sources] if isinstance(sources, str | Path) else sources)]
    files = [
        file
        for path in paths
        for file in (
            sorted(p for p in path.iterdir() if p.suffix.lower() in (".hdf5", ".h5")) if path.is_dir() else [path]
        )
    ]
    require(files, f"There are no .hdf5 files in {', '.join(map(str, paths))}.")
    demonstrations = _read_all(files, instruction)
    robot, first = next(demonstrations)

    def checked() -> Iterator[Recording]:
        for other, recording in demonstrations:
            require(other == robot, f"The files hold different robots or cameras: {robot} and {other}")
            yield recording

    write_dataset(Path(out), robot, itertools.chain([first], checked()))
    return Path(out)


def _read_all(files: Sequence[Path], instruction: str | None) -> Iterator[tuple[Robot, Recording]]:
    h5py = import_extra("h5py", "hdf5")
    with progress("Importing", len(files)) as report:
        for done, path in enumerate(files):
            with reading(path), h5py.File(path, "r") as file:
                data = _member(file, "data")
                names = sorted(
                    (name for name in data if re.fullmatch(r"demo_\d+", name)), key=lambda name: int(name[5:])
                )
                require(names, f"{path} holds no data/demo_N groups.")
                for i, name in enumerate(names):
                    yield _read(path, data.attrs, _member(data, name), instruction)
                    report(done + (i + 1) / len(names))


def _read(path: Path, facts: Any, demo: Any, instruction: str | None) -> tuple[Robot, Recording]:
    settings = json.loads(facts.get("env_args", "{}")).get("env_kwargs", {})
    stated = json.loads(facts.get("problem_info", "{}")).get("language_instruction")
    stated = stated or json.loads(demo.attrs.get("ep_meta", "{}")).get("lang")
    text = "".join(stated).strip('"') if stated else instruction or ""
    require(text, f"{path} holds no instruction. Give one with --instruction.")
    seen, actions = _member(demo, "obs"), _member(demo, "actions")[:]
    is_libero = set(LIBERO_STATE) <= set(seen)
    names = LIBERO_STATE if is_libero else sorted(name for name in seen if re.fullmatch(ROBOMIMIC_STATE, name))
    require(names, f"{path} has no end-effector readings among {list(seen)}.")
    state = {name: _member(seen, name)[:] for name in names}
    images = {
        re.sub("_(rgb|image)$", "", key): _member(seen, key)[:] for key in seen if key.endswith(("_rgb", "_image"))
    }
    if is_libero:  # stored as OpenGL drew them; LIBERO's evaluation clients turn theirs by half a circle too
        images = {name: frames[:, ::-1, ::-1] for name, frames in images.items()}
    for name, rows in (state | images).items():
        require(
            len(rows) == len(actions), f"{path}{demo.name} has {len(rows)} steps of {name} and {len(actions)} actions."
        )
        require(
            name in state or (rows.dtype == np.uint8 and rows.shape[3:] == (3,)), f"{name} in {path} is not uint8 RGB."
        )

    is_delta = (settings.get("controller_configs") or {}).get("control_delta", True)
    groups = [ActionGroup("action", actions.shape[1])]
    if actions.shape[1] % 7 == 0:  # for each arm, a pose and a gripper
        arms = [f"robot{i}_" for i in range(actions.shape[1] // 7)] if actions.shape[1] > 7 else [""]
        groups = [
            g for arm in arms for g in (ActionGroup(f"{arm}eef", 6, delta=is_delta), ActionGroup(f"{arm}gripper", 1))
        ]
    robot = Robot(
        "_".join(np.atleast_1d(settings.get("robots", "panda"))).lower(),
        tuple(Camera(name, frames.shape[1:3]) for name, frames in images.items()),
        tuple(Group(name, rows.shape[1]) for name, rows in state.items()),
        tuple(groups),
        fps=settings.get("control_freq", 20),
    )
    return robot, Recording(text, images, state, split(actions, widths(robot.action)))


def _member(group: Any, name: str) -> Any:
    """HDF5 can point at any file on the machine, whose bytes would then be copied into the dataset."""
    where = f"{group.file.filename}: {name}"
    require(type(group.get(name, getlink=True)).__name__ != "ExternalLink", f"{where} lies in another file.")
    member = group[name]
    is_inside = member.file == group.file and not (
        getattr(member, "external", None) or getattr(member, "is_virtual", False)
    )
    require(is_inside, f"{where} lies in another file.")
    return member
