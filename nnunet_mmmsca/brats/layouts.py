"""Grouping the files below a source into cases, whatever the folder layout."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_mmmsca.brats.checks import PREPARATION_GUIDE
from nnunet_mmmsca.brats.editions import CHANNELS, edition_of, official_name
from nnunet_mmmsca.brats.mask_header import read_mask_header
from nnunet_mmmsca.brats.names import (
    BARE_MASK,
    KAGGLE_MASK,
    MASK,
    STACK,
    NamedFile,
    as_bids,
    classify_file,
    image_stem,
    is_unsupported_image,
    is_visit,
    named_after_folder,
    patient_of,
    without_wrappers,
)
from nnunet_mmmsca.errors import MMSCAError

_CASE_FOLDER = re.compile(
    r"BraTS(1[789]_\w+_\d+|20_[a-z]+_\d{3}|2021_\d{5}|-[a-z]+-\d{5}-\d{3}|-GoAT-\d{5}|-MEN-RT-\d{4}-\d)", re.IGNORECASE
)


@dataclass
class CaseFiles:
    """The candidate files for each role (a sequence or the mask) in one case."""

    name: str
    folder: Path
    files: dict[str, list[Path]] = field(default_factory=dict)
    patient: str | None = None
    patient_above: str | None = None  # In a table: the last patient named at or above this row.
    problem: str | None = None  # Why a folder that looks like a case gives no file.
    fold: int | None = None  # In a datalist: the fold that validates it, or -1 if every fold trains on it.
    held_out: bool = False  # Whether a datalist keeps it for testing.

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
        channels = edition.channels if (edition := edition_of(self.name)) else CHANNELS
        return STACK in self.files or self.files.keys() >= set(channels) or self.files.keys() >= set("0123")

    def single_file(self, role: str) -> Path:
        """Return the one file for a role. A complete copy of the case in another folder is allowed, if identical."""
        first, *others = self.files[role]
        is_copied = len(self.files) > 1 and all(len(paths) == len(self.files[role]) for paths in self.files.values())
        for other in others:
            if not (is_copied and other.parent != first.parent and _same_content(first, other)):
                raise MMSCAError(f"{self.name} has more than one {role.lower()} file: {first} and {other}.")
        return first


@dataclass(frozen=True)
class Listing:
    files: list[Path]
    folders: list[Path]


def list_below(source: Path, *, ignore: Iterable[Path] = ()) -> Listing:
    """List all files and folders, following each folder link once. An unreadable folder is an error, never skipped."""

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


def group_files(listing: Listing, source: Path) -> list[CaseFiles]:
    """Group the files into cases, without stray files. A case's folder with no usable file gives an empty group."""
    top = source.parent if source.is_file() else source
    named = [each for path in listing.files if (each := classify_file(path, top)) and not _is_prediction(each)]
    named = _disambiguated(_without_copies(_with_bids_joined(named)), top)
    groups = merge_cases(
        CaseFiles(official_name(n.case), n.folder, {n.role: [n.path]}) for n in _adopt_odd_masks(named)
    )
    complete = {key: group for key, group in groups.items() if group.is_complete}
    kept = [group for group in groups.values() if not _is_stray(group, complete)]
    used = {folder for each in named for folder in each.path.parents}
    case_folders = [
        group.folder for group in complete.values() if group.folder.name.casefold() == group.name.casefold()
    ]
    case_parents = {folder.parent for folder in case_folders if not edition_of(folder.name)}
    patterns = {_folder_pattern(folder) for group in complete.values() for folder in _named_folders(group)}
    empty = [
        CaseFiles(official_name(folder.name), folder, problem=_why_no_case(folder))
        for folder in listing.folders
        if folder not in used
        if _CASE_FOLDER.fullmatch(folder.name)
        or (_folder_pattern(folder) in patterns and _may_hold_scans(folder))
        or _is_sibling_case(folder, case_parents, groups)
    ]
    broken = [
        CaseFiles(official_name(link.name), link, problem=f"{link} is a link to {link.readlink()}, which is not there.")
        for link in listing.files
        if not re.search(r"^\.|\.([a-z][a-z0-9]{0,3}|[A-Z]{2,4})$", link.name)
        and link.is_symlink()
        and not link.exists()
        if not any(folder.name.casefold() in groups for folder in link.parents[:2])
    ]
    return kept + [group for group in (*empty, *broken) if group.name.casefold() not in groups]


