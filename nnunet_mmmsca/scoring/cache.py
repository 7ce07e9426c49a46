"""Results that a rerun need not compute again."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from nnunet_mmmsca.files import read_whole_json, write_text

FORMAT = 1  # Raise this when a score's definition changes.


class Cache:
    """Maps a description of everything that a result depends on to the result, which must fit in JSON."""

    def __init__(self, known: dict[str, Any]) -> None:
        self.known, self.used = known, set[str]()
        self._version = FORMAT, metadata.version("nnunet-mmmsca")

    def get(self, description: object, compute: Callable[[], Any]) -> Any:
        key = hashlib.sha256(repr((self._version, description)).encode()).hexdigest()
        if key not in self.known:
            self.known[key] = compute()
        self.used.add(key)
        return self.known[key]


@contextmanager
def cache_beside(output: Path) -> Iterator[Cache]:
    """A run that fails keeps what it computed. One that succeeds also drops what it did not use."""
    file = output.with_name(f".{output.name}.cache")
    cache = Cache(read_whole_json(file) or {})
    try:
        yield cache
        cache.known = {key: value for key, value in cache.known.items() if key in cache.used}
    finally:
        if cache.known:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_text(file, json.dumps(cache.known))
