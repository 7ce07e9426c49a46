"""Reading the sequences of a case, and checking that they and its mask belong together."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from nnunet_mmmsca.brats.background import with_zero_background, without_nan_background
from nnunet_mmmsca.brats.cases import Case
from nnunet_mmmsca.brats.labels import REGIONS
from nnunet_mmmsca.brats.volumes import FLIPS, Scan, Volume
from nnunet_mmmsca.errors import MMSCAError

Key = TypeVar("Key")

FIELD_OF_VIEW_MM = (10, 1500)
MOST_OUTSIDE_BRAIN = 0.25
SMALLEST_JUDGED_ML = 5  # A smaller tumour's mirror image could lie on something bright by chance.
BRIGHTER_BY = 0.75  # Standard deviations of FLAIR within the brain.


def read_scan(case: Case) -> Scan:
    if case.stack:
        volumes = _split_stack(Volume.read(case.files[0], axes=4), case.stack, case.images)
    else:
        volumes = _each({channel: partial(Volume.read, path) for channel, path in case.images.items()})
    return check_scan(volumes, may_lack=case.may_lack)


def read_labelled(case: Case) -> tuple[Scan, np.ndarray]:
    """Also its mask, as `Tissue` values."""
    assert case.mask and case.scheme
    scan = read_scan(case)
    mask = Volume.read(case.mask).on_grid_of(next(iter(scan.values())))
    tissues = mask.relabelled(case.scheme.labels, scheme=case.scheme.name)
    _check_mask(mask, tissues, scan)
    return scan, tissues


def _split_stack(stack: Volume, order: tuple[str, ...], channels: Iterable[str]) -> Scan:
    if stack.voxels.shape[3] != len(order):
        raise MMSCAError(f"{stack.path} holds {stack.voxels.shape[3]} volumes, not those of {', '.join(order)}.")
    named = stack.path.with_name
    return {
        name: replace(stack, path=named(f"{stack.path.name} ({name})"), voxels=stack.voxels[..., order.index(name)])
        for name in channels
    }


def check_scan(volumes: Mapping[str, Volume], *, may_lack: bool) -> Scan:
    """On one grid, and on a background of zeros."""
    if may_lack:
        volumes = {channel: volume for channel, volume in volumes.items() if volume.voxels.any()} or volumes
    first = next(iter(volumes.values()))
    extent = max(np.multiply(first.spacing, first.voxels.shape))
    if not FIELD_OF_VIEW_MM[0] <= extent <= FIELD_OF_VIEW_MM[1]:
        raise MMSCAError(f"{first.path} is {extent:g} mm across. Correct the voxel size or the units in its header.")
    scan = _each({channel: partial(_checked, volume, first) for channel, volume in volumes.items()})
    for one, other in itertools.combinations(scan.values(), 2):
        if all(np.array_equal(one.voxels[part], other.voxels[part]) for part in (np.s_[..., ::16], ...)):
            raise MMSCAError(f"{one.path} and {other.path} are the same image, given for two sequences.")
    return with_zero_background(scan)


def _check_mask(mask: Volume, tissues: np.ndarray, scan: Scan) -> None:
    """Finds a mask whose header is right and whose voxels are not. `tissues` are its values, translated."""
    flair, flat = scan.get("Flair"), tissues.ravel(order="F")
    found = np.flatnonzero(flat != 0)
    where = np.unravel_index(found[np.isin(flat[found], REGIONS["WT"])], tissues.shape, order="F")
    outside = np.all([volume.voxels[where] == 0 for volume in scan.values()], axis=0)
    if outside.sum() > MOST_OUTSIDE_BRAIN * len(outside):
        raise MMSCAError(f"{mask.path} is shifted or flipped: {outside.mean():.0%} of its tumour is outside the brain.")
    if flair is None or len(outside) * math.prod(flair.spacing) < 1000 * SMALLEST_JUDGED_ML:
        return
    sample = flair.voxels[::2, ::2, ::2]
    brain, own = sample[sample != 0], flair.voxels[where].mean(dtype=float)
    # After surgery a correct mask may be dark, and its mirror image then only as bright as any healthy brain.
    needed = max(own, brain.mean(dtype=float)) + BRIGHTER_BY * brain.std(dtype=float)
    if any(np.flip(flair.voxels, axes)[where].mean(dtype=float) > needed for axes in FLIPS):
        raise MMSCAError(f"{mask.path} is flipped against {flair.path}: its mirror image is what covers the tumour.")


def fingerprint(volume: Volume) -> str:
    """Of the voxels, whatever their type and however their axes are stored: the checksums of all slices."""
    bits = np.asarray(volume.voxels, np.float32, order="F").T.view(np.uint32)
    plane = bits.sum(axis=0, dtype=np.uint32)
    lines = (bits.sum(axis=(1, 2), dtype=np.uint32), *(plane.sum(axis=axis, dtype=np.uint32) for axis in (0, 1)))
    return hashlib.sha256(b"".join(sorted(min(line.tobytes(), line[::-1].tobytes()) for line in lines))).hexdigest()


def _each(steps: Mapping[Key, Callable[[], Volume]]) -> dict[Key, Volume]:
    """Names every bad file of a case, not just the first."""
    done, problems = {}, []
    for key, step in steps.items():
        try:
            done[key] = step()
        except MMSCAError as error:
            problems.append(str(error))
    if problems:
        raise MMSCAError(" ".join(problem.removesuffix(".") + "." for problem in problems))
    return done


def _checked(volume: Volume, first: Volume) -> Volume:
    low, high = volume.voxels.min(), volume.voxels.max()
    if np.isnan(low):
        volume = without_nan_background(volume)
        low, high = volume.voxels.min(), volume.voxels.max()
    if not np.isfinite([low, high]).all():
        raise MMSCAError(f"{volume.path} holds NaN or infinite values within the brain.")
    if low == high:
        raise MMSCAError(f"{volume.path} is blank: every voxel is {low}.")
    return volume.on_grid_of(first)