def unused_scans(files: Iterable[Path], groups: Sequence[CaseFiles]) -> list[Path]:
    """Return the scans that belong to no case by their name or their folder. For DICOM slices, return the folder."""
    used = {path for group in groups for paths in group.files.values() for path in paths}
    cases = {group.name.casefold() for group in groups}
    case_folders = {
        folder for g in groups if (folder := without_wrappers(g.folder)).name.casefold() in g.name.casefold()
    }
    with_derivatives = {g.folder for g in groups if (edition := edition_of(g.name)) and edition.paths}
    unused = [
        path
        for path in files
        if path not in used and (image_stem(path.name) or is_unsupported_image(path.name))
        if with_derivatives.isdisjoint(path.parents)
        if without_wrappers(path.parent) not in case_folders and not read_mask_header(path)
        if cases.isdisjoint(_prefixes(path.name)) or is_unsupported_image(path.name)
    ]
    return list(dict.fromkeys(path if image_stem(path.name) else path.parent for path in unused))


def format_advice(files: Iterable[Path]) -> str:
    if unread := next((path for path in files if is_unsupported_image(path.name)), None):
        return (
            f" {unread.name} is not NIfTI, NRRD or MHA. {PREPARATION_GUIDE} shows the way from DICOM to usable scans."
        )
    return ""


def _may_hold_scans(folder: Path) -> bool:
    """Return whether a folder is empty or has a file that may be a scan. DICOM files often have no suffix."""
    files = [path for path in folder.rglob("[!.]*") if not path.is_dir()]
    return not files or any(
        image_stem(f.name) or is_unsupported_image(f.name) or not f.suffix[1:].isalpha() for f in files
    )


def _why_no_case(folder: Path) -> str:
    return f"{folder.name} has no scan or mask that is named like one in {folder}.{format_advice(folder.rglob('*'))}"


def _named_folders(group: CaseFiles) -> list[Path]:
    """Return the folders that a numbered case is named after: its own, and any of its patient."""
    names, folders = {group.name.casefold(), patient_of(group.name).casefold()}, [group.folder, *group.folder.parents]
    return [folder for folder in folders[:3] if re.search(r"\d", folder.name) and folder.name.casefold() in names]


def _folder_pattern(folder: Path) -> tuple[Path, str]:
    return folder.parent, re.sub(r"\d+", "0", folder.name.casefold())


def _prefixes(name: str) -> set[str]:
    return {name[: match.start()].casefold() for match in re.finditer(r"[-_. ]", name)}


def _with_bids_joined(named: list[NamedFile]) -> list[NamedFile]:
    """Apply `as_bids`, unless a name has all four sequences.

    A folder in `derivatives` that has all four replaces the raw scans. Otherwise a plain `sub-01_T1w` is preferred.
    """
    roles = defaultdict(set)
    for each in named:
        roles[each.case].add(each.role)
    joined = [each if roles[each.case] >= set(CHANNELS) else as_bids(each) for each in named]
    derived: dict[tuple[str, Path], set[str]] = defaultdict(set)
    for each in joined:
        if each.case.startswith("sub-") and "derivatives" in each.path.parts:
            derived[each.case, each.folder].add(each.role)
    prepared = {key for key, found in derived.items() if found >= set(CHANNELS)}
    replaced = {case for case, _ in prepared}
    return [
        new
        for old, new in zip(named, joined, strict=True)
        if (
            (new.case, new.folder) in prepared
            if new.case in replaced and new.role in CHANNELS
            else new == old or new.role not in roles[new.case]
        )
    ]


def _without_copies(named: list[NamedFile]) -> list[NamedFile]:
    """Drop copies, preferring NIfTI to other formats, and a file in the case's folder to those in its subfolders."""
    ranks = [
        (each.rank, ".nii" not in each.path.name.lower(), len(each.path.parts) if each.named_by_folder else 0)
        for each in named
    ]
    best: dict[tuple[Path, str, str], tuple[int, bool, int]] = {}
    for each, rank in zip(named, ranks, strict=True):
        key = each.folder, each.case, each.role
        best[key] = min(rank, best.get(key, rank))
    return [each for each, rank in zip(named, ranks, strict=True) if rank == best[each.folder, each.case, each.role]]


