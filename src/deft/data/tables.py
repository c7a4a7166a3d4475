"""A dataset's parquet files, read a column at a time. Only the last few are kept, so memory does not grow with them."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from deft.data.video import Clip
from deft.errors import require
from deft.files import reading


class Tables:
    def __init__(self) -> None:
        self.column = functools.lru_cache(16)(_read_column)
        self.places = functools.lru_cache(16)(_read_places)
        self.footer = functools.lru_cache(16)(_read_footer)


@dataclass(frozen=True, eq=False)
class Rows:
    """One episode as it is stored."""

    index: int
    length: int
    file: Path
    clips: dict[str, Clip]
    tables: Tables

    def places(self) -> np.ndarray:
        """Of its rows in `file`, found by their episode column and never by position."""
        found = self.tables.places(self.file).get(self.index, np.zeros(0, int))
        holds = f"{self.file} holds {len(found)} rows of episode {self.index}"
        require(len(found) == self.length > 0, f"{holds}, but the episode list says {self.length}.")
        return found

    def columns(self) -> list[str]:
        return self.tables.footer(self.file)[0].schema.to_arrow_schema().names

    def numeric_columns(self) -> list[str]:
        with _open(self.file, self.tables.footer(self.file)[0]) as file:
            return [field.name for field in file.schema_arrow if _is_numeric(field.type)]

    def column(self, name: str) -> np.ndarray:  # [T, d] for numbers, and [T] for anything else
        return self.tables.column(self.file, name)[self.places()]

    def pictures(self, column: str, steps: np.ndarray | None = None, is_raw: bool = False) -> Iterator[np.ndarray]:
        """uint8 [h, w, 3]; or, if `is_raw`, what an image in the table holds."""
        steps = np.arange(self.length) if steps is None else steps
        if column in self.clips:
            return self.clips[column].frames(steps, self.length, lambda: self.column("timestamp")[:, 0].astype(float))
        return self._embedded(column, self.places()[steps], cv2.IMREAD_UNCHANGED if is_raw else cv2.IMREAD_COLOR_RGB)

    def _embedded(self, column: str, places: np.ndarray, mode: int) -> Iterator[np.ndarray]:
        footer, starts = self.tables.footer(self.file)
        with _open(self.file, footer) as file:
            group = functools.lru_cache(1)(lambda i: file.read_row_group(i, [column], use_threads=False)[column])
            for place, i in zip(places, starts.searchsorted(places, "right") - 1, strict=True):
                encoded = group(i)[place - starts[i]]["bytes"].as_py()
                image = cv2.imdecode(np.frombuffer(encoded, np.uint8), mode) if encoded else None
                if image is None:
                    raise ValueError(f"row {place} holds no picture in {column}")
                yield image


@contextmanager
def _open(path: Path, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    require(path.exists(), f"{path} is missing.")
    with (
        reading(f"{path}, which is damaged or cut short", pa.ArrowException, cv2.error),
        pq.ParquetFile(path, metadata=footer) as file,
    ):
        yield file


def _read_footer(path: Path) -> tuple[pq.FileMetaData, np.ndarray]:
    """Also each row group's first row. A footer grows with the episodes, so it must not be parsed for each."""
    with _open(path) as file:
        footer = file.metadata
        return footer, np.cumsum([0] + [footer.row_group(i).num_rows for i in range(footer.num_row_groups)])


def _read_column(path: Path, name: str) -> np.ndarray:
    with _open(path) as file:
        require(name in file.schema_arrow.names, f"{path} has no column {name!r}.")
        column = file.read([name], use_threads=False)[name]
        rows = len(column)
        if not _is_numeric(column.type):
            return np.fromiter(column.to_pylist(), object, rows)
        while hasattr(column.type, "value_type"):
            require(
                len(pc.unique(pc.list_value_length(column))) == 1, f"The rows of {name} in {path} differ in length."
            )
            column = pc.list_flatten(column)
        return column.to_numpy().reshape(rows, -1)


def _read_places(path: Path) -> dict[int, np.ndarray]:
    episodes = _read_column(path, "episode_index").ravel()
    order = episodes.argsort(kind="stable")
    indexes, starts = np.unique(episodes[order], return_index=True)
    return dict(zip(indexes.tolist(), np.split(order, starts[1:]), strict=True))


def _is_numeric(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if hasattr(kind, "value_type"):
        return not pa.types.is_dictionary(kind) and _is_numeric(kind.value_type)
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)
