"""The BraTS editions: how each names its files and numbers its labels."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from nnunet_mmmsca.brats.labels import Tissue

CHANNELS = ("T1", "T1ce", "T2", "Flair")  # The names and order in nnU-Net's own BraTS converters.
MASK_SUFFIX = "seg"
BRATS_SHAPE = (240, 240, 155)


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

    def file_name(self, case: str, suffix: str) -> str:
        return f"{case}{self.separator}{suffix}.nii.gz"


_SHARED = {0: Tissue.BACKGROUND, 1: Tissue.NECROSIS, 2: Tissue.OEDEMA}
_UNTIL_2021 = ("_", ("t1", "t1ce", "t2", "flair"), _SHARED | {4: Tissue.ENHANCING})
_FROM_2023 = ("-", ("t1n", "t1c", "t2w", "t2f"), _SHARED | {3: Tissue.ENHANCING})

EDITIONS = (
    Edition("2017", "Brats17_", *_UNTIL_2021),
    Edition("2018", "Brats18_", *_UNTIL_2021),
    Edition("2019", "BraTS19_", *_UNTIL_2021),
    Edition("2020", "BraTS20_", *_UNTIL_2021),
    Edition("2021", "BraTS2021_", *_UNTIL_2021),
    Edition("2023-GLI", "BraTS-GLI-", *_FROM_2023),
    Edition("2023-SSA", "BraTS-SSA-", *_FROM_2023),
    Edition("2023-MEN", "BraTS-MEN-", *_FROM_2023, LesionRule(dilations=1)),
    Edition("2023-MET", "BraTS-MET-", *_FROM_2023, LesionRule(dilations=1, ignored_up_to_mm3=2)),
)


def edition_of(case: str) -> Edition | None:
    return next((edition for edition in EDITIONS if case.lower().startswith(edition.prefix.lower())), None)


def patient_of(case: str) -> str:
    """From 2023 the last three digits number the scans of one patient."""
    match = re.fullmatch(r"(BraTS-[A-Z]+-\d{5})-\d{3}", case, re.IGNORECASE)
    return match[1] if match else case
