"""Phantom downloads, and ways to store them differently."""

import gzip
import shutil
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

from nnunet_mmmsca.brats.phantoms import write_phantom

SUFFIXES = ("t1", "t1ce", "t2", "flair")


def reoriented(image, axes):
    return image.as_reoriented(ornt_transform(io_orientation(image.affine), axcodes2ornt(axes)))


def reorient(path, axes):
    image = reoriented(nibabel.load(path, mmap=False), axes)
    nibabel.save(nibabel.Nifti1Image(np.asarray(image.dataobj), image.affine), path)


def in_world(path_or_image):
    image = path_or_image if isinstance(path_or_image, nibabel.Nifti1Image) else nibabel.load(path_or_image)
    return np.asarray(nibabel.as_closest_canonical(image).dataobj)


def move(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return path.rename(target)


def uncompress(path):
    path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
    path.unlink()
    return path.with_suffix("")


def as_decathlon(case, root, name, *, order=("flair", "t1", "t1ce", "t2")):
    """Of a case from before 2023. The Decathlon has 1 for oedema, 2 for the non-enhancing core and 3 for enhancing."""
    images = [nibabel.load(case / f"{case.name}_{suffix}.nii.gz") for suffix in (*order, "seg")]
    *channels, mask = (np.asarray(image.dataobj) for image in images)
    labels = np.array([0, 2, 1, 0, 3], np.uint8)[mask]
    for folder, array in (("imagesTr", np.stack(channels, -1).astype(np.float32)), ("labelsTr", labels)):
        (root / folder).mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(array, images[0].affine), root / folder / f"{name}.nii.gz")


def as_nnunet(case, folder, order=SUFFIXES, *, name=None):
    folder.mkdir(parents=True, exist_ok=True)
    for channel, suffix in enumerate(order):
        shutil.copy(case / f"{case.name}_{suffix}.nii.gz", folder / f"{name or case.name}_000{channel}.nii.gz")
    return folder


def write_as(root, pattern, *, seed, suffixes=(*SUFFIXES, "seg"), shape=(20, 20, 14)):
    """A phantom in the labels of 2021, whose files are `pattern` with each suffix for `{}`."""
    with tempfile.TemporaryDirectory() as scratch:
        case = write_phantom(Path(scratch), "BraTS2021_0", seed=seed, shape=shape)
        for own, suffix in zip((*SUFFIXES, "seg"), suffixes, strict=False):
            (target := root / pattern.replace("{}", suffix)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(case / f"BraTS2021_0_{own}.nii.gz", target)
