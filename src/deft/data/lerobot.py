"""The files of a LeRobot dataset, v2.0, v2.1 or v3.0. Nothing here writes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from deft.data.tables import Rows, Tables
from deft.data.video import Clip
from deft.errors import require, require_choice
from deft.files import read_json, reading

VERSIONS = ("v2.0", "v2.1", "v3.0")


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
        """By the episode list. The totals in `info.json` go stale with edits, so they are not used."""
        tables = Tables()
        with reading(f"the episode list in {self.root / 'meta'}", pa.ArrowException):
            episodes = [
                Rows(
                    entry["episode_index"],
                    entry["length"],
                    self._path("data_path", entry, "data"),
                    self._clips(entry),
                    tables,
                )
                for entry in self._entries()
            ]
            require(episodes, f"{self.root} has no episodes.")
            require(len({rows.index for rows in episodes}) == len(episodes), f"{self.root} lists an episode twice.")
            return sorted(episodes, key=lambda rows: rows.index)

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
