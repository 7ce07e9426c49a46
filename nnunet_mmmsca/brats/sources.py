"""Opening a source (a folder, an archive, a CSV of paths, a datalist or one file), and unpacking archives safely."""

import logging
import lzma
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Literal, NamedTuple

from tqdm import tqdm

from nnunet_mmmsca.brats.datalists import read_datalist
from nnunet_mmmsca.brats.layouts import CaseFiles, group_files, list_below
from nnunet_mmmsca.brats.names import image_stem
from nnunet_mmmsca.brats.tables import read_paths
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.utils.files import scratch_folder
from nnunet_mmmsca.utils.parallel import progress_style

log = logging.getLogger(__name__)


MAX_MEMBERS = 100_000
MAX_EXPANSION = 100  # Uncompressed scans take about 10 times the room of their archive.
ALLOWANCE_BYTES = 2**28

_ARCHIVE = re.compile(r"[^.].*\.(zip|tar|tgz|tar\.(gz|bz2|xz))", re.IGNORECASE)
_MAPPING = re.compile(r"brats.*gli.?mapping.*\.xlsx", re.IGNORECASE)
_BROKEN = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RuntimeError, OSError)


@dataclass(frozen=True)
class Source:
    given: Path
    path: Path  # Absolute, and unpacked.
    groups: list[CaseFiles]
    files: list[Path] = field(default_factory=list)

    @property
    def is_mapping(self) -> bool:
        """Whether it is the organisers' workbook of names, and so has no cases."""
        return self.path.suffix.lower() == ".xlsx" and self.path.is_file()

    @property
    def mappings(self) -> list[Path]:
        """The organisers' workbooks of names: the source itself, or those within it or beside it."""
        if self.is_mapping:
            return [self.path]
        beside = sorted(self.given.absolute().parent.glob("*.xlsx"))
        return [file for file in (*self.files, *beside) if _MAPPING.fullmatch(file.name)]

    @property
    def inputs(self) -> list[Path]:
        """The files that are part of its cases."""
        return [self.path, *(path for group in self.groups for paths in group.files.values() for path in paths)]


@contextmanager
def open_sources(paths: Sequence[Path], *, output: Path, ignore: Sequence[Path] = ()) -> Iterator[list[Source]]:
    """Open the sources. Archives are unpacked beside `output`, whose disk has room for scans, until the block ends.

    No folder in `ignore` is searched, unless it is itself a source.
    """
    with ExitStack() as stack:
        sources = []
        for given in paths:
            unpacked = None
            if given.is_file() and is_archive(given):
                nearest = next(folder for folder in (output.absolute(), *output.absolute().parents) if folder.is_dir())
                scratch = stack.enter_context(scratch_folder(nearest))
                unpack(given, unpacked := Path(scratch, given.name.partition(".")[0]))
            source = read_source(given, unpacked=unpacked, ignore=ignore)
            groups = [group for group in source.groups if group.files or group.folder.resolve() != output.resolve()]
            sources.append(replace(source, groups=groups))
        yield sources


def read_source(given: Path, *, unpacked: Path | None = None, ignore: Sequence[Path] = ()) -> Source:
    if not given.exists():
        raise MMSCAError(f"{given} does not exist.")
    path = Path(os.path.abspath(unpacked or given))  # noqa: PTH100 (a link keeps its own name)
    if path.is_file() and path.suffix.lower() in (".csv", ".tsv"):
        return Source(given, path, read_paths(path))
    if path.is_file() and path.suffix.lower() == ".json":
        return Source(given, path, read_datalist(path))
    listing = list_below(path, ignore=ignore)
    if archives := [file for file in listing.files if is_archive(file)]:
        log.info("%s is not opened, nor any other archive within a source. Name it as a source to use it.", archives[0])
    return Source(given, path, group_files(listing, path), listing.files)


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    kind: Literal["file", "folder", "link"]
    open: Callable[[], IO[bytes] | None]


class _Allowance(NamedTuple):
    size: int
    members: int


def is_archive(path: Path) -> bool:
    return bool(_ARCHIVE.fullmatch(path.name))


def unpack(archive: Path, target: Path, *, suffixes: Sequence[str] = (".csv", ".tsv", ".json", ".xlsx")) -> None:
    """Unpack only folders and plain files, and of the files only volumes and those with these `suffixes`.

    Archives within it are unpacked too, within the same size and file limits, but not any within those.
    """
    left = _unpack(
        archive, target, _Allowance(ALLOWANCE_BYTES + MAX_EXPANSION * archive.stat().st_size, MAX_MEMBERS), suffixes
    )
    for inner in sorted(path for path in target.rglob("*") if path.is_file() and is_archive(path)):
        left = _unpack(inner, inner.with_name(f"{inner.name} unpacked") / inner.name.partition(".")[0], left, suffixes)
        inner.unlink()


def _unpack(archive: Path, target: Path, left: _Allowance, suffixes: Sequence[str]) -> _Allowance:
    target.mkdir(parents=True)
    try:
        for member in tqdm(_list_members(archive), f"Unpacking {archive.name}", unit="file", **progress_style()):
            left = _Allowance(left.size - member.size, left.members - 1)
            if min(left) < 0:
                raise MMSCAError(
                    f"{archive} expands to more than {MAX_EXPANSION} times its size or {MAX_MEMBERS:,} files. "
                    "If you trust it, unpack it yourself."
                )
            _extract(member, target, archive, suffixes)
    except _BROKEN as error:
        raise MMSCAError(f"{archive} cannot be unpacked: {error}") from error
    return left


def _extract(member: _Member, target: Path, archive: Path, suffixes: Sequence[str]) -> None:
    name = PureWindowsPath(member.name)  # Splits at either kind of slash.
    if name.anchor or ".." in name.parts:
        raise MMSCAError(f"{archive} would write {member.name!r}, which is outside its own folder.")
    path = target.joinpath(*name.parts)
    if member.kind == "folder":
        path.mkdir(parents=True, exist_ok=True)
    elif image_stem(path.name) or is_archive(path) or path.suffix.lower() in suffixes:
        if member.kind == "link" or (content := member.open()) is None:
            raise MMSCAError(
                f"In {archive}, {member.name!r} is a link or a device. If you trust it, unpack it yourself."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        with content, path.open("xb") as file:
            shutil.copyfileobj(content, file)


def _list_members(archive: Path) -> Iterator[_Member]:
    """Yield an archive's members. Neither `zipfile` nor `tarfile` reads more of one than its declared size."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                is_folder = info.filename.endswith(("/", "\\"))
                yield _Member(
                    info.filename, info.file_size, "folder" if is_folder else "file", partial(zipped.open, info)
                )
        return
    with tarfile.open(archive) as tar:
        for entry in tar:
            kind: Literal["file", "folder", "link"] = "file" if entry.isreg() else "folder" if entry.isdir() else "link"
            yield _Member(entry.name, entry.size, kind, partial(tar.extractfile, entry))
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes this for the end.
            raise EOFError("it is cut off")
