"""Digests, and a cache of results that a rerun need not compute again."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from importlib import metadata
from pathlib import Path
from typing import cast

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.utils.files import JsonObject, read_json_if_complete, write_bytes

FORMAT = 2  # Raise this when a score's definition changes.


def digest(content: object) -> str:
    """Return the SHA-256 of JSON data, which may also hold dataclasses and paths. No class's name affects it."""

    def plain(value: object) -> object:
        return vars(value) if is_dataclass(value) else os.fspath(cast(Path, value))

    return hashlib.sha256(json.dumps(content, sort_keys=True, default=plain).encode()).hexdigest()


def format_1_digest(literal: str) -> str:
    """Return the SHA-256 of a Python literal, as some folder names and files of format 1 hold it.

    Tests pin each use. New code should use `digest`.
    """
    return hashlib.sha256(literal.encode()).hexdigest()


def file_digest(*paths: Path) -> str:
    """Return the SHA-256 of the files' contents, one after the other."""
    total = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                while block := file.read(2**20):
                    total.update(block)
        except FileNotFoundError as error:
            raise MMSCAError(f"{path} is missing.") from error
        except OSError as error:
            raise MMSCAError(f"{path} cannot be read: {error.strerror}.") from error
    return total.hexdigest()


class Cache:
    """A map from everything that a result depends on to the result, which must be JSON-serialisable."""

    def __init__(self, known: JsonObject) -> None:
        self.known = known
        self._version = FORMAT, metadata.version("nnunet-mmmsca")

    def get[Result](self, description: object, compute: Callable[[], Result]) -> Result:
        key = digest((self._version, description))
        if key not in self.known:
            self.known[key] = compute()
        return self.known[key]


def cache_file(output: Path) -> Path:
    return output.with_name(f".{output.name}.cache")


@contextmanager
def cache_beside(output: Path) -> Iterator[Cache]:
    """Yield the cache stored beside `output`. New results are saved even if the block fails."""
    file = cache_file(output)
    cache = Cache(read_json_if_complete(file) or {})
    before = len(cache.known)
    try:
        yield cache
    finally:
        if len(cache.known) > before:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(file, json.dumps(cache.known).encode(), shared=True)
