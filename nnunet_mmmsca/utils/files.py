"""Atomic writing of files and folders, scratch folders, and JSON files."""

import json
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from filelock import FileLock

from nnunet_mmmsca.errors import MMSCAError

_SCRATCH = re.compile(r"\.(partial|unpacked)-\w{8}")
_IN_USE = ".lock"
_SECONDS_TO_LOCK = 60  # An empty scratch folder may be one whose process has only just made it.

type JsonObject = dict[str, Any]  # The plans, a dataset.json, or a part of such a file.

type PathLike = str | os.PathLike[str]


def as_list[Item: PathLike](given: Item | Sequence[Item]) -> list[Item]:
    """Return a list, where a caller may give one path or name in place of several."""
    return [cast(Item, given)] if isinstance(given, str | os.PathLike) else list(given)


def as_paths(given: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(each) for each in as_list(given)]


@contextmanager
def atomic_file(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """Yield a path to write. It replaces `path` only if the block succeeds. `shared` allows concurrent writers."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial" if shared else f"{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. It becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(path.parent) as scratch:
        partial = scratch / path.name  # The scratch folder itself is readable by its owner only.
        partial.mkdir()
        yield partial
        partial.rename(path)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder that lasts for the block. If its process is killed, the next one here removes it."""
    remove_abandoned_scratch(parent)
    with (
        tempfile.TemporaryDirectory(prefix=".partial-", dir=parent, ignore_cleanup_errors=True) as scratch,
        FileLock(Path(scratch, _IN_USE)),
    ):
        yield Path(scratch)


def remove_abandoned_scratch(parent: Path) -> None:
    for folder in parent.glob(".*-*"):
        with suppress(OSError):  # It is in use, has just been removed, or is another user's.
            if _SCRATCH.fullmatch(folder.name) and (any(folder.iterdir()) or _age(folder) > _SECONDS_TO_LOCK):
                FileLock(folder / _IN_USE, timeout=0).acquire().lock.release()
                shutil.rmtree(folder)


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def write_bytes(path: Path, content: bytes, *, shared: bool = False) -> None:
    with atomic_file(path, shared=shared) as partial:
        partial.write_bytes(content)


def write_json(path: Path, content: object, *, shared: bool = False) -> None:
    write_bytes(path, (json.dumps(content, indent=4) + "\n").encode(), shared=shared)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise MMSCAError(f"{path} is not valid JSON: {error}") from error


def read_json_if_complete(path: Path) -> Any:
    """Read a JSON file, or return None if it is missing or incomplete: still being written, or cut off by a kill."""
    try:
        return read_json(path)
    except (FileNotFoundError, MMSCAError):
        return None
