"""A command's output files, in a folder that may also hold the user's own."""

import hashlib
import itertools
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from nnunet_mmmsca.errors import MMSCAError, format_names
from nnunet_mmmsca.utils.cache import cache_file
from nnunet_mmmsca.utils.files import read_json_if_complete, write_bytes, write_json

log = logging.getLogger(__name__)

REPLACED = "replaced"
_FIRST_COLUMNS = (b"model,", b"case,region,", b"region,")


class OutputFiles:
    """Output files, overwritten only if unchanged since we wrote them. Their digests are hidden beside `table`.

    A file of ours that was edited is moved to `replaced/`. Anyone else's is refused or, with `move_others`, moved too.
    """

    def __init__(self, table: Path, *, move_others: bool = False) -> None:
        self._folder, self._record = table.parent, table.with_name(f".{table.name}.sha256")
        recorded: dict[str, str] = (
            read_json_if_complete(self._record) or {}
        )  # It may have come with someone else's report.
        self._digests = {name: digest for name, digest in recorded.items() if _stays_within(Path(name))}
        self._move_others = move_others
        self._before_digests = cache_file(table).exists() and not self._record.exists()  # Format 1 kept only a cache.

    def require_free(self, names: Iterable[str]) -> None:
        if taken := [str(self._folder / name) for name in names if self._is_someone_elses(name)]:
            raise MMSCAError(
                f"{format_names(taken)} would be overwritten, and mmsca did not write that. Choose another -o."
            )

    def write(self, contents: Mapping[str, bytes], *, keep_earlier: bool = False) -> None:
        """Write `contents` by relative path. Remove other earlier output, which would be mistaken for this run's."""
        self.require_free(contents)
        edited = [
            name
            for name in sorted(self._digests.keys() | contents.keys())
            if (file := self._folder / name).is_file()
            and (content := file.read_bytes())
            and content != contents.get(name)
            if keep_earlier or _sha256(content) != self._digests.get(name)
        ]
        if edited:
            backup = move_to_replaced(self._folder, edited)
            log.warning("Kept in %s, since someone may have edited them: %s.", backup, format_names(edited, limit=5))
        for name in self._digests.keys() - contents.keys():
            (self._folder / name).unlink(missing_ok=True)
        self._digests = {name: _sha256(content) for name, content in contents.items()}
        self._folder.mkdir(parents=True, exist_ok=True)
        write_json(self._record, self._digests, shared=True)  # First, so that no file is unrecorded if we are killed.
        for name, content in contents.items():
            (self._folder / name).parent.mkdir(exist_ok=True)
            write_bytes(self._folder / name, content, shared=True)

    def remove(self, name: str) -> None:
        """Delete a file, or move it to `replaced/` if it is not as we wrote it."""
        self._digests.setdefault(name, "")
        self.write({})
        self._record.unlink()

    def _is_someone_elses(self, name: str) -> bool:
        file = self._folder / name
        if self._move_others or name in self._digests or not file.exists() or not file.stat().st_size:
            return False
        return not self._before_digests or (file.suffix == ".csv" and not file.read_bytes().startswith(_FIRST_COLUMNS))


def move_to_replaced(folder: Path, names: Iterable[str]) -> Path:
    """Move these files to the first numbered folder in `replaced/` that has none of them, and return it."""
    names = list(names)
    candidates = (folder / REPLACED / str(number) for number in itertools.count(1))
    backup = next(each for each in candidates if not any((each / name).exists() for name in names))
    for name in names:
        (backup / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(backup / name)
    return backup


def _stays_within(name: Path) -> bool:
    return not name.anchor and ".." not in name.parts


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
