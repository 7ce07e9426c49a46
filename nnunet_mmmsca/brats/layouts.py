"""Sorting the files below a source into cases, however they are laid out."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_mmmsca.brats.editions import CHANNELS, edition_of, official_name
from nnunet_mmmsca.brats.marks import read_mark
from nnunet_mmmsca.brats.names import BARE_MASK, MASK, ODD_MASK, STACK, Named, classify, nifti_stem
from nnunet_mmmsca.errors import MMSCAError

_CASE_FOLDER = re.compile(r"BraTS(1[789]_\w+_\d+|20_[a-z]+_\d{3}|2021_\d{5}|-[a-z]+-\d{5}-\d{3})", re.IGNORECASE)


@dataclass
class Group:
    """The candidates for each role in one case."""

    name: str
    folder: Path
    files: dict[str, list[Path]] = field(default_factory=dict)
    patient: str | None = None

    def add(self, role: str, path: Path) -> None:
        paths = self.files.setdefault(role, [])
        if not any(path.resolve() == other.resolve() for other in paths):  # Sources may overlap.
            paths.append(path)

    @property
    def mask_role(self) -> str:
        return MASK if MASK in self.files else BARE_MASK

    @property
    def masks(self) -> list[Path]:
        return self.files.get(self.mask_role, [])

    @property
    def has_images(self) -> bool:
        return bool(self.files.keys() - {MASK, BARE_MASK})

    @property
    def is_complete(self) -> bool:
        return STACK in self.files or self.files.keys() >= set(CHANNELS) or self.files.keys() >= set("0123")

    def only(self, role: str) -> Path:
        """A whole case may lie in several folders, if the copies are identical."""
        first, *others = self.files[role]
        doubled = len(self.files) > 1 and all(len(paths) == len(self.files[role]) for paths in self.files.values())
        for other in others:
            if not (doubled and other.parent != first.parent and filecmp.cmp(first, other, shallow=False)):
                raise MMSCAError(f"{self.name} has more than one {role.lower()} file: {first} and {other}.")
        return first


@dataclass(frozen=True)
class Listing:
    files: list[Path]
    folders: list[Path]


def list_below(source: Path, *, ignore: Iterable[Path] = ()) -> Listing:
    """Follows links to folders, each once. A folder that cannot be read is an error, not a case fewer."""

    def fail(error: OSError) -> None:
        raise error

    if source.is_file():
        return Listing([source], [])
    listing, visited = Listing([], []), {folder.resolve() for folder in ignore} - {source.resolve()}
    for folder, children, names in os.walk(source, onerror=fail, followlinks=True):
        if (real := Path(folder).resolve()) in visited:
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(child for child in children if not child.startswith((".", "__MACOSX")))
        listing.folders.append(Path(folder))
        listing.files.extend(Path(folder, name) for name in sorted(names))
    return listing


def group_files(listing: Listing, source: Path) -> list[Group]:
    """Strays are left out. A folder that is named like a case and holds none is a group without files."""
    top = source.parent if source.is_file() else source
    named = [each for path in listing.files if (each := classify(path, top)) and not _is_prediction(each)]
    groups = merge(Group(official_name(n.case), n.folder, {n.role: [n.path]}) for n in _adopt_odd_masks(named))
    complete = {key: group for key, group in groups.items() if group.is_complete}
    kept = [group for group in groups.values() if not _is_stray(group, complete)]
    used = {folder for each in named for folder in each.path.parents[:3]}
    peers = {g.folder.parent for g in complete.values() if g.folder.name == g.name and not edition_of(g.name)}
    empty = [
        f for f in listing.folders if f not in used and (_CASE_FOLDER.fullmatch(f.name) or _is_peer(f, peers, groups))
    ]
    return kept + [Group(official_name(f.name), f) for f in empty if f.name.casefold() not in groups]


def merge(groups: Iterable[Group]) -> dict[str, Group]:
    """By name, in any letter case."""
    merged: dict[str, Group] = {}
    for group in groups:
        into = merged.setdefault(group.name.casefold(), replace(group, files={}))
        into.patient = into.patient or group.patient
        for role, paths in group.files.items():
            for path in paths:
                into.add(role, path)
    return merged


def extends_a_case(name: str, cases: Container[str]) -> bool:
    """As `BraTS2021_00000_pred` does. `cases` are casefolded."""
    stems = {name[: match.start()].casefold() for match in re.finditer(r"[-_. ]", name)}
    return any(stem in cases for stem in stems if edition_of(stem))


def _adopt_odd_masks(named: list[Named]) -> Iterator[Named]:
    cases, masked = defaultdict(set), set()
    for each in named:
        if each.role == "T1ce":
            cases[each.folder].add(each.case)
        elif each.role == MASK:
            masked.add(each.case.casefold())
    for each in named:
        if each.role != ODD_MASK:
            yield each
        elif len(cases[each.folder]) == 1 and (case := min(cases[each.folder])).casefold() not in masked:
            yield replace(each, case=case, role=MASK)


def _is_prediction(named: Named) -> bool:
    """Our own output in a folder called `masks`, say. In `labelsTr` someone has chosen to train on it."""
    return named.role == BARE_MASK and named.folder.name != "labelsTr" and read_mark(named.path) is not None


def _is_peer(folder: Path, parents: Container[Path], cases: Container[str]) -> bool:
    """Whether a folder beside those of patients is one too: empty, or with scans that are named after no case."""
    if folder.parent not in parents:
        return False
    names = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    stems = [stem for name in names if (stem := nifti_stem(name))]
    return not names or (len(stems) >= len(CHANNELS) and not any(stem.casefold() in cases for stem in stems))


def _is_stray(group: Group, complete: dict[str, Group]) -> bool:
    """Such as `CASE_n4_t1.nii.gz`, or `old_seg.nii.gz` in a case's folder."""
    if group.is_complete:
        stems = [group.name[: match.start()] for match in re.finditer(r"[-_. ](?=[a-z])", group.name, re.IGNORECASE)]
        return any(_CASE_FOLDER.fullmatch(stem) and stem.casefold() in complete for stem in stems)
    if edition_of(group.name):
        return extends_a_case(group.name, complete)
    in_a_case = any(folder.name.casefold() in complete for folder in (group.folder, group.folder.parent))
    return in_a_case or (bool(complete) and not group.has_images)
