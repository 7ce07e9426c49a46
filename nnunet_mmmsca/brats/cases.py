"""Finding the cases in downloaded folders."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_mmmsca.brats.editions import EDITIONS, MASK_SUFFIX, Edition, edition_of
from nnunet_mmmsca.errors import MMSCAError, raise_if_any

_SUFFIXES = sorted({MASK_SUFFIX, *(suffix for edition in EDITIONS for suffix in edition.suffixes)})
FILE_NAME = re.compile(rf"(?P<case>[^.].*)[-_](?P<suffix>{'|'.join(_SUFFIXES)})\.nii(\.gz)?", re.IGNORECASE)

SOURCES_FILE = "sources.json"  # In a converted dataset: the edition, grade and digest of each case.

Candidates = dict[str, list[Path]]  # By suffix.


@dataclass(frozen=True)
class Case:
    name: str
    edition: Edition
    images: tuple[Path, ...]  # In the order of CHANNELS.
    mask: Path


def grade_of(mask: Path) -> str | None:
    """Up to 2019 the cases lie in a folder for each grade."""
    folder = mask.absolute().parent.parent.name.upper()
    return folder if folder in ("HGG", "LGG") else None


def find_cases(sources: Sequence[Path]) -> list[Case]:
    """Every labelled case at any depth below the sources, sorted by name. An incomplete case is an error."""
    cases, problems = [], []
    for name, candidates in sorted(_candidates(sources).items()):
        try:
            cases.append(_case(name, candidates))
        except MMSCAError as error:
            problems.append(str(error))
    raise_if_any(problems)
    return cases


def _candidates(sources: Sequence[Path]) -> dict[str, Candidates]:
    found: dict[str, Candidates] = defaultdict(dict)
    for source in sources:
        if not source.is_dir():
            raise MMSCAError(f"{source} is not a folder." if source.exists() else f"{source} does not exist.")
        matches = [(match, path) for path in files_below(source) if (match := FILE_NAME.fullmatch(path.name))]
        if not matches:
            raise MMSCAError(
                f"{source} holds no BraTS case: no file below it is named like "
                "BraTS2021_00000_t1.nii.gz or BraTS-GLI-00000-000-t1n.nii.gz."
            )
        for match, path in matches:
            paths = found[match["case"]].setdefault(match["suffix"].lower(), [])
            if not any(path.samefile(other) for other in paths):  # Sources may overlap.
                paths.append(path)
    return found


def files_below(source: Path) -> Iterator[Path]:
    """Follows links to folders, each once. A folder that cannot be read is an error, not a case fewer."""

    def fail(error: OSError) -> None:
        raise error

    visited = set()
    for folder, children, names in os.walk(source, onerror=fail, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(child for child in children if not child.startswith("."))
        yield from (Path(folder, name) for name in sorted(names))


def _case(name: str, candidates: Candidates) -> Case:
    folder = next(iter(candidates.values()))[0].parent
    edition = edition_of(name)
    if edition is None:
        known = ", ".join(edition.prefix for edition in EDITIONS)
        raise MMSCAError(f"{name} in {folder} is of no edition whose labels we know. Names start with {known}.")
    if missing := [suffix for suffix in (*edition.suffixes, MASK_SUFFIX) if suffix not in candidates]:
        files = ", ".join(edition.file_name(name, suffix) for suffix in missing)
        raise MMSCAError(f"{name} is missing {files} in {folder}.")
    images = tuple(_only(name, suffix, candidates) for suffix in edition.suffixes)
    return Case(name, edition, images, _only(name, MASK_SUFFIX, candidates))


def _only(name: str, suffix: str, candidates: Candidates) -> Path:
    first, *others = candidates[suffix]
    if others:
        raise MMSCAError(f"{name} has more than one {suffix} file: {first} and {others[0]}.")
    return first
