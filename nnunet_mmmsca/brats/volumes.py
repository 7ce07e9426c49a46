"""Reading, checking, reorienting, relabelling and compressing one volume."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from gzip import GzipFile
from io import IOBase
from pathlib import Path
from typing import Any, cast

import nibabel
import numpy as np
from isal import igzip, isal_zlib
from nibabel import orientations
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError, SpatialImage
from nibabel.wrapstruct import WrapStructError
from xopen import xopen

from nnunet_mmmsca.errors import MMSCAError

MAX_VOXELS = 2**28
LABEL_TOLERANCE = 0.02  # nibabel scales floats that it saves as integers, so that 1 comes back as 1.004.
RAS, LPS = np.eye(4), np.diag([-1, -1, 1, 1])
FLIPS = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]

_AFFINE_TOLERANCE = np.array([1e-3, 1e-3, 1e-3, 0.1])  # In mm: for each axis's step, and for the origin.
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # By NIfTI's codes for metres and micrometres.
_LARGEST_VOXEL_MM = 100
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
    affine: np.ndarray  # In mm, whatever the header's units.
    header: nibabel.Nifti1Header
    verbatim: bool = False  # Whether the file is a gzipped NIfTI-1 in mm with these values, as nnU-Net can read it.

    @classmethod
    def read(cls, path: Path, *, axes: int = 3) -> Volume:
        """Read a NIfTI file, or one in any other format that SimpleITK reads."""
        if not path.name.lower().endswith((".nii", ".nii.gz")):
            return cls.of(_read_with_simpleitk(path, axes=axes), path, axes=axes)
        with open_nifti(path) as image:
            volume = cls.of(image, path, axes=axes)
            gzipped = isinstance(image.file_map["image"].fileobj, GzipFile)
        plain = type(image) is nibabel.Nifti1Image and _mm_per_unit(volume.header) == 1
        return replace(volume, verbatim=gzipped and plain)

    @classmethod
    def of(cls, image: SpatialImage, path: Path, *, axes: int = 3) -> Volume:
        """Check an image and load its voxels. Extra axes of length 1, which some tools add, are dropped."""
        _require_shape(image.shape, path, axes=axes)
        if image.get_data_dtype().kind not in "iuf":
            raise MMSCAError(f"{path} holds {image.get_data_dtype()}, not real numbers.")
        if image.affine is None or not np.isfinite(image.affine).all() or np.linalg.matrix_rank(image.affine) < 4:
            raise MMSCAError(f"{path} has an affine that does not place it in space.")
        header = nibabel.Nifti1Header.from_header(image.header, check=False)
        header["sizeof_hdr"], header["magic"] = header.sizeof_hdr, header.single_magic  # NIfTI-2 has others.
        affine = _scaled(image.affine, unit := _mm_per_unit(header))
        if unit > 1 and (size := nibabel.affines.voxel_sizes(affine).max()) > _LARGEST_VOXEL_MM:
            raise MMSCAError(f"{path} has voxels of {size / unit:g} metres. Correct the units in its header.")
        with _reading(path):
            return cls(path, np.asarray(image.dataobj).reshape(image.shape[:axes]), affine, header)

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(nibabel.affines.voxel_sizes(self.affine).tolist())

    def oriented_like(self, affine: np.ndarray) -> Volume:
        """Return the same volume in world space, with its axes in the order and direction that `affine` has."""
        transform = orientations.ornt_transform(*map(orientations.io_orientation, (self.affine, affine)))
        new_affine = self.affine @ orientations.inv_ornt_aff(transform, self.voxels.shape[:3])
        return replace(self, voxels=orientations.apply_orientation(self.voxels, transform), affine=new_affine)

    def on_grid_of(self, other: Volume) -> Volume:
        """Return the volume oriented like `other`. Refuse it unless both have the same grid, apart from rounding."""
        reoriented = self.oriented_like(other.affine)
        if reoriented.voxels.shape != other.voxels.shape:
            raise MMSCAError(f"{self.path} has shape {self.voxels.shape}, but {other.path} has {other.voxels.shape}.")
        if (np.abs(reoriented.affine - other.affine) > _AFFINE_TOLERANCE).any():
            raise MMSCAError(f"{self.path} is shifted, scaled or flipped against {other.path}: their affines differ.")
        return replace(reoriented, affine=other.affine)

    def image_of(self, voxels: np.ndarray, *, in_mm: bool = False) -> nibabel.Nifti1Image:
        """Return an image of `voxels` on this grid. The header keeps its geometry, but nothing on the old values."""
        unit = _mm_per_unit(self.header)
        affine = self.affine if in_mm else _scaled(self.affine, 1 / unit)
        image = nibabel.Nifti1Image(voxels, affine, self.header, dtype=voxels.dtype)
        if in_mm and unit != 1:
            image.header.set_xyzt_units("mm")
        image.header["cal_min"] = image.header["cal_max"] = 0
        image.header.extensions.clear()
        return image

    def label_values(self) -> set[float]:
        """Return the values in a mask, other than 0."""
        return set(self._labelled()[1]) - {0}

    def relabelled(self, labels: Mapping[int, int], *, scheme: str) -> np.ndarray:
        """Translate every value through `labels`, which must know them all and keep 0 as it is."""
        where, values, inverse = self._labelled()
        if unknown := [value for value in values if value not in labels]:
            listed = ", ".join(f"{value:g}" for value in unknown[:5])
            raise UnknownLabelError(
                f"{self.path} holds the unknown label {listed}; {scheme} has only {sorted(labels)}."
            )
        result = np.zeros(self.voxels.size, np.min_scalar_type(int(max(labels.values()))))
        result[where] = np.array([labels[int(value)] for value in values], result.dtype)[inverse]
        return result.reshape(self.voxels.shape, order="F")

    def _labelled(self) -> tuple[np.ndarray, list[float], np.ndarray]:
        """Return the flat indices of a mask's foreground, its distinct values, and each voxel's index into those."""
        flat = self.voxels.ravel(order="F")
        where = np.flatnonzero(flat != 0)
        if np.isnan(flat[0]):  # The background is NaN.
            where = where[~np.isnan(flat[where])]
        values, inverse = np.unique(flat[where], return_inverse=True)
        is_integer = np.isclose(values, np.rint(values), rtol=0, atol=LABEL_TOLERANCE)
        return where, np.where(is_integer, np.rint(values), values).tolist(), inverse


Scan = dict[str, Volume]  # By channel, all on the grid of the first. An absent sequence is left out.


@contextmanager
def open_nifti(path: Path, *, header_only: bool = False) -> Iterator[nibabel.Nifti1Image]:
    """Open a NIfTI file lazily. Its voxels can be read only within the block."""
    with (
        _reading(path),
        path.open("rb") as named,
        open(named.fileno(), "rb", closefd=False) as nameless,  # Without a name, xopen goes by the content.
        xopen(nameless, "rb", threads=0) as file,
    ):
        is_nifti2 = nibabel.Nifti2Header.may_contain_header(file.read(nibabel.Nifti2Header.sizeof_hdr))
        file.seek(0)
        kind = nibabel.Nifti2Image if is_nifti2 else nibabel.Nifti1Image
        yield kind.from_file_map(kind.make_file_map({"image": cast(IOBase, file)}), mmap=False)
        if not header_only:
            file.read(1)  # Only at its end does gzip verify its checksum.


def _read_with_simpleitk(path: Path, *, axes: int) -> nibabel.Nifti1Image:
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        size, values = (*reader.GetSize(), 1)[: max(3, reader.GetDimension())], reader.GetNumberOfComponents()
        _require_shape(size if values == 1 else (*size, values), path, axes=axes)
        voxels = sitk.GetArrayFromImage(reader.Execute())
    except RuntimeError as error:
        raise MMSCAError(f"{path} cannot be read: {str(error).strip().splitlines()[-1]}") from error
    count, affine = reader.GetDimension(), np.eye(4)
    steps, spatial = np.reshape(reader.GetDirection(), (count, count)) * reader.GetSpacing(), min(count, 3)
    affine[:spatial, :spatial], affine[:spatial, 3] = steps[:spatial, :spatial], reader.GetOrigin()[:spatial]
    voxels = np.atleast_3d(voxels.T) if values == 1 else np.moveaxis(voxels.T, 0, -1)
    return nibabel.Nifti1Image(voxels, LPS @ affine, dtype=voxels.dtype)


def _require_shape(shape: Sequence[int], path: Path, *, axes: int) -> None:
    if len(shape) < axes or math.prod(shape[axes:]) != 1 or not 0 < math.prod(shape) <= MAX_VOXELS:
        raise MMSCAError(f"{path} has shape {shape}; expected {axes} axes and at most 2^28 voxels.")


def _mm_per_unit(header: nibabel.Nifti1Header) -> float:
    return _MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1)


def _scaled(affine: np.ndarray, factor: float) -> np.ndarray:
    return np.diag([factor, factor, factor, 1]) @ affine


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        cause = "it is empty" if path.is_file() and not path.stat().st_size else " ".join(str(error).split())
        raise MMSCAError(f"{path} cannot be read: {cause}") from error


def compress(image: nibabel.Nifti1Image) -> bytes:
    """Return the image as the content of a `.nii.gz` file."""
    return igzip.compress(image.to_bytes(), mtime=0)


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """Return the smallest box around a 3D mask, or one voxel if the mask is empty."""
    plane = np.asarray(mask.any(axis=0))
    occupied = [np.flatnonzero(line) for line in (mask.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0))]
    return tuple(slice(where[0], where[-1] + 1) if len(where) else slice(0, 1) for where in occupied)
