"""The files of a LeRobot dataset, v2.0, v2.1 or v3.0. Nothing here writes."""

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from deft.data.video import Clip
from deft.errors import require, require_choice
from deft.files import read_json, reading

VERSIONS = ("v2.0", "v2.1", "v3.0")


@dataclass(frozen=True, eq=False)
class Rows:
    """One episode as it is stored."""

    index: int
    file: Path
    numbers: np.ndarray
    """Its rows' places in `file`."""
    columns: dict[str, np.ndarray]  # [T, d]
    clips: dict[str, Clip]

    def pictures(self, column: str) -> Iterator[np.ndarray]:  # uint8 [h, w, 3]
        if column in self.clips:
            with reading(self.file):
                return self.clips[column].frames(self.columns["timestamp"][:, 0].astype(float))
        return self._embedded(column)

    def _embedded(self, column: str) -> Iterator[np.ndarray]:
        with reading(self.file, pa.ArrowException, cv2.error), pq.ParquetFile(self.file) as file:
            starts = np.cumsum([0] + [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)])
            group = functools.lru_cache(1)(lambda i: file.read_row_group(i, [column], use_threads=False)[column])
            for number, i in zip(self.numbers, starts.searchsorted(self.numbers, "right") - 1, strict=True):
                encoded = group(i)[number - starts[i]]["bytes"].as_py()
                image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB) if encoded else None
                if image is None:
                    raise ValueError(f"row {number} holds no picture in {column}")
                yield image


class LeRobotFiles:
    def __init__(self, root: Path) -> None:
        require((root / "meta/info.json").exists(), f"{root} is not a LeRobot dataset: it has no meta/info.json.")
        self.root, self.info = root, read_json(root / "meta/info.json")
        self.modality = read_json(path) if (path := root / "meta/modality.json").exists() else {}
        with reading(root / "meta/info.json"):
            require_choice("LeRobot format version", self.info["codebase_version"], VERSIONS)
            self.features: dict[str, dict[str, Any]] = self.info["features"]
            self.videos = [key for key, feature in self.features.items() if feature["dtype"] == "video"]
        self.is_v3 = self.info["codebase_version"] == "v3.0"

    def tasks(self) -> dict[int, str]:
        path = self.root / ("meta/tasks.parquet" if self.is_v3 else "meta/tasks.jsonl")
        with reading(path, pa.ArrowException):
            rows = pq.read_table(path).to_pylist() if self.is_v3 else _read_lines(path)
            return {row["task_index"]: row["task"] if "task" in row else row["__index_level_0__"] for row in rows}

    def episodes(self) -> list[Rows]:
        """Found by their index column, never by position: edits leave gaps, and totals go stale."""
        episodes, table = [], functools.lru_cache(1)(_read_numbers)
        with reading(f"the episode list in {self.root / 'meta'}", pa.ArrowException):
            for entry in sorted(self._entries(), key=lambda entry: entry["episode_index"]):
                index, file = entry["episode_index"], self._path("data_path", entry, "data")
                columns = table(file)
                with reading(file):
                    numbers = np.flatnonzero(columns["episode_index"][:, 0] == index)
                require(
                    len(numbers) == entry["length"] > 0,
                    f"{file} holds {len(numbers)} rows of episode {index}, but the list says {entry['length']}.",
                )
                own = {key: values[numbers] for key, values in columns.items()}
                episodes.append(Rows(index, file, numbers, own, self._clips(entry)))
        require(episodes, f"{self.root} has no episodes.")
        return episodes

    def _entries(self) -> Iterator[dict[str, Any]]:
        if not self.is_v3:
            yield from _read_lines(self.root / "meta/episodes.jsonl")
        for path in sorted(self.root.glob("meta/episodes/*/*.parquet")) if self.is_v3 else ():
            with reading(path, pa.ArrowException):
                names = [name for name in pq.read_schema(path).names if not name.startswith("stats/")]
                yield from pq.read_table(path, columns=names).to_pylist()

    def _clips(self, entry: dict[str, Any]) -> dict[str, Clip]:
        return {
            key: Clip(
                self._path("video_path", entry, f"videos/{key}", video_key=key),
                *(entry[f"videos/{key}/{edge}_timestamp"] for edge in ("from", "to") if self.is_v3),
            )
            for key in self.videos
            if not self.is_v3 or f"videos/{key}/file_index" in entry
        }

    def _path(self, template: str, entry: dict[str, Any], prefix: str, **fields: object) -> Path:
        index = entry["episode_index"]
        if self.is_v3:
            fields |= {name: entry[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        else:
            fields |= {"episode_index": index, "episode_chunk": index // self.info["chunks_size"]}
        # Not `str.format`, which would follow attributes named by the file.
        filled = re.sub(r"{(\w+)(?::(\d{0,2}d))?}", lambda m: format(fields[m[1]], m[2] or ""), self.info[template])
        path = Path(filled)
        require(not path.is_absolute() and ".." not in path.parts, f"{template} leads outside {self.root}: {path}")
        return self.root / path


def _read_lines(path: Path) -> list[dict[str, Any]]:
    with reading(path):
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def _read_numbers(path: Path) -> dict[str, np.ndarray]:
    """Each column of numbers, or of lists of one length, as [rows, d]."""
    require(path.exists(), f"{path} is missing.")
    columns = {}
    with reading(f"{path}, which is damaged or cut short", pa.ArrowException), pq.ParquetFile(path) as file:
        table = file.read([field.name for field in file.schema_arrow if _is_numeric(field.type)])
        for name, column in zip(table.column_names, table.columns, strict=True):
            is_even = True
            while hasattr(column.type, "value_type"):
                is_even &= len(pc.unique(pc.list_value_length(column))) == 1
                column = pc.list_flatten(column)
            if is_even and len(column):
                columns[name] = column.to_numpy().reshape(len(table), -1)
    return columns


def _is_numeric(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if hasattr(kind, "value_type"):
        return not pa.types.is_dictionary(kind) and _is_numeric(kind.value_type)
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)
