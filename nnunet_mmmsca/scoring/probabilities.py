"""Reading the probabilities that nnU-Net saves beside a mask, and keeping the little that post-processing needs."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_mmmsca.brats.descriptions import dataset_folder
from nnunet_mmmsca.brats.marks import checksum
from nnunet_mmmsca.brats.masks import Mask
from nnunet_mmmsca.brats.schemes import Scheme
from nnunet_mmmsca.brats.volumes import RAS, Volume
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json, read_whole_json, write_json
from nnunet_mmmsca.inference.postprocessing import Pieces, whole_tumour


def probability_file(prediction: Mask) -> Path | None:
    """Only with a `dataset.json` is it known what its channels mean."""
    file = _beside(prediction.path, ".npz")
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


def keep_piece_probabilities(prediction: Mask) -> None:
    """Write the mean probability of each piece of a mask beside it, which outlasts the far larger `.npz`."""
    if file := probability_file(prediction):
        stored = Volume.read(prediction.path)
        tumour = whole_tumour(read_probabilities(file, prediction.scheme, stored, like=stored))
        means = _pieces(prediction, stored, tumour).probabilities
        write_json(pieces_file(prediction), {"mask": checksum(stored.voxels), "probabilities": means.tolist()})


def pieces_file(prediction: Mask) -> Path:
    return _beside(prediction.path, ".pieces")


def read_tumour_probability(prediction: Mask, stored: Volume, *, like: Volume) -> np.ndarray | None:
    """On the grid of `like`, if it is known. Without the `.npz`, each piece has its mean throughout."""
    if file := probability_file(prediction):
        return whole_tumour(read_probabilities(file, prediction.scheme, stored, like=like))
    if not (kept := read_whole_json(pieces_file(prediction))) or kept["mask"] != checksum(stored.voxels):
        return None
    means = np.array(kept["probabilities"], np.float32)[_pieces(prediction, stored).numbers]
    return replace(stored, voxels=means).oriented_like(like.affine).voxels


def _pieces(prediction: Mask, stored: Volume, tumour: np.ndarray | None = None) -> Pieces:
    return Pieces(stored.relabelled(prediction.scheme.labels, scheme=prediction.scheme.name), tumour)


def _beside(mask: Path, suffix: str) -> Path:
    return mask.with_name(mask.name.removesuffix(".gz")).with_suffix(suffix)


def _reader_reorients(folder: Path) -> bool:
    """nnU-Net saves probabilities as its reader holds the image, and two readers turn every image to RAS."""
    described = dataset_folder(folder) or folder
    keys = {"plans.json": "image_reader_writer", "dataset.json": "overwrite_image_reader_writer"}
    readers = [read_json(described / name).get(key) for name, key in keys.items() if (described / name).exists()]
    return any(str(reader).endswith("WithReorient") for reader in readers)
