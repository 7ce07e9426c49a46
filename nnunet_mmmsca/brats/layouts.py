"""Sorting the files below a source into cases, however they are laid out."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_mmmsca.brats.checks import RECIPE
from nnunet_mmmsca.brats.editions import CHANNELS, edition_of, official_name
from nnunet_mmmsca.brats.marks import read_mark
from nnunet_mmmsca.brats.names import (
    BARE_MASK,
    MASK,
    ODD_MASK,
    STACK,
    Named,
    classify,
    image_stem,
    is_unread_image,
    is_visit,
    patient_of,
)
from nnunet_mmmsca.errors import MMSCAError

_CASE_FOLDER = re.compile(r"BraTS(1[789]_\w+_\d+|20_[a-z]+_\d{3}|2021_\d{5}|-[a-z]+-\d{5}-\d{3})", re.IGNORECASE)


@dataclass
class Group:
    """The candidates for each role in one case."""

    name: str
    folder: Path
    files: dict[str, list[Path]] = field(default_factory=dict)
    patient: str | None = None
    patient_above: str | None = None  # In a table: the last that was named, if this row's cell is blank or holds it.
    problem: str | None = None  # Why a folder that looks like a case gives no file.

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
            if not (doubled and other.parent != first.parent and _same_content(first, other)):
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
    named = _told_apart(_without_other_formats(named), top)
    groups = merge(Group(official_name(n.case), n.folder, {n.role: [n.path]}) for n in _adopt_odd_masks(named))
    complete = {key: group for key, group in groups.items() if group.is_complete}
    kept = [group for group in groups.values() if not _is_stray(group, complete)]
    used = {folder for each in named for folder in each.path.parents}
    homes = [group.folder for group in complete.values() if group.folder.name.casefold() == group.name.casefold()]
    peers = {home.parent for home in homes if not edition_of(home.name)}
    shapes = {_shape(folder) for group in complete.values() for folder in _named_folders(group)}
    empty = [
        Group(official_name(folder.name), folder, problem=_why_no_case(folder))
        for folder in listing.folders
        if folder not in used
        and (_CASE_FOLDER.fullmatch(folder.name) or _shape(folder) in shapes or _is_peer(folder, peers, groups))
    ]
    broken = [
        Group(official_name(link.name), link, problem=f"{link} is a link to {link.readlink()}, which is not there.")
        for link in listing.files
        if not re.search(r"^\.|\.[a-z]\w*$", link.name, re.IGNORECASE) and link.is_symlink() and not link.exists()
        if not any(folder.name.casefold() in groups for folder in link.parents[:2])
    ]
    return kept + [group for group in (*empty, *broken) if group.name.casefold() not in groups]


def passed_over(files: Iterable[Path], groups: Sequence[Group]) -> list[Path]:
    """The scans that belong to no case, by their name or their folder. Of DICOM slices, only the folder."""
    used = {path for group in groups for paths in group.files.values() for path in paths}
    cases = {group.name.casefold() for group in groups}
    homes = {group.folder for group in groups if group.folder.name.casefold() in group.name.casefold()}
    found = [
        path
        for path in files
        if path not in used and (image_stem(path.name) or is_unread_image(path.name))
        if cases.isdisjoint(_starts(path.name)) and homes.isdisjoint(path.parents) and not read_mark(path)
    ]
    return list(dict.fromkeys(path if image_stem(path.name) else path.parent for path in found))


def format_advice(files: Iterable[Path]) -> str:
    if unread := next((path for path in files if is_unread_image(path.name)), None):
        return f" {unread.name} is not NIfTI, NRRD or MHA. {RECIPE} shows the way from DICOM to usable scans."
    return ""


def _why_no_case(folder: Path) -> str:
    return f"{folder.name} has no scan or mask that is named like one in {folder}.{format_advice(folder.rglob('*'))}"


def _named_folders(group: Group) -> list[Path]:
    """Those above its files that a numbered case is named after: its own, and any of its patient."""
    names, folders = {group.name.casefold(), patient_of(group.name).casefold()}, [group.folder, *group.folder.parents]
    return [folder for folder in folders[:3] if re.search(r"\d", folder.name) and folder.name.casefold() in names]


def _shape(folder: Path) -> tuple[Path, str]:
    return folder.parent, re.sub(r"\d+", "0", folder.name.casefold())


def _starts(name: str) -> set[str]:
    return {name[: match.start()].casefold() for match in re.finditer(r"[-_. ]", name)}


def _without_other_formats(named: list[Named]) -> list[Named]:
    """A NIfTI file stands for its copies in other formats."""
    nifti = {(each.folder, each.case, each.role) for each in named if ".nii" in each.path.name.lower()}
    return [n for n in named if ".nii" in n.path.name.lower() or (n.folder, n.case, n.role) not in nifti]


def _told_apart(named: list[Named], top: Path) -> list[Named]:
    """Where folders of one name hold different scans, as `P1/first` and `P2/first` do, their parents join the names."""
    by_folder = {index for index, each in enumerate(named) if each.after_folder and not edition_of(each.case)}
    named, level = list(named), 0
    while _clash(named[index] for index in by_folder):
        by_folder = {index for index in by_folder if named[index].folder.is_relative_to(top)}
        by_folder = {index for index in by_folder if len(named[index].folder.relative_to(top).parts) > level + 1}
        for index in by_folder:
            each, above = named[index], named[index].folder.parents[level].name
            if not each.case.startswith(f"{above}_"):
                named[index] = replace(each, case=f"{each.case}_{above}" if is_visit(above) else f"{above}_{each.case}")
        level += 1
    return named


def _clash(named: Iterable[Named]) -> bool:
    first: dict[tuple[str, str], Named] = {}
    pairs = ((each, first.setdefault((each.case.casefold(), each.role), each)) for each in named)
    return any(one.folder != other.folder and not _same_content(one.path, other.path) for one, other in pairs)


def _same_content(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and filecmp.cmp(one, other, shallow=False)


def merge(groups: Iterable[Group]) -> dict[str, Group]:
    """By name, in any letter case."""
    merged: dict[str, Group] = {}
    for group in groups:
        into = merged.setdefault(group.name.casefold(), replace(group, files={}))
        into.patient, into.patient_above = into.patient or group.patient, into.patient_above or group.patient_above
        for role, paths in group.files.items():
            for path in paths:
                into.add(role, path)
    return merged


def extends_a_case(name: str, cases: Container[str]) -> bool:
    """As `BraTS2021_00000_pred` does. `cases` are casefolded."""
    return any(stem in cases for stem in _starts(name) if edition_of(stem))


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
    stems = [stem for name in names if (stem := image_stem(name))]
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
