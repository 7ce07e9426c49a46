"""What `mmsca predict` notes in the header of a mask, where it cannot be parted from the voxels."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_mmmsca.brats.editions import Edition, edition_named
from nnunet_mmmsca.brats.volumes import open_nifti
from nnunet_mmmsca.errors import MMSCAError

_TEXT = re.compile(r"mmsca labels=(\S+) from=(\w*)/(\w*) crc=(\w+)")


@dataclass(frozen=True)
class Mark:
    edition: Edition  # Whose labels the mask has.
    scans: str  # A digest of the files that were segmented,
    settings: str  # and one of the weights and the settings.
    checksum: str  # Of the voxels as they were written.

    def __bytes__(self) -> bytes:
        return f"mmsca labels={self.edition.name} from={self.scans}/{self.settings} crc={self.checksum}".encode()


def checksum(voxels: np.ndarray) -> str:
    return f"{zlib.crc32(voxels.tobytes(order='F')):08x}"


def read_mark(path: Path) -> Mark | None:
    try:
        with open_nifti(path, header_only=True) as image:
            match = _TEXT.fullmatch(image.header["descrip"].item().decode("latin-1"))
    except MMSCAError:
        return None
    return Mark(edition, match[2], match[3], match[4]) if match and (edition := edition_named(match[1])) else None
