"""Results that a rerun need not compute again."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from nnunet_mmmsca.files import read_whole_json, write_bytes

FORMAT = 2  # Raise this when a score's definition changes.


class Cache:
    """Maps a description of everything that a result depends on to the result, which must fit in JSON."""

    def __init__(self, known: dict[str, Any]) -> None:
        self.known = known
        self._version = FORMAT, metadata.version("nnunet-mmmsca")

    def get(self, description: object, compute: Callable[[], Any]) -> Any:
        key = hashlib.sha256(repr((self._version, description)).encode()).hexdigest()
        if key not in self.known:
            self.known[key] = compute()
        return self.known[key]


def cache_file(output: Path) -> Path:
    return output.with_name(f".{output.name}.cache")


@contextmanager
def cache_beside(output: Path) -> Iterator[Cache]:
    """A run that fails also keeps what it computed."""
    file = cache_file(output)
    cache = Cache(read_whole_json(file) or {})
    before = len(cache.known)
    try:
        yield cache
    finally:
        if len(cache.known) > before:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(file, json.dumps(cache.known).encode(), shared=True)
