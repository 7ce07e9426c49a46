"""Reading a case's sequences, setting their background to zero, and checking that they and the mask belong together."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import cc3d
import numpy as np

from nnunet_mmmsca.brats.cases import Case
from nnunet_mmmsca.brats.checks import require_prepared
from nnunet_mmmsca.brats.editions import REGIONS
from nnunet_mmmsca.brats.volumes import FLIPS, Scan, Volume
from nnunet_mmmsca.errors import MMSCAError

FIELD_OF_VIEW_MM = (10, 1500)
MAX_OUTSIDE_BRAIN = 0.25
MIN_FLIP_CHECK_ML = 5  # A smaller tumour's mirror image could lie on something bright by chance.
BRIGHTER_BY = 0.75  # Standard deviations of FLAIR within the brain.


FAINT, EDGE = 0.1, 0.35  # Shares of the brain's typical intensity. A blurred edge crosses EDGE at its true position.
MAX_FAINT_VOXELS = 0.05  # Per voxel of brain. A clean scan has some, where the brain only partly fills them.
MAX_NAN_IN_BRAIN = 0.01
SPECK_MM3 = 1000
_SAMPLE = np.s_[::3, ::3, ::3]


def read_scan(case: Case) -> Scan:
    if case.stack:
        volumes = _split_stack(Volume.read(case.files[0], axes=4), case.stack, case.images)
    else:
        volumes = _read_all({channel: partial(Volume.read, path) for channel, path in case.images.items()})
    return check_scan(volumes, allow_missing=case.allow_missing, as_is=case.as_is)


def read_labelled(case: Case) -> tuple[Scan, np.ndarray]:
    """Return a case's scan, and its mask as `Tissue` values."""
    assert case.mask and case.scheme
    scan = read_scan(case)
    mask = Volume.read(case.mask).on_grid_of(next(iter(scan.values())))
    tissues = mask.relabelled(case.scheme.labels, scheme=case.scheme.name)
    if not case.as_is:
        _check_mask(mask, tissues, scan)
    return scan, tissues


def require_prepared_case(case: Case, scan: Scan, *, allow: bool) -> tuple[str, ...]:
    """Refuse a training case that is not prepared as its edition's are or, with `allow`, return its faults."""
    may_have_skull = bool(case.edition and case.edition.may_have_skull)
    return () if case.as_is else require_prepared(scan, allow=allow, may_have_skull=may_have_skull)


def _split_stack(stack: Volume, order: tuple[str, ...], channels: Iterable[str]) -> Scan:
    if stack.voxels.shape[3] != len(order):
        raise MMSCAError(f"{stack.path} holds {stack.voxels.shape[3]} volumes, not those of {', '.join(order)}.")
    named = stack.path.with_name
    return {
        name: replace(stack, path=named(f"{stack.path.name} ({name})"), voxels=stack.voxels[..., order.index(name)])
        for name in channels
    }


def check_scan(volumes: Mapping[str, Volume], *, allow_missing: bool, as_is: bool = False) -> Scan:
    """Check the sequences, and return them on one grid. Unless `as_is`, their background becomes zero."""
    if as_is:
        return _read_all({name: partial(_finite_on_grid, each, volumes) for name, each in volumes.items()})
    if allow_missing:
        volumes = {channel: volume for channel, volume in volumes.items() if volume.voxels.any()} or volumes
    first = next(iter(volumes.values()))
    extent = max(np.multiply(first.spacing, first.voxels.shape))
    if not FIELD_OF_VIEW_MM[0] <= extent <= FIELD_OF_VIEW_MM[1]:
        raise MMSCAError(f"{first.path} is {extent:g} mm across. Correct the voxel size or the units in its header.")
    scan = _read_all({channel: partial(_checked, volume, first) for channel, volume in volumes.items()})
    for one, other in itertools.combinations(scan.values(), 2):
        if all(np.array_equal(one.voxels[part], other.voxels[part]) for part in (np.s_[..., ::16], ...)):
            raise MMSCAError(f"{one.path} and {other.path} are the same image, given for two sequences.")
    return with_zero_background(scan)


def _check_mask(mask: Volume, tissues: np.ndarray, scan: Scan) -> None:
    """Refuse a mask whose voxels are shifted or flipped under a correct header. `tissues` are its mapped values."""
    flair, flat = scan.get("Flair"), tissues.ravel(order="F")
    foreground = np.flatnonzero(flat != 0)
    where = np.unravel_index(foreground[np.isin(flat[foreground], REGIONS["WT"])], tissues.shape, order="F")
    outside = np.all([volume.voxels[where] == 0 for volume in scan.values()], axis=0)
    if outside.sum() > MAX_OUTSIDE_BRAIN * len(outside):
        raise MMSCAError(f"{mask.path} is shifted or flipped: {outside.mean():.0%} of its tumour is outside the brain.")
    if flair is None or len(outside) * math.prod(flair.spacing) < 1000 * MIN_FLIP_CHECK_ML:
        return
    sample = flair.voxels[::2, ::2, ::2]
    brain, tumour_mean = sample[sample != 0], flair.voxels[where].mean(dtype=float)
    # After surgery a correct mask may be dark, and its mirror image then only as bright as any healthy brain.
    threshold = max(tumour_mean, brain.mean(dtype=float)) + BRIGHTER_BY * brain.std(dtype=float)
    if any(np.flip(flair.voxels, axes)[where].mean(dtype=float) > threshold for axes in FLIPS):
        raise MMSCAError(f"{mask.path} is flipped against {flair.path}: its mirror image is what covers the tumour.")


