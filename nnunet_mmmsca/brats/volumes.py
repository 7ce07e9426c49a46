"""Reading and checking one NIfTI volume."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from nnunet_mmmsca.errors import MMSCAError

MAX_VOXELS = 2**28
GRID_TOLERANCE_MM = 1e-3


@dataclass(frozen=True)
class Volume:
    path: Path
    voxels: np.ndarray
    affine: np.ndarray
    header: nibabel.Nifti1Header

    @classmethod
    def read(cls, path: Path) -> Volume:
        try:
            image = nibabel.Nifti1Image.from_filename(path, mmap=False)
            if image.ndim != 3 or math.prod(image.shape) > MAX_VOXELS:
                raise MMSCAError(f"{path} has shape {image.shape}; expected 3 axes and at most 2^28 voxels.")
            return cls(path, np.asarray(image.dataobj), np.asarray(image.affine), image.header)
        except (
            OSError,
            EOFError,
            zlib.error,
            ImageFileError,
            HeaderDataError,
            nibabel.wrapstruct.WrapStructError,
        ) as e:
            raise MMSCAError(f"{path} cannot be read: {' '.join(str(e).split())}") from e

    def require_grid_of(self, other: Volume) -> None:
        if self.voxels.shape != other.voxels.shape:
            raise MMSCAError(f"{self.path} has shape {self.voxels.shape}, but {other.path} has {other.voxels.shape}.")
        if not np.allclose(self.affine, other.affine, rtol=0, atol=GRID_TOLERANCE_MM):
            raise MMSCAError(f"{self.path} is shifted, scaled or flipped against {other.path}: their affines differ.")

    def relabelled(self, labels: Mapping[int, int], *, scheme: str) -> np.ndarray:
        """Translate every value through `labels`, which must know them all and keep 0 as it is."""
        flat = self.voxels.ravel(order="F")
        where = np.flatnonzero(flat != 0)
        values, inverse = np.unique(flat[where], return_inverse=True)
        if unknown := [value for value in values.tolist() if value not in labels]:
            shown = ", ".join(f"{value:g}" for value in unknown[:5])
            raise MMSCAError(f"{self.path} holds the unknown label {shown}; {scheme} has only {sorted(labels)}.")
        result = np.zeros(flat.shape, np.uint8)
        result[where] = np.array([labels[value] for value in values.tolist()], np.uint8)[inverse]
        return result.reshape(self.voxels.shape, order="F")
