"""Reading and checking one NIfTI volume."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip, isal_zlib
from nibabel import orientations
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError, SpatialImage
from nibabel.wrapstruct import WrapStructError

from nnunet_mmmsca.errors import MMSCAError

MAX_VOXELS = 2**28
RAS, LPS = np.eye(4), np.diag([-1, -1, 1, 1])

_AFFINE_TOLERANCE = np.array([1e-3, 1e-3, 1e-3, 0.1])  # In mm: for each axis's step, and for the origin.
_UNREADABLE: tuple[Any, ...] = (
    OSError,
    EOFError,
    ValueError,
    zlib.error,
    isal_zlib.error,
    ImageFileError,
    HeaderDataError,
    WrapStructError,
)


class UnknownLabelError(MMSCAError):
    """A mask holds a value that its scheme does not have."""


@dataclass(frozen=True)
class Volume:
    path: Path  # For an image in memory, what to call it.
    voxels: np.ndarray
    affine: np.ndarray
    header: nibabel.Nifti1Header

    @classmethod
    def read(cls, path: Path, *, axes: int = 3) -> Volume:
        with open_nifti(path) as image:
            return cls.of(image, path, axes=axes)

    @classmethod
    def of(cls, image: SpatialImage, path: Path, *, axes: int = 3) -> Volume:
        """Further axes of length 1, which some tools add, are dropped."""
        shape = image.shape[:axes]
        if len(shape) < axes or math.prod(image.shape[axes:]) != 1 or not 0 < math.prod(shape) <= MAX_VOXELS:
            raise MMSCAError(f"{path} has shape {image.shape}; expected {axes} axes and at most 2^28 voxels.")
        if image.get_data_dtype().kind not in "iuf":
            raise MMSCAError(f"{path} holds {image.get_data_dtype()}, not real numbers.")
        if image.affine is None or not np.isfinite(image.affine).all() or np.linalg.matrix_rank(image.affine) < 4:
            raise MMSCAError(f"{path} has an affine that does not place it in space.")
        header = nibabel.Nifti1Header.from_header(image.header)
        with _reading(path):
            return cls(path, np.asarray(image.dataobj).reshape(shape), np.asarray(image.affine), header)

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
        return cls(path, voxels, LPS @ affine, nibabel.Nifti1Header())

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(nibabel.affines.voxel_sizes(self.affine).tolist())

    def oriented_like(self, affine: np.ndarray) -> Volume:
        """The same volume in world space, with its axes stored in the order and direction that `affine` has."""
        turn = orientations.ornt_transform(*map(orientations.io_orientation, (self.affine, affine)))
        turned = self.affine @ orientations.inv_ornt_aff(turn, self.voxels.shape[:3])
        return replace(self, voxels=orientations.apply_orientation(self.voxels, turn), affine=turned)

    def on_grid_of(self, other: Volume) -> Volume:
        """Stored as `other` is. The two must have the same voxels in world space, apart from rounding."""
        turned = self.oriented_like(other.affine)
        if turned.voxels.shape != other.voxels.shape:
            raise MMSCAError(f"{self.path} has shape {self.voxels.shape}, but {other.path} has {other.voxels.shape}.")
        if (np.abs(turned.affine - other.affine) > _AFFINE_TOLERANCE).any():
            raise MMSCAError(f"{self.path} is shifted, scaled or flipped against {other.path}: their affines differ.")
        return replace(turned, affine=other.affine)

    def image_of(self, voxels: np.ndarray) -> nibabel.Nifti1Image:
        """Other voxels on this grid. The header keeps its geometry, and drops what described the old values."""
        image = nibabel.Nifti1Image(voxels, self.affine, self.header, dtype=voxels.dtype)
        image.header["cal_min"] = image.header["cal_max"] = 0
        image.header.extensions.clear()
        return image

    def relabelled(self, labels: Mapping[int, int], *, scheme: str) -> np.ndarray:
        """Translate every value through `labels`, which must know them all and keep 0 as it is."""
        flat = self.voxels.ravel(order="F")
        where = np.flatnonzero(flat != 0)
        values, inverse = np.unique(flat[where], return_inverse=True)
        if unknown := [value for value in values.tolist() if value not in labels]:
            shown = ", ".join(f"{value:g}" for value in unknown[:5])
            raise UnknownLabelError(f"{self.path} holds the unknown label {shown}; {scheme} has only {sorted(labels)}.")
        result = np.zeros(flat.shape, np.min_scalar_type(int(max(labels.values()))))
        result[where] = np.array([labels[value] for value in values.tolist()], result.dtype)[inverse]
        return result.reshape(self.voxels.shape, order="F")


@contextmanager
def open_nifti(path: Path, *, header_only: bool = False) -> Iterator[nibabel.Nifti1Image]:
    """Voxels are read when they are asked for, within the block."""
    with _reading(path), igzip.open(path) if is_compressed(path) else path.open("rb") as file:
        yield nibabel.Nifti1Image.from_file_map(nibabel.Nifti1Image.make_file_map({"image": file}), mmap=False)
        if not header_only:
            file.read(1)  # Only at its end does gzip verify its checksum.


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        cause = "it is empty" if path.is_file() and not path.stat().st_size else " ".join(str(error).split())
        raise MMSCAError(f"{path} cannot be read: {cause}") from error


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def compress(image: nibabel.Nifti1Image) -> bytes:
    """The content of a `.nii.gz` file."""
    return igzip.compress(image.to_bytes(), mtime=0)


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """The smallest box around a 3D mask, or one voxel if the mask is empty."""
    plane = np.asarray(mask.any(axis=0))
    found = [np.flatnonzero(line) for line in (mask.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0))]
    return tuple(slice(where[0], where[-1] + 1) if len(where) else slice(0, 1) for where in found)
