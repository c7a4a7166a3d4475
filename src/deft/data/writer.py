"""Writing LeRobot v3.0 datasets, with pictures stored losslessly in the tables, or as given videos."""

import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from deft.data.depth import CALIBRATION, DEPTH
from deft.errors import require
from deft.files import new_folder, write_json
from deft.robot.depth import View, in_millimetres
from deft.robot.robot import ActionGroup, Group, Robot
from deft.robot.scaling import Signals

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_PER_CHUNK = 1000
FILE_MEGABYTES = 100
COUNTERS = ("frame_index", "episode_index", "index", "task_index")
# LeRobot reads the task list with pandas, and takes the text from the frame's index.
PANDAS_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": pandas, "numpy_type": numpy, "metadata": None}
        for name, pandas, numpy in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}


@dataclass(frozen=True)
class Recording:
    """One episode. Each array has a row for each step."""

    instruction: str | Sequence[str]
    """For all steps, or for each."""
    images: Mapping[str, Any]  # uint8 [T, h, w, 3], or the `Path` of an H.264 video of the episode
    state: Signals  # [T, d]
    action: Signals
    physics: Signals = field(default_factory=dict)
    columns: Signals = field(default_factory=dict)
    """Anything else, by column name: numbers [T] or [T, ...], or text [T]. `Episode.column` reads it back."""
    views: Mapping[str, View] = field(default_factory=dict)
    """For each camera that has depth: metres [T, h, w], and its calibration at each step."""


def write_dataset(folder: Path, robot: Robot, recordings: Iterable[Recording]) -> None:
    """The folder appears only when it is complete."""
    with new_folder(folder) as root:
        tasks: dict[str, int] = {}
        entries: list[dict[str, Any]] = []
        pending: list[pa.Table] = []
        numbers, frames, files, others = [], 0, 0, {}
        for recording in recordings:
            if sum(table.nbytes for table in pending) > FILE_MEGABYTES * 1e6:
                _write(root / DATA_PATH.format(**_place(files)), pending)
                pending, files = [], files + 1
            texts = [recording.instruction] if isinstance(recording.instruction, str) else recording.instruction
            table = _table(
                robot, recording, len(entries), frames, [tasks.setdefault(text, len(tasks)) for text in texts]
            )
            pending.append(table)
            others = {name: _feature(np.asarray(values)) for name, values in _others(recording).items()}
            numbers.append(_vectors(robot, recording))
            entries.append(
                {"episode_index": len(entries), "tasks": list(dict.fromkeys(texts)), "length": len(table)}
                | {"dataset_from_index": frames, "dataset_to_index": (frames := frames + len(table))}
                | {f"data/{name}": number for name, number in _place(files).items()}
                | {f"meta/episodes/{name}": number for name, number in _place(0).items()}
                | _copy_videos(root, recording, len(entries), len(table) / (robot.fps or 1))
            )
        require(entries, "There are no episodes to write.")
        _write(root / DATA_PATH.format(**_place(files)), pending)
        _write(root / "meta/episodes/chunk-000/file-000.parquet", [pa.Table.from_pylist(entries)])
        task_table = pa.table({"task_index": list(tasks.values()), "task": list(tasks)})
        _write(root / "meta/tasks.parquet", [task_table.replace_schema_metadata({"pandas": json.dumps(PANDAS_INDEX)})])
        write_json(root / "meta/info.json", _info(robot, len(entries), frames, len(tasks), others, _videos(recording)))
        write_json(root / "meta/modality.json", _modality(robot))
        write_json(root / "meta/stats.json", _statistics(numbers))


def _videos(recording: Recording) -> dict[str, Path]:
    return {f"observation.images.{name}": path for name, path in recording.images.items() if isinstance(path, Path)}


def _copy_videos(root: Path, recording: Recording, episode: int, seconds: float) -> dict[str, float]:
    """Returns their part of the episode's entry."""
    entry: dict[str, float] = {}
    for key, path in _videos(recording).items():
        (copy := root / VIDEO_PATH.format(video_key=key, **_place(episode))).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
        facts = {**_place(episode), "from_timestamp": 0.0, "to_timestamp": seconds}
        entry |= {f"videos/{key}/{name}": value for name, value in facts.items()}
    return entry


