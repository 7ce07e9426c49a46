"""Files and folders that appear whole or not at all."""

import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnunet_mmmsca.errors import MMSCAError


@contextmanager
def atomic_file(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """Yield a path to write. It replaces `path` only if the block succeeds. Others may be writing a `shared` one."""
    partial = path.with_name(path.name + f".{secrets.token_hex(4)}" * shared + ".partial")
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
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        partial = Path(scratch, path.name)  # The scratch folder itself is readable by its owner only.
        partial.mkdir()
        yield partial
        partial.rename(path)


def write_bytes(path: Path, content: bytes, *, shared: bool = False) -> None:
    with atomic_file(path, shared=shared) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: object, *, shared: bool = False) -> None:
    write_bytes(path, (json.dumps(content, indent=4) + "\n").encode(), shared=shared)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise MMSCAError(f"{path} is not valid JSON: {error}") from error


def read_whole_json(path: Path) -> Any:
    """None if it is not there, or if another program is writing it or was killed while it did."""
    try:
        return read_json(path)
    except (FileNotFoundError, MMSCAError):
        return None