def _disambiguated(named: list[NamedFile], top: Path) -> list[NamedFile]:
    """Add the parents' names where folders of one name hold different scans, as `P1/first` and `P2/first` do."""
    named, level = _by_folder_if_nameless(named), 0
    by_folder = {index for index, each in enumerate(named) if each.named_by_folder and not edition_of(each.case)}
    while _names_clash(named[index] for index in by_folder):
        by_folder = {index for index in by_folder if named[index].folder.is_relative_to(top)}
        by_folder = {index for index in by_folder if len(named[index].folder.relative_to(top).parts) > level + 1}
        parents = {index: named[index].folder.parents[level].name for index in by_folder}
        # The patient comes first, and there are more patients than visits.
        by_visit = len(set(parents.values())) < len({named[index].case for index in by_folder})
        for index, above in parents.items():
            if not (case := named[index].case).startswith(f"{above}_"):
                visit_above = is_visit(above) or (by_visit and bool(re.search(r"\d", case)))
                named[index] = replace(named[index], case=f"{case}_{above}" if visit_above else f"{above}_{case}")
        level += 1
    return named


def _by_folder_if_nameless(named: list[NamedFile]) -> list[NamedFile]:
    """Name cases after their folders if all files share a name, as `P1/brain_t1.nii.gz` and `P2/brain_t1.nii.gz` do."""
    suffixed = [each for each in named if not each.named_by_folder and each.role in (*CHANNELS, MASK)]
    names = {each.case for each in suffixed}
    if len(names) != 1 or re.search(r"\d", min(names)) or not _names_clash(suffixed):
        return list(named)
    nameless = set(suffixed)
    return [named_after_folder(each.role, each.path, each.folder) if each in nameless else each for each in named]


def _names_clash(named: Iterable[NamedFile]) -> bool:
    first: dict[tuple[str, str], NamedFile] = {}
    pairs = ((each, first.setdefault((each.case.casefold(), each.role), each)) for each in named)
    return any(one.folder != other.folder and not _same_content(one.path, other.path) for one, other in pairs)


def _same_content(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and filecmp.cmp(one, other, shallow=False)


def merge_cases(groups: Iterable[CaseFiles]) -> dict[str, CaseFiles]:
    """Merge the groups that have the same name in any letter case, and return them by casefolded name."""
    merged: dict[str, CaseFiles] = {}
    for group in groups:
        into = merged.setdefault(group.name.casefold(), replace(group, files={}))
        into.patient, into.patient_above = into.patient or group.patient, into.patient_above or group.patient_above
        for role, paths in group.files.items():
            for path in paths:
                into.add(role, path)
    return merged


def extends_a_case(name: str, cases: Container[str]) -> bool:
    """Return whether `name` is one of the casefolded `cases` plus a suffix other than a visit, such as `_pred`."""
    return any(stem in cases and stem != patient_of(name).casefold() for stem in _prefixes(name) if edition_of(stem))


def _adopt_odd_masks(named: list[NamedFile]) -> Iterator[NamedFile]:
    cases, masked = defaultdict(set), set()
    for each in named:
        if each.role == "T1ce":
            cases[each.folder].add(each.case)
        elif each.role == MASK:
            masked.add(each.case.casefold())
    for each in named:
        if each.role != KAGGLE_MASK:
            yield each
        elif len(cases[each.folder]) == 1 and (case := min(cases[each.folder])).casefold() not in masked:
            yield replace(each, case=case, role=MASK)


def _is_prediction(named: NamedFile) -> bool:
    """Return whether a mask is our own output, say in `masks/`. One in `labelsTr` was put there to be trained on."""
    return named.role == BARE_MASK and named.folder.name != "labelsTr" and read_mask_header(named.path) is not None


def _is_sibling_case(folder: Path, parents: Container[Path], cases: Container[str]) -> bool:
    """Return whether a folder beside patients' folders is one too: empty, or with scans named after no case."""
    if folder.parent not in parents:
        return False
    names = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    stems = [stem for name in names if (stem := image_stem(name))]
    return not names or (len(stems) >= len(CHANNELS) and not any(stem.casefold() in cases for stem in stems))


def _is_stray(group: CaseFiles, complete: dict[str, CaseFiles]) -> bool:
    """Return whether a group is just an extra file, such as `CASE_n4_t1.nii.gz`, or `old_seg.nii.gz` beside a case."""
    if group.is_complete:
        stems = [group.name[: match.start()] for match in re.finditer(r"[-_. ](?=[a-z])", group.name, re.IGNORECASE)]
        return any(_CASE_FOLDER.fullmatch(stem) and stem.casefold() in complete for stem in stems)
    if edition_of(group.name):
        return extends_a_case(group.name, complete)
    in_a_case = any(folder.name.casefold() in complete for folder in (group.folder, group.folder.parent))
    return in_a_case or (bool(complete) and not group.has_images)
