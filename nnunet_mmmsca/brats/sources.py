"""Opening what users name as a source: a folder, an archive, a CSV of paths or one file."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_mmmsca.brats.archives import is_archive, unpack
from nnunet_mmmsca.brats.layouts import Group, group_files, list_below
from nnunet_mmmsca.brats.tables import read_paths
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import scratch_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    given: Path
    path: Path  # Absolute, and unpacked.
    groups: list[Group]
    files: list[Path] = field(default_factory=list)

    @property
    def inputs(self) -> list[Path]:
        """The files that are part of its cases."""
        return [self.path, *(path for group in self.groups for paths in group.files.values() for path in paths)]


@contextmanager
def open_sources(paths: Sequence[Path], *, output: Path, ignore: Sequence[Path] = ()) -> Iterator[list[Source]]:
    """Archives are unpacked beside the `output`, whose disk has room for scans, until the block ends.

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
    listing = list_below(path, ignore=ignore)
    if archives := [file for file in listing.files if is_archive(file)]:
        log.info("%s is not opened, nor any other archive within a source. Name it as a source to use it.", archives[0])
    return Source(given, path, group_files(listing, path), listing.files)
