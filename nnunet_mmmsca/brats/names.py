"""What a file's name and its folder say about it."""

import re
from dataclasses import dataclass
from pathlib import Path

from nnunet_mmmsca.brats.editions import DECATHLON, edition_of

# A file's role is one of CHANNELS, the digit of an nnU-Net channel, or one of these.
MASK = "seg"
BARE_MASK = "bare mask"  # Named after its case alone, which does not say who numbered the labels.
STACK = "4D"
ODD_MASK = "Segm"  # Kaggle's copy of BraTS 2020 calls the mask of case 355 W39_1998.09.19_Segm.nii.

_SPELLINGS = {
    "T1": r"t1[nw]?",
    "T1ce": r"t1w?[-_ ]?(?:ce|c|gd)",
    "T2": r"t2w?",
    "Flair": r"(?:t2[-_ ]?)?flair|t2f",
    MASK: r"seg|segmentation",
}
_NIFTI = re.compile(r"([^.].*?)\.nii(?:\.gz)?", re.IGNORECASE)
_SUFFIXED = re.compile(rf"(.+?)[-_ ]({'|'.join(_SPELLINGS.values())})", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+)_000(\d)")


@dataclass(frozen=True)
class Named:
    case: str
    role: str
    path: Path
    folder: Path  # The one that holds its case.


def nifti_stem(name: str) -> str | None:
    return match[1] if (match := _NIFTI.fullmatch(name)) else None


def is_case_name(name: str) -> bool:
    return bool(re.fullmatch(r"(?!\.)[^/\\\x00-\x1f]+", name))


def role_named(word: str) -> str | None:
    """For a suffix, a bare file name or a channel in a `dataset.json`."""
    return next((role for role, spelling in _SPELLINGS.items() if re.fullmatch(spelling, word, re.IGNORECASE)), None)


def role_of_collection(word: str) -> str | None:
    """For a folder or a column. As a file's name, `mask` is more often a brain mask."""
    return MASK if re.fullmatch(r"(seg|segmentation|mask|label)s?", word, re.IGNORECASE) else role_named(word)


def classify(path: Path, source: Path) -> Named | None:
    """None for a file that is no part of a case. Both paths are absolute."""
    if (stem := nifti_stem(path.name)) is None:
        return None
    folder = path.parent
    if (outer := nifti_stem(folder.name)) and folder != source:  # Some copies have a folder in place of each file.
        stem, folder = outer, folder.parent
    if folder.name in ("labelsTr", "labelsTs"):
        return Named(stem, BARE_MASK, path, folder)
    if role := role_named(stem):
        home = folder.parent if role_of_collection(folder.name) == role else folder
        return Named(home.name, role, path, home)
    if match := _SUFFIXED.fullmatch(stem):
        return Named(match[1], str(role_named(match[2])), path, folder)
    if stem.lower().endswith("_segm"):
        return Named(stem, ODD_MASK, path, folder)
    if folder != source and (role := role_of_collection(folder.name)):
        return Named(stem, BARE_MASK if role == MASK else role, path, folder)
    if match := _NUMBERED.fullmatch(stem):
        return Named(match[1], match[2], path, folder)
    if edition_of(stem) is DECATHLON and (folder == source or folder.name in ("imagesTr", "imagesTs")):
        return Named(stem, STACK, path, folder)
    return None
