"""Synthetic heads with tumours, written as a BraTS download, for the demo and the tests."""

from pathlib import Path

import nibabel
import numpy as np
from scipy.ndimage import gaussian_filter

from nnunet_mmmsca.brats.editions import CHANNELS, Tissue, edition_of, values_by_tissue
from nnunet_mmmsca.errors import MMSCAError

PHANTOM_DESCRIPTION = b"mmsca phantom"  # In each header, so that no report can pass phantoms off as scans.

_FIELD_OF_VIEW_MM = 240
_CONTRAST = {  # Relative to healthy brain, in T1, T1ce, T2 and FLAIR.
    Tissue.BACKGROUND: (1.0, 1.0, 1.0, 1.0),
    Tissue.OEDEMA: (0.8, 0.8, 1.6, 1.9),
    Tissue.NECROSIS: (0.5, 0.45, 2.1, 1.3),
    Tissue.ENHANCING: (0.85, 2.0, 1.4, 1.5),
    Tissue.CAVITY: (0.2, 0.2, 2.6, 0.3),
    Tissue.CYST: (0.3, 0.3, 2.8, 0.9),
}


def make_phantom(seed: int, shape: tuple[int, int, int], *, extra: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return four images and a map of `Tissue` values: necrosis within an enhancing rim within oedema.

    An `extra` tissue replaces the upper half of the core.
    """
    random = np.random.default_rng(seed)
    grid = np.stack(np.meshgrid(*(np.linspace(-1, 1, size, dtype=np.float32) for size in shape), indexing="ij"), -1)

    def texture() -> np.ndarray:
        noise = gaussian_filter(random.standard_normal(shape, np.float32), max(shape) / 20)
        return noise / noise.std()

    brain = np.linalg.norm(grid / (np.array([0.58, 0.71, 0.91]) * random.uniform(0.95, 1.05, 3)), axis=-1) < 1
    distance = np.linalg.norm((grid - random.uniform(-0.2, 0.2, 3)) / random.uniform(0.3, 0.45, 3), axis=-1)
    distance += 0.06 * texture()
    tissues = np.zeros(shape, np.uint8)
    for tissue, radius in ((Tissue.OEDEMA, 1.0), (Tissue.ENHANCING, 0.7), (Tissue.NECROSIS, 0.4)):
        tissues[brain & (distance < radius)] = tissue
    if extra:
        tissues[brain & (distance < 0.7) & (grid[..., 2] > grid[..., 2][tissues > 0].mean())] = extra
    images = np.moveaxis(np.array(list(_CONTRAST.values()), np.float32)[tissues], -1, 0)
    images = images + 0.08 * texture() + 0.08 * random.standard_normal(images.shape, np.float32)
    return (images.clip(0.05) * brain * 400).astype(np.int16), tissues


def write_phantom(source: Path, case: str, *, seed: int, shape: tuple[int, int, int] = (40, 40, 26)) -> Path:
    """Write `source/case/`, with the file names and labels of the edition that `case` is named after."""
    edition = edition_of(case)
    if edition is None or not edition.suffixes:
        raise MMSCAError(f"{case!r} is not named like a case of any BraTS edition.")
    extra = next((tissue for tissue in edition.labels.values() if tissue > Tissue.ENHANCING), None)
    images, tissues = make_phantom(seed, shape, extra=extra)
    values = [0, 0, 1, 1] if edition.own_regions else values_by_tissue(edition.labels)
    mask, sequences = np.array(values, np.uint8)[tissues], [images[CHANNELS.index(name)] for name in edition.channels]
    spacing = _FIELD_OF_VIEW_MM / max(shape)
    folder = source / case
    folder.mkdir(parents=True)
    for suffix, voxels in zip((*edition.suffixes, edition.masks[0]), (*sequences, mask), strict=True):
        image = nibabel.Nifti1Image(voxels, np.diag([-spacing, -spacing, spacing, 1]))
        image.header["descrip"] = PHANTOM_DESCRIPTION
        nibabel.save(image, folder / edition.file_name(case, suffix))
    return folder


def write_phantoms(source: Path, *, count: int, shape: tuple[int, int, int] = (40, 40, 26)) -> None:
    for seed in range(count):
        write_phantom(source, f"BraTS2021_Phantom_{seed:03d}", seed=seed, shape=shape)
