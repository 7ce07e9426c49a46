"""Reading the probabilities that nnU-Net saves beside a mask."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_mmmsca.brats.masks import Mask
from nnunet_mmmsca.brats.schemes import Scheme, dataset_folder
from nnunet_mmmsca.brats.volumes import RAS, Volume
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json


def probability_file(prediction: Mask) -> Path | None:
    """Only with a `dataset.json` is it known what its channels mean."""
    path = prediction.path
    file = path.with_name(path.name.removesuffix(".gz")).with_suffix(".npz")
    return file if prediction.scheme.is_brats and prediction.scheme.painted is not None and file.exists() else None


def read_probabilities(file: Path, scheme: Scheme, stored: Volume, *, like: Volume) -> np.ndarray:
    """One map per `Tissue` on the grid of `like`. `stored` is the mask that was saved with them."""
    grid = stored.oriented_like(RAS) if _reader_reorients(file.parent) else stored
    try:
        outputs = np.load(file)["probabilities"].transpose(0, 3, 2, 1)
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise MMSCAError(f"{file} does not hold nnU-Net's probabilities: {error}") from error
    channels = len(scheme.painted or ()) or len(scheme.labels) - (scheme.ignored is not None)
    if outputs.shape != (channels, *grid.voxels.shape):
        raise MMSCAError(f"{file} has shape {outputs.shape}, not {channels} maps on the grid of {stored.path}.")
    tissues = np.moveaxis(scheme.per_tissue(outputs), 0, -1)
    return np.moveaxis(replace(grid, voxels=tissues).oriented_like(like.affine).voxels, -1, 0)


def _reader_reorients(folder: Path) -> bool:
    """nnU-Net saves probabilities as its reader holds the image, and two readers turn every image to RAS."""
    described = dataset_folder(folder) or folder
    keys = {"plans.json": "image_reader_writer", "dataset.json": "overwrite_image_reader_writer"}
    readers = [read_json(described / name).get(key) for name, key in keys.items() if (described / name).exists()]
    return any(str(reader).endswith("WithReorient") for reader in readers)
