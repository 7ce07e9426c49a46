"""The provenance that `mmsca predict` records in a mask's NIfTI header, where it stays with the voxels."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.nifti1 import Nifti1Header

from nnunet_mmmsca.brats.checks import MISALIGNED, SKULL
from nnunet_mmmsca.brats.editions import OWN_LABELS, Edition, edition_named
from nnunet_mmmsca.brats.volumes import open_nifti
from nnunet_mmmsca.errors import MMSCAError

_TEXT = re.compile(r"mmsca labels=(\S+) from=(\w*)/(\w*) crc=(\w+)")
_ABSENT = "absent="
_FIELDS = ("descrip", "aux_file", "intent_name")


@dataclass(frozen=True)
class MaskHeader:
    edition: Edition  # The edition whose label values the mask uses.
    scans: str  # A digest of the files that were segmented.
    settings: str  # A digest of the weights and the settings.
    checksum: str  # A checksum of the voxels as they were written.
    absent: tuple[str, ...] = ()  # The sequences that were missing from the model's input.
    unprepared: tuple[str, ...] = ()  # The faults that --allow-unprepared accepted.

    @property
    def origin(self) -> tuple[str, str]:
        return self.scans, self.settings

    def write(self, header: Nifti1Header) -> None:
        header["descrip"] = f"mmsca labels={self.edition.name} from={self.scans}/{self.settings} crc={self.checksum}"
        header["aux_file"] = _ABSENT + ",".join(self.absent) if self.absent else ""
        header["intent_name"] = ",".join(self.unprepared)


def voxel_checksum(voxels: np.ndarray) -> str:
    """Return the checksum of a mask's values. It is unchanged if an editor saves them in another data type."""
    with np.errstate(invalid="ignore"):
        values = labels if np.array_equal(labels := voxels.astype(np.uint8, copy=False), voxels) else voxels
    return f"{zlib.crc32(values.tobytes(order='F')):08x}"


def written_edition(name: str) -> Edition | None:
    return OWN_LABELS if name == OWN_LABELS.name else edition_named(name)


def read_mask_header(path: Path) -> MaskHeader | None:
    try:
        with open_nifti(path, header_only=True) as image:
            text, note, causes = (image.header[key].item().decode("latin-1") for key in _FIELDS)
    except MMSCAError:
        return None
    if not (match := _TEXT.fullmatch(text)) or not (edition := written_edition(match[1])):
        return None
    absent = note.removeprefix(_ABSENT).split(",") if note.startswith(_ABSENT) else ()
    unprepared = tuple(cause for cause in causes.split(",") if cause in (SKULL, MISALIGNED))
    return MaskHeader(edition, match[2], match[3], match[4], tuple(absent), unprepared)
