"""Reading the sequences of a case, and checking that they and its mask belong together."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from nnunet_mmmsca.brats.cases import Case
from nnunet_mmmsca.brats.labels import REGIONS
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.errors import MMSCAError

Scan = dict[str, Volume]  # By channel, all on the grid of the first. An absent sequence is left out.
Key = TypeVar("Key")

LARGEST_BRAIN_ML = 2300
FULLEST_VOLUME = 0.8  # A brain fills little over half of even its own bounding box.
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
    if may_lack:
        volumes = {channel: volume for channel, volume in volumes.items() if volume.voxels.any()} or volumes
    first = next(iter(volumes.values()))
    scan = _each({channel: partial(_checked, volume, first) for channel, volume in volumes.items()})
    for one, other in itertools.combinations(scan.values(), 2):
        if all(np.array_equal(one.voxels[part], other.voxels[part]) for part in (np.s_[..., ::16], ...)):
            raise MMSCAError(f"{one.path} and {other.path} are the same image, given for two sequences.")
    brain = first.voxels != 0
    for volume in list(scan.values())[1:]:
        if cause := _displacement(volume.voxels != 0, brain):
            raise MMSCAError(f"{volume.path} is {cause} against {first.path}: the outlines of the brain show it.")
    return scan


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
    needed = flair.voxels[where].mean(dtype=float) + BRIGHTER_BY * sample[sample != 0].std(dtype=float)
    if any(np.flip(flair.voxels, axes)[where].mean(dtype=float) > needed for axes in _flips()):
        raise MMSCAError(f"{mask.path} is flipped against {flair.path}: its mirror image is what covers the tumour.")


def has_skull(scan: Scan) -> bool:
    """Or any other signal around the brain, where BraTS has zeros."""
    volume = next(iter(scan.values()))
    filled = int(np.count_nonzero(volume.voxels))
    return filled > FULLEST_VOLUME * volume.voxels.size or filled * math.prod(volume.spacing) > 1000 * LARGEST_BRAIN_ML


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
    if not np.isfinite([low, high]).all():
        raise MMSCAError(f"{volume.path} holds NaN or infinite values.")
    if low == high:
        raise MMSCAError(f"{volume.path} is blank: every voxel is {low}.")
    return volume.on_grid_of(first)


def _displacement(outline: np.ndarray, brain: np.ndarray) -> str | None:
    """Outlines also differ where a sequence was cut off, but then no flip or shift makes them agree."""
    differing = np.count_nonzero(outline != brain)
    if differing < 0.005 * np.count_nonzero(brain):
        return None
    shift = np.rint(np.subtract(_centre(brain), _centre(outline))).astype(int)
    trials = [("shifted", np.roll(outline, shift, (0, 1, 2))), *(("flipped", np.flip(outline, a)) for a in _flips())]
    left, cause = min((np.count_nonzero(moved != brain), cause) for cause, moved in trials)
    return cause if left < 0.25 * differing else None


def _centre(outline: np.ndarray) -> list[float]:
    plane = outline.sum(axis=2, dtype=np.int32)
    lines = (plane.sum(axis=1), plane.sum(axis=0), outline.sum(axis=(0, 1), dtype=np.int32))
    return [np.average(np.arange(len(line)), weights=line) for line in lines]


def _flips() -> list[tuple[int, ...]]:
    return [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]
