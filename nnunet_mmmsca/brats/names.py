"""Parsing file and folder names into a case, a patient and a role (a sequence or the mask)."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_mmmsca.brats.editions import DECATHLON, EDITIONS, MASK_SUFFIX, Edition, edition_of

# A file's role is one of CHANNELS, the digit of an nnU-Net channel, or one of these.
MASK = "seg"
BARE_MASK = "bare mask"  # Named after its case alone, which does not say who numbered the labels.
STACK = "4D"
KAGGLE_MASK = "Segm"  # Kaggle's copy of BraTS 2020 calls the mask of case 355 W39_1998.09.19_Segm.nii.

_SPELLINGS = {
    "T1": r"t1[nw]?",
    "T1ce": r"t1w?[-_ ]?(?:ce|c|gd)|ct1",
    "T2": r"t2w?",
    "Flair": r"(?:t2[-_ ]?)?flair|t2f",
    MASK: r"d?seg|segmentation",
}
_IMAGE = re.compile(r"([^.].*?)(?:\.nii(?:\.gz)?|(?:\.seg)?\.nrrd|\.mha)", re.IGNORECASE)
_UNSUPPORTED_IMAGE = re.compile(r"[^.].*\.(dcm|ima|mhd|nhdr|img|mgz|mgh|mnc|par)|DICOMDIR", re.IGNORECASE)
_SUFFIXED = re.compile(rf"(.+?)[-_ ]({'|'.join(_SPELLINGS.values())})", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+)_000(\d)")
_BIDS = re.compile(r"(sub-[a-z0-9]+(?:_ses-[a-z0-9]+)?)((?:_[a-z]+-[a-z0-9+]+)*)", re.IGNORECASE)
_BIDS_CONTRAST = re.compile(
    r"_ce-(?!no|pre|native|un)|_acq-(?!no|pre)(ce(?![a-z])|[a-z0-9]*(gd|gad|post|contrast))", re.I
)
_WRAPPER = re.compile(r"nii|niftis?|anat|mri?|structural|files|resources|scans", re.I)  # Folders within a case's own.
_SERIES_NUMBER = re.compile(r"^\d+[-_ ]+")

_VISIT = (
    r"ses-[a-z0-9]+|(?:ses|session|visit|time|timepoint|tp|day|week|wk|month|year|fu|follow[-_ ]?up)[-_ ]?\d+[a-z]?"
    r"(?:-\d)?|baseline|follow[-_ ]?up|(?:pre|post)[-_ ]?op"
)
_DATE = r"(?:19|20)\d\d[-_.]?(?:0[1-9]|1[0-2])[-_.]?(?:0[1-9]|[12]\d|3[01])"
_PATIENTS = [  # The first group is the patient.
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        *dict.fromkeys(rf"({edition.prefix}.*?){edition.visit}" for edition in EDITIONS if edition.visit),
        r"(BraTS-[A-Z]+-\d{5})-\d{3}",
        r"(sub-[a-z0-9]+)(?:_[a-z]+-.*)?",
        rf"(.*?\d.*?)(?:[-_ ](?:{_VISIT}|{_DATE}))+(?:[-_ ][a-z]+)*",
        rf"(.+?)(?:[-_ ](?:{_VISIT}))+",
        rf"(?:{_VISIT}|pre|post)[-_ ](.*\d.*)",
    )
]

_OWN_MASKS = [  # Each edition's masks other than CASE_seg. The first group is the case.
    (re.compile(rf"({edition.prefix}{edition.rest})[-_]{suffix}", re.IGNORECASE), rank)
    for edition in EDITIONS
    for rank, suffix in enumerate(edition.masks)
    if suffix != MASK_SUFFIX and not edition.paths
]
_OWN_PATHS = {path.casefold(): role for edition in EDITIONS for path, role in edition.paths.items()}
_OTHER_MASK = re.compile(r".+_(brain(_parenchyma)?_segmentation|automated_approx_segm)", re.IGNORECASE)


@dataclass(frozen=True)
class NamedFile:
    case: str
    role: str
    path: Path
    folder: Path  # The folder that holds its case.
    named_by_folder: bool = False  # Whether the case is named after that folder, because the file names no case.
    rank: int = 0  # Of several files for one role, the lowest is used.


def image_stem(name: str) -> str | None:
    """Return the name of a NIfTI, NRRD or MetaImage file without its extension, or None for any other file."""
    return match[1] if (match := _IMAGE.fullmatch(name)) else None


def is_unsupported_image(name: str) -> bool:
    """Return whether the file is a scan in a format that we do not read, such as DICOM."""
    return bool(_UNSUPPORTED_IMAGE.fullmatch(name))


def is_visit(word: str) -> bool:
    return bool(re.fullmatch(f"{_VISIT}|{_DATE}", word, re.IGNORECASE))


def patient_named(case: str) -> str | None:
    """Return the patient if the name shows it, as `P1_visit2` does. BraTS 2017 to 2019 differ only in their prefix."""
    if match := next(filter(None, (pattern.fullmatch(case) for pattern in _PATIENTS)), None):
        return match[1]
    return re.sub(r"^BraTS1[789]_", "BraTS_", case, flags=re.IGNORECASE) if edition_of(case) else None


def without_date(case: str) -> str:
    return re.sub(rf"[-_ ]{_DATE}$", "", case)


def patient_of(case: str) -> str:
    return patient_named(case) or case


def is_case_name(name: str) -> bool:
    return bool(re.fullmatch(r"(?!\.)[^/\\\x00-\x1f]+", name))


def role_named(word: str) -> str | None:
    """Return the role that a suffix, a bare file name or a channel in a `dataset.json` names, if any."""
    return next((role for role, spelling in _SPELLINGS.items() if re.fullmatch(spelling, word, re.IGNORECASE)), None)


def role_of_folder_or_column(word: str) -> str | None:
    """Return the role that a folder or a column names. `mask` counts only here: such a file is often a brain mask."""
    return MASK if re.fullmatch(r"(seg|segmentation|mask|label)s?", word, re.IGNORECASE) else role_named(word)


def classify_file(path: Path, source: Path) -> NamedFile | None:
    """Return a file's case and role, or None if it is not part of a case. Both paths are absolute."""
    if (stem := image_stem(path.name)) is None:
        return None
    folder = path.parent
    if (outer := image_stem(folder.name)) and folder != source:  # Some copies have a folder in place of each file.
        stem, folder = outer, folder.parent
    if folder.name in ("labelsTr", "labelsTs"):
        return NamedFile(stem, BARE_MASK, path, folder)
    if own := _named_by_edition(stem, path, folder):
        return own
    if _OTHER_MASK.fullmatch(stem):
        return None
    if role := role_named(stem):
        return named_after_folder(role, path, folder)
    if match := _SUFFIXED.fullmatch(stem):
        case, role = match[1], str(role_named(match[2]))
        if is_visit(case):
            case_folder = without_wrappers(folder)
            case = f"{(case_folder.parent if case_folder.name == case else case_folder).name}_{case}"
        return NamedFile(case, role, path, folder)
    if stem.lower().endswith("_segm"):
        return NamedFile(stem, KAGGLE_MASK, path, folder)
    if folder != source and (role := role_of_folder_or_column(folder.name)):
        return NamedFile(stem, BARE_MASK if role == MASK else role, path, folder)
    if match := _NUMBERED.fullmatch(stem):
        return NamedFile(match[1], match[2], path, folder)
    if edition_of(stem) is DECATHLON and (folder == source or folder.name in ("imagesTr", "imagesTs")):
        return NamedFile(stem, STACK, path, folder)
    return None


