"""Changes that make a scan other than a model expects. Each takes and returns one sequence's voxels."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation


def moved(image, *, voxel_mm, axis=2, degrees=6, mm=3):
    turn, centre = Rotation.from_rotvec(degrees * np.eye(3)[axis], degrees=True).as_matrix(), np.array(image.shape) / 2
    offset = centre - turn @ centre + np.eye(3)[axis - 1] * mm / voxel_mm
    return ndimage.affine_transform(image.astype(np.float32), turn, offset, order=1)


def with_skull(image, depth, *, bone=(6, 0.15), scalp=(6, 1.5)):
    """Each layer has a thickness in mm and a share of the brain's intensity. `depth` is in mm from the brain."""
    level = np.median(image[image != 0])
    layers = [depth == 0, depth <= bone[0], depth <= bone[0] + scalp[0]]
    texture = np.random.default_rng(0).uniform(0.8, 1.2, image.shape)
    return np.select(layers, [image, bone[1] * level * texture, scalp[1] * level * texture]).astype(np.float32)


def depth_from(image, *, voxel_mm):
    return ndimage.distance_transform_edt(~ndimage.binary_fill_holes(image != 0), voxel_mm)


def _spline(image):
    there = ndimage.shift(image.astype(np.float32), 0.3, order=3, mode="nearest")
    return ndimage.shift(there, -0.3, order=3, mode="nearest")


BACKGROUNDS = {
    "z-scored": lambda image: ((image - image.mean()) / image.std()).astype(np.float32),
    "z-scored by the brain": lambda image: ((image - image[image != 0].mean()) / image[image != 0].std()).astype("f4"),
    "z-scored, then padded": lambda image: np.pad(BACKGROUNDS["z-scored"](image)[1:-1, 1:-1], [[1], [1], [0]]),
    "plus 1": lambda image: image.astype(np.int32) + 1,
    "NaN": lambda image: np.where(image == 0, np.nan, image).astype(np.float32),
    "faint noise": lambda image: (
        image + np.random.default_rng(0).normal(0, 1e-3 * image.max(), image.shape).astype("f4")
    ),
    "splines": _spline,
}
