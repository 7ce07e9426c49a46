"""BraTS's channels, tissues and regions, and its editions: how each names its files and numbers its labels."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from nnunet_mmmsca.errors import MMSCAError

Regions = dict[str, tuple[int, ...]]


CHANNELS = ("T1", "T1ce", "T2", "Flair")  # The names and order in nnU-Net's own BraTS converters.
MASK_SUFFIX = "seg"
BRATS_SHAPE = (240, 240, 155)
DECATHLON_CHANNELS = ("Flair", "T1", "T1ce", "T2")


SUBSETS = {
    " ".join(kept): kept for size in range(1, len(CHANNELS) + 1) for kept in itertools.combinations(CHANNELS, size)
}


class Tissue(IntEnum):
    """The label values in a converted dataset. As in nnU-Net's own converters, BraTS's 1 and 2 are swapped."""

    BACKGROUND = 0
    OEDEMA = 1
    NECROSIS = 2
    ENHANCING = 3
    CAVITY = 4  # Left by a resection. It is no part of the tumour.


REGIONS: Regions = {
    "WT": (Tissue.OEDEMA, Tissue.NECROSIS, Tissue.ENHANCING),
    "TC": (Tissue.NECROSIS, Tissue.ENHANCING),
    "ET": (Tissue.ENHANCING,),
}
TISSUES: Regions = {"NCR": (Tissue.NECROSIS,), "ED": (Tissue.OEDEMA,)}  # Scored for overlap only.
CAVITY: Regions = {"RC": (Tissue.CAVITY,)}
BRATS_REGIONS = REGIONS | TISSUES
POST_TREATMENT_REGIONS = REGIONS | CAVITY | TISSUES


@dataclass(frozen=True)
class LesionRule:
    """The official lesion-wise scorer's settings. The defaults are those for glioma."""

    dilations: int = 3
    ignored_up_to_mm3: float = 50


@dataclass(frozen=True)
class Edition:
    name: str
    prefix: str
    separator: str
    suffixes: tuple[str, ...]  # In the order of CHANNELS.
    labels: Mapping[int, Tissue]
    lesions: LesionRule = LesionRule()
    rest: str = ".*"  # What follows the prefix in a case's name.
    removable_mm3: float = 250  # By post-processing. The 2023 winners removed no larger connected component.

    @property
    def values(self) -> list[int]:
        """The label of each `Tissue`. One that the edition lacks is background."""
        value_of = {tissue: value for value, tissue in self.labels.items()}
        return [value_of.get(tissue, 0) for tissue in Tissue]

    def file_name(self, case: str, suffix: str) -> str:
        return f"{case}{self.separator}{suffix}.nii.gz"


_SHARED = {0: Tissue.BACKGROUND, 1: Tissue.NECROSIS, 2: Tissue.OEDEMA}
_UNTIL_2021 = ("_", ("t1", "t1ce", "t2", "flair"), _SHARED | {4: Tissue.ENHANCING})
_FROM_2023 = ("-", ("t1n", "t1c", "t2w", "t2f"), _SHARED | {3: Tissue.ENHANCING})
_WITH_CAVITY = (*_FROM_2023[:2], _FROM_2023[2] | {4: Tissue.CAVITY})
_ONE_FILE = ("", (), {0: Tissue.BACKGROUND, 1: Tissue.OEDEMA, 2: Tissue.NECROSIS, 3: Tissue.ENHANCING})

EDITIONS = (
    Edition("2017", "Brats17_", *_UNTIL_2021),
    Edition("2018", "Brats18_", *_UNTIL_2021),
    Edition("2019", "BraTS19_", *_UNTIL_2021),
    Edition("2020", "BraTS20_", *_UNTIL_2021),
    Edition("2021", "BraTS2021_", *_UNTIL_2021),
    GLIOMA := Edition("2023-GLI", "BraTS-GLI-", *_FROM_2023),
    Edition("2023-SSA", "BraTS-SSA-", *_FROM_2023),
    Edition("2023-MEN", "BraTS-MEN-", *_FROM_2023, LesionRule(dilations=1)),
    METASTASES := Edition("2023-MET", "BraTS-MET-", *_FROM_2023, LesionRule(1, ignored_up_to_mm3=2), removable_mm3=2),
    POST_TREATMENT := Edition("2024-GLI", "BraTS-GLI-", *_WITH_CAVITY, rest=r"\d{5}-1\d\d"),
    DECATHLON := Edition("Decathlon", "BRATS_", *_ONE_FILE, rest=r"\d{3}"),
)


def edition_of(case: str) -> Edition | None:
    """Return the edition that a case's name belongs to. Of two with one prefix, the later has the stricter pattern."""
    return next((e for e in reversed(EDITIONS) if re.fullmatch(e.prefix + e.rest, case, re.IGNORECASE)), None)


def edition_named(name: str) -> Edition | None:
    """Return the edition with this full name, year or task: `2023-MEN`, `2021`, `men`. A year alone means glioma."""
    return next((e for e in EDITIONS if str(name).upper() in (e.name.upper(), *e.name.split("-"))), None)


def require_edition(name: str) -> Edition:
    if edition := edition_named(name):
        return edition
    raise MMSCAError(f"--edition is one of {', '.join(edition.name for edition in EDITIONS)}, not {name!r}.")


def official_name(case: str) -> str:
    """Restore the capitals of a BraTS name that was copied in another letter case."""
    edition = edition_of(case)
    if edition is None or case.startswith(edition.prefix):
        return case
    rest = case[len(edition.prefix) :].upper()
    for word in ("Training", "Validation", "Testing", "WashU"):
        rest = rest.replace(word.upper(), word)
    return edition.prefix + rest