def _place(file: int) -> dict[str, int]:
    return {"chunk_index": file // FILES_PER_CHUNK, "file_index": file % FILES_PER_CHUNK}


def _write(path: Path, tables: list[pa.Table]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(path, tables[0].schema) as writer:
        for table in tables:  # one row group each, so that an episode is read alone
            writer.write_table(table)


def _vectors(robot: Robot, recording: Recording) -> dict[str, np.ndarray]:
    parts = {"observation.state": (robot.state, recording.state), "action": (robot.action, recording.action)}
    return {
        column: np.concatenate([signals[group.name] for group in groups], 1, dtype=np.float32)
        for column, (groups, signals) in parts.items()
    }


def _others(recording: Recording) -> dict[str, np.ndarray]:
    sensed = {f"observation.{name}": x for name, x in recording.physics.items()}
    for name, view in recording.views.items():
        sensed |= {column.format(name): getattr(view, kind) for kind, column in CALIBRATION.items()}
    return {name: x.astype(np.float32) for name, x in sensed.items()} | dict(recording.columns)


def _pictures(images: Iterable[np.ndarray]) -> pa.Array:
    encoded = [{"bytes": cv2.imencode(".png", image)[1].tobytes()} for image in images]
    return pa.array(encoded, pa.struct({"bytes": pa.binary(), "path": pa.string()}))


def _table(robot: Robot, recording: Recording, episode: int, first: int, tasks: list[int]) -> pa.Table:
    columns = {name: _nested(values) for name, values in _vectors(robot, recording).items()}
    steps = np.arange(len(columns["action"]))
    for name in (name for name in robot.camera_names if not isinstance(recording.images[name], Path)):
        columns[f"observation.images.{name}"] = _pictures(image[..., ::-1] for image in recording.images[name])
    for name in robot.depth_names:
        columns[DEPTH.format(name)] = _pictures(map(in_millimetres, recording.views[name].depth))
    counters = steps, np.full_like(steps, episode), first + steps, np.broadcast_to(tasks, steps.shape).copy()
    columns["timestamp"] = (steps / (robot.fps or 1)).astype(np.float32)
    columns |= {name: _nested(np.asarray(values)) for name, values in _others(recording).items()}
    return pa.table(columns | dict(zip(COUNTERS, counters, strict=True)))


def _nested(values: np.ndarray) -> pa.Array:
    """LeRobot stores one number as a scalar, and more as nested lists."""
    array = pa.array(values.ravel())
    for size in reversed(values.shape[1:]) if values.size > len(values) else ():
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _feature(values: np.ndarray) -> dict[str, Any]:
    kind = "string" if values.dtype.kind in "UO" else values.dtype.name
    return {"dtype": kind, "shape": list(values.shape[1:]) if values.size > len(values) else [1], "names": None}


def _info(
    robot: Robot, episodes: int, frames: int, tasks: int, others: dict[str, Any], videos: Mapping[str, Path]
) -> dict[str, Any]:
    def vector(groups: tuple[Group, ...]) -> dict[str, Any]:
        names = [label for g in groups for label in g.labels or (f"{g.name}_{i}" for i in range(g.width))]
        return {"dtype": "float32", "shape": [len(names)], "names": names}

    features = {"observation.state": vector(robot.state), "action": vector(robot.action)}
    for camera in robot.cameras:
        shape, axes = [*(camera.size or ()), 3], ["height", "width", "channels"]
        key = f"observation.images.{camera.name}"
        features[key] = {"dtype": "video" if key in videos else "image", "shape": shape, "names": axes}
        if camera.depth:
            info = {"is_depth_map": True, "depth_unit": "mm"}
            features[DEPTH.format(camera.name)] = {
                "dtype": "image",
                "shape": [*shape[:2], 1],
                "names": axes,
                "info": info,
            }
    for name in ("timestamp", *COUNTERS):
        features[name] = {"dtype": "int64" if name in COUNTERS else "float32", "shape": [1], "names": None}
    return {
        "codebase_version": "v3.0",
        "robot_type": robot.name,
        "fps": int(robot.fps) if robot.fps and robot.fps % 1 == 0 else robot.fps,
        "total_episodes": episodes,
        "total_frames": frames,
        "total_tasks": tasks,
        "chunks_size": FILES_PER_CHUNK,
        "data_files_size_in_mb": FILE_MEGABYTES,
        "splits": {"train": f"0:{episodes}"},
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH if videos else None,
        "features": features | others,
    }


def _modality(robot: Robot) -> dict[str, Any]:
    content = {"state": _slices(robot.state), "action": _slices(robot.action)}
    for group in robot.physics:
        sense, _, name = group.name.partition(".")
        content.setdefault(sense, {})[name] = {
            "original_key": f"observation.{group.name}",
            "start": 0,
            "end": group.width,
        }
    return content


def _slices(groups: tuple[Group, ...]) -> dict[str, Any]:
    ends = np.cumsum([group.width for group in groups]).tolist()
    return {
        g.name: {"start": end - g.width, "end": end, "absolute": not (isinstance(g, ActionGroup) and g.delta)}
        for g, end in zip(groups, ends, strict=True)
    }


def _statistics(episodes: list[dict[str, np.ndarray]]) -> dict[str, Any]:
    content = {}
    for name in episodes[0]:
        x = np.concatenate([episode[name] for episode in episodes], dtype=float)
        found = {"min": x.min(0), "max": x.max(0), "mean": x.mean(0), "std": x.std(0), "count": np.array([len(x)])}
        found |= {f"q{percent:02}": np.percentile(x, percent, axis=0) for percent in (1, 10, 50, 90, 99)}
        content[name] = {key: value.tolist() for key, value in found.items()}
    return content