def _named_by_edition(stem: str, path: Path, folder: Path) -> NamedFile | None:
    """Classify a file that only one collection or task names in this way."""
    for pattern, rank in _OWN_MASKS:
        if match := pattern.fullmatch(stem):
            return NamedFile(match[1], MASK, path, folder, rank=rank)
    for own, role in _OWN_PATHS.items():
        if (folder / stem).as_posix().casefold().endswith(f"/{own}"):  # Preferred to the raw scans in that folder.
            return replace(named_after_folder(role, path, folder.parents[own.count("/") - 1]), rank=-1)
    return None


def is_editions_mask(path: Path, edition: Edition) -> bool:
    """Return whether a mask is named as this edition names its own. BraTS's may have any usual suffix."""
    stems = [(image_stem(each.name) or "").casefold() for each in (path, path.parent)]
    return MASK_SUFFIX in edition.masks or any(s.endswith(tuple(map(str.casefold, edition.masks))) for s in stems)


def as_bids(named: NamedFile) -> NamedFile:
    """Drop the BIDS entities but `sub` and `ses`. They describe the sequence: `sub-01_ce-gad_T1w` is a T1ce."""
    if not (bids := _BIDS.fullmatch(named.case)):
        return named
    return replace(
        named, case=bids[1], role="T1ce" if named.role == "T1" and _BIDS_CONTRAST.search(bids[2]) else named.role
    )


def without_wrappers(folder: Path) -> Path:
    while _WRAPPER.fullmatch(folder.name):
        folder = folder.parent
    return folder


def named_after_folder(role: str, path: Path, folder: Path) -> NamedFile:
    """Name the case by folder: `EGD-0001` for `EGD-0001/1_T1/NIFTI/T1.nii.gz`, `P1_week-0` for `P1/week-0/T1.nii`."""
    folder = without_wrappers(folder)
    if role_of_folder_or_column(_SERIES_NUMBER.sub("", folder.name)) == role:
        folder = without_wrappers(folder.parent)
    case = f"{folder.parent.name}_{folder.name}" if is_visit(folder.name) else folder.name
    return NamedFile(case, role, path, folder, named_by_folder=True)


def grade_of(mask: Path) -> str | None:
    """Return "HGG" or "LGG" if the mask lies below such a folder, as the cases do up to BraTS 2019."""
    return next((f.name.upper() for f in mask.absolute().parents[:4] if f.name.upper() in ("HGG", "LGG")), None)