def volume_digest(volume: Volume) -> str:
    """Return a digest of the checksums of all slices, which is the same for any data type and axis orientation."""
    bits = np.asarray(volume.voxels, np.float32, order="F").T.view(np.uint32)
    plane = bits.sum(axis=0, dtype=np.uint32)
    lines = (bits.sum(axis=(1, 2), dtype=np.uint32), *(plane.sum(axis=axis, dtype=np.uint32) for axis in (0, 1)))
    return hashlib.sha256(b"".join(sorted(min(line.tobytes(), line[::-1].tobytes()) for line in lines))).hexdigest()


def _read_all[Key](steps: Mapping[Key, Callable[[], Volume]]) -> dict[Key, Volume]:
    """Run every step, so that the error names every bad file of a case, not just the first."""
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


def _finite_on_grid(volume: Volume, volumes: Mapping[str, Volume]) -> Volume:
    if not np.isfinite([volume.voxels.min(), volume.voxels.max()]).all():
        raise MMSCAError(f"{volume.path} holds NaN or infinite values.")
    return volume.on_grid_of(next(iter(volumes.values())))


def without_nan_background(volume: Volume) -> Volume:
    """Set a NaN background to zero. NaNs stay if they do not reach the volume's faces, or are in the brain too."""
    missing = np.isnan(volume.voxels)
    brain = _filled(~missing & (volume.voxels != 0))
    at_faces = any(missing.take([0, -1], axis).any() for axis in range(3))
    if not (at_faces and np.count_nonzero(missing & brain) < MAX_NAN_IN_BRAIN * np.count_nonzero(brain)):
        return volume
    return _with_voxels(volume, np.where(missing, 0, volume.voxels))


def with_zero_background(scan: Scan) -> Scan:
    """Remove a constant offset or a faint halo from the background. A background of zeros stays as it is."""
    scan = {channel: _without_offset(volume) for channel, volume in scan.items()}
    samples = [volume.voxels[_SAMPLE] for volume in scan.values()]
    levels = [_typical_intensity(sample) for sample in samples]
    bright = _brighter(samples, [FAINT * level for level in levels])
    haloed = [_has_halo(sample, bright) for sample in samples]
    if not any(haloed):
        return scan
    limits = [EDGE * level if halo else 0 for level, halo in zip(levels, haloed, strict=True)]
    speck = max(1, round(SPECK_MM3 / math.prod(next(iter(scan.values())).spacing)))
    brain = _filled(cc3d.dust(_brighter([volume.voxels for volume in scan.values()], limits), speck, connectivity=6))
    return {
        channel: _with_voxels(volume, volume.voxels * brain)
        if brain.any() and _has_halo(volume.voxels, brain)
        else volume
        for channel, volume in scan.items()
    }


def _without_offset(volume: Volume) -> Volume:
    """Subtract a constant background, read from the corners. Zeros there may be padding around another constant."""
    corners = np.sort(volume.voxels[np.ix_(*[[0, -1]] * 3)], axis=None)
    if offset := corners[len(corners) // 2]:
        return _with_voxels(volume, np.subtract(volume.voxels, offset, dtype=np.float32))
    sample = volume.voxels[_SAMPLE]
    values, counts = np.unique(sample[sample != 0], return_counts=True)
    if counts.max(initial=0) <= counts.sum() / 2 or len(values) < 2:
        return volume
    return _with_voxels(
        volume, np.subtract(volume.voxels, values[counts.argmax()], dtype=np.float32) * (volume.voxels != 0)
    )


def _typical_intensity(voxels: np.ndarray) -> float:
    """Return the mean magnitude, weighted by itself, so that any amount of dark background hardly counts."""
    magnitudes = np.abs(voxels[voxels != 0], dtype=float)
    return float((magnitudes**2).sum() / magnitudes.sum()) if magnitudes.size else 0


def _brighter(images: Iterable[np.ndarray], limits: Iterable[float]) -> np.ndarray:
    return np.logical_or.reduce([np.abs(image) > limit for image, limit in zip(images, limits, strict=True)])


def _has_halo(voxels: np.ndarray, brain: np.ndarray) -> bool:
    return bool(np.count_nonzero((voxels != 0) & ~brain) > MAX_FAINT_VOXELS * np.count_nonzero(brain))


def _filled(mask: np.ndarray) -> np.ndarray:
    """Return the mask with its holes filled. SciPy's `binary_fill_holes` takes several times as long."""
    components = cc3d.connected_components(np.pad(~mask, 1, constant_values=True), connectivity=6)
    return components[1:-1, 1:-1, 1:-1] != components[0, 0, 0]


def _with_voxels(volume: Volume, voxels: np.ndarray) -> Volume:
    return replace(volume, voxels=voxels, verbatim=False)
