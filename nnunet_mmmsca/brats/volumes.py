"""Reading and checking one NIfTI volume."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel
import numpy as np
from nibabel import orientations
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
            if not np.isfinite(image.affine).all() or np.linalg.matrix_rank(image.affine) < 4:
                raise MMSCAError(f"{path} has an affine that does not place it in space.")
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

    @classmethod
    def read_any_format(cls, path: Path) -> Volume:
        """Also the other formats in which nnU-Net writes masks."""
        if path.name.lower().endswith((".nii", ".nii.gz")):
            return cls.read(path)
        import SimpleITK as sitk

        try:
            image = sitk.ReadImage(path)
        except RuntimeError as error:
            raise MMSCAError(f"{path} cannot be read.") from error
        axes, affine = image.GetDimension(), np.eye(4)
        affine[:axes, :axes] = np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing()
        affine[:axes, 3] = image.GetOrigin()
        voxels = np.atleast_3d(sitk.GetArrayFromImage(image).T)
        return cls(path, voxels, np.diag([-1, -1, 1, 1]) @ affine, nibabel.Nifti1Header())

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(nibabel.affines.voxel_sizes(self.affine).tolist())

    def oriented_like(self, affine: np.ndarray) -> Volume:
        """The same volume in world space, with its axes stored in the order and direction that `affine` has."""
        turn = orientations.ornt_transform(*map(orientations.io_orientation, (self.affine, affine)))
        turned = self.affine @ orientations.inv_ornt_aff(turn, self.voxels.shape[:3])
        return replace(self, voxels=orientations.apply_orientation(self.voxels, turn), affine=turned)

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
        result = np.zeros(flat.shape, np.min_scalar_type(int(max(labels.values()))))
        result[where] = np.array([labels[value] for value in values.tolist()], result.dtype)[inverse]
        return result.reshape(self.voxels.shape, order="F")
