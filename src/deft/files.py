"""Reading files with errors that name them, and writing folders whole or not at all."""

import json
import os
import shutil
import tomllib
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from deft.errors import DeftError, require

T = TypeVar("T")
MAX_SETTINGS_BYTES = 256 << 20


@contextmanager
def reading(path: object, *errors: type[Exception]) -> Iterator[None]:
    """Blame `path` for whatever goes wrong while its content is read and taken apart."""
    errors += (OSError, ValueError, TypeError, AttributeError, IndexError, RecursionError)
    try:
        yield
    except DeftError:
        raise
    except FileNotFoundError as error:
        raise DeftError(f"{error.filename or path} is missing.") from error
    except KeyError as error:
        raise DeftError(f"{path} has no entry {error}.") from error
    except errors as error:
        raise DeftError(f"Cannot read {path}: {error}") from error


@contextmanager
def writing(path: object, *errors: type[Exception]) -> Iterator[None]:
    errors += (OSError,)
    try:
        yield
    except errors as error:
        raise DeftError(f"Cannot write to {path}: {error}. What was saved there before is whole.") from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        content = json.loads(_read_limited(path))
    require(isinstance(content, dict), f"{path} should hold a JSON object.")
    return content


def read_toml(path: Path) -> dict[str, Any]:
    """Top-level keys may be typed in any case, and with dashes."""
    with reading(path):
        content = tomllib.loads(_read_limited(path).decode("utf-8-sig"))
    return {key.lower().replace("-", "_"): value for key, value in content.items()}


def _read_limited(path: Path) -> bytes:
    require(path.stat().st_size <= MAX_SETTINGS_BYTES, f"{path} is over the limit of {MAX_SETTINGS_BYTES >> 20} MB.")
    return path.read_bytes()


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def parse(kind: type[T], content: object, source: object) -> T:
    """Build the dataclass `kind` from JSON or TOML content, refusing wrong types and unknown keys."""
    import pydantic

    try:
        return pydantic.TypeAdapter(kind).validate_python(content, extra="forbid")
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise DeftError(f"{source}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def require_empty(folder: Path) -> None:
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} already holds something else, and Deft never overwrites. Choose another folder.",
    )


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a draft that becomes `folder` in one rename, once all of it is on the disk."""
    require_empty(folder)
    folder = folder.resolve()
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            _finish(path, draft.stat().st_mode)
        draft.replace(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a draft, with the same suffix, that becomes `path` once it is written."""
    require(not path.exists(), f"{path} already exists, and Deft never overwrites. Choose another name.")
    with replaced_file(path) as draft:
        yield draft


@contextmanager
def replaced_file(path: Path) -> Iterator[Path]:
    """The same, for a file of Deft's own that a newer one supersedes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}.partial.{path.name}")
    draft.touch()
    usual = draft.stat().st_mode
    draft.unlink()
    try:
        yield draft
        _finish(draft, usual)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _finish(path: Path, mode: int) -> None:
    """safetensors ignores the umask, so a server's account could not read a checkpoint."""
    with suppress(PermissionError):  # a drive that keeps no modes
        path.chmod(mode & 0o666)
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def cache_folder() -> Path:
    folder = Path(os.environ.get("DEFT_CACHE") or platformdirs.user_cache_dir("deft"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def locate(source: str | Path, repo_type: str, patterns: Sequence[str] = ()) -> Path:
    """A local folder as it is, or the files of a Hub repository `owner/name[@revision]` that match `patterns`."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    require(not path.exists(), f"{source} is a file. Give the folder of the {repo_type}.")
    # A mistyped `runs/mug` must not fetch a stranger's repository of that name.
    is_local = isinstance(source, Path) or len(path.parts) != 2 or path.parent.is_dir() or source.startswith(".")
    require(not is_local, f"There is no folder {source}.")

    from huggingface_hub import snapshot_download

    repository, _, revision = str(source).partition("@")
    try:
        return Path(
            snapshot_download(
                repository, repo_type=repo_type, revision=revision or None, allow_patterns=list(patterns) or None
            )
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise DeftError(f"{source} is not a folder, and the Hub did not provide it: {reason}") from error
