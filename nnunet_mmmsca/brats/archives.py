"""Unpacking a downloaded `.zip` or `.tar`, within its target and within limits."""

import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Literal, NamedTuple

from tqdm import tqdm

from nnunet_mmmsca.brats.names import image_stem
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.parallel import progress_style

MAX_MEMBERS = 100_000
MAX_EXPANSION = 100  # Uncompressed scans take about 10 times the room of their archive.
ALLOWANCE_BYTES = 2**28

_ARCHIVE = re.compile(r"[^.].*\.(zip|tar|tgz|tar\.(gz|bz2|xz))", re.IGNORECASE)
_BROKEN = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RuntimeError, OSError)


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


def unpack(archive: Path, target: Path) -> None:
    """Writes only folders and plain files, and of those only volumes and the files that describe them.

    Archives within it are unpacked too, out of the same allowance, but not any within those.
    """
    left = _unpack(archive, target, _Allowance(ALLOWANCE_BYTES + MAX_EXPANSION * archive.stat().st_size, MAX_MEMBERS))
    for inner in sorted(path for path in target.rglob("*") if path.is_file() and is_archive(path)):
        left = _unpack(inner, inner.with_name(f"{inner.name} unpacked") / inner.name.partition(".")[0], left)
        inner.unlink()


def _unpack(archive: Path, target: Path, left: _Allowance) -> _Allowance:
    target.mkdir(parents=True)
    try:
        for member in tqdm(_members(archive), f"Unpacking {archive.name}", unit="file", **progress_style()):
            left = _Allowance(left.size - member.size, left.members - 1)
            if min(left) < 0:
                raise MMSCAError(
                    f"{archive} expands to more than {MAX_EXPANSION} times its size or {MAX_MEMBERS:,} files. "
                    "If you trust it, unpack it yourself."
                )
            _write(member, target, archive)
    except _BROKEN as error:
        raise MMSCAError(f"{archive} cannot be unpacked: {error}") from error
    return left


def _write(member: _Member, target: Path, archive: Path) -> None:
    name = PureWindowsPath(member.name)  # Splits at either kind of slash.
    if name.anchor or ".." in name.parts:
        raise MMSCAError(f"{archive} would write {member.name!r}, which is outside its own folder.")
    path = target.joinpath(*name.parts)
    if member.kind == "folder":
        path.mkdir(parents=True, exist_ok=True)
    elif image_stem(path.name) or is_archive(path) or path.suffix.lower() in (".csv", ".json"):
        if member.kind == "link" or (content := member.open()) is None:
            raise MMSCAError(
                f"In {archive}, {member.name!r} is a link or a device. If you trust it, unpack it yourself."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        with content, path.open("xb") as file:
            shutil.copyfileobj(content, file)


def _members(archive: Path) -> Iterator[_Member]:
    """Both libraries read no more of a member than its declared size."""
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
