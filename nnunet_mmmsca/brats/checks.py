"""Checks that a scan is prepared as BraTS's are: skull-stripped, and with its sequences co-registered."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from nnunet_mmmsca.brats.volumes import FLIPS, Scan, Volume, bounding_box
from nnunet_mmmsca.errors import MMSCAError

SKULL, MISALIGNED = "skull", "misaligned"
PREPARATION_GUIDE = "docs/preparing-scans.md"

LARGEST_BRAIN_ML = 2300
MAX_FOREGROUND_SHARE = 0.8  # A brain fills little over half of even its own bounding box.
PROFILE_MM = 30  # Scalp and bone lie within this depth.
BONE_DARKER_BY, SCALP_BRIGHTER_BY, FAINTEST_SCALP = 0.5, 1.0, 0.3  # Standard deviations of the non-zero voxels.
THINNEST_SKULL_MM = 3.5
SIDES_WITH_SKULL = 4  # Of 6.

WORKING_VOXEL_MM = 2
MOVE_MM = 4
MIN_POINTS, MAX_POINTS = 2000, 8000
# The fall in edge agreement required when one sequence is moved. Some BraTS sequences are 4 mm apart, and pass.
MIN_AGREEMENT_DROP, MIN_DROP_IF_OUTLINES_DIFFER = 0.035, 0.08
OUTLINES_DIFFER = 0.01  # The share of each that lies outside the other.


def require_prepared(scan: Scan, *, allow: bool, may_have_skull: bool = False) -> tuple[str, ...]:
    """Refuse an unprepared scan or, with `allow`, return its faults: `SKULL`, `MISALIGNED`, both or neither."""
    causes = {SKULL: None if may_have_skull else _why_skull(scan), MISALIGNED: _why_misaligned(scan)}
    if not allow and (cause := causes[SKULL] or causes[MISALIGNED]):
        remedy = (
            "Strip the skull from all sequences with one mask" if causes[SKULL] else "Co-register one visit's sequences"
        )
        raise MMSCAError(f"{cause} {remedy}, as in {PREPARATION_GUIDE}. --allow-unprepared uses the scan as it is.")
    return tuple(name for name, cause in causes.items() if cause)


def _why_skull(scan: Scan) -> str | None:
    outlines = {channel: volume.voxels != 0 for channel, volume in scan.items()}
    boxes = {channel: bounding_box(outline.T)[::-1] for channel, outline in outlines.items()}
    for channel, volume in scan.items():
        share = np.count_nonzero(outlines[channel]) / volume.voxels.size
        millilitres = share * volume.voxels.size * math.prod(volume.spacing) / 1000
        if share > MAX_FOREGROUND_SHARE or millilitres > LARGEST_BRAIN_ML:
            return f"{volume.path} is not skull-stripped: {millilitres:,.0f} ml, {share:.0%} of it, are not background."
        for other, box in boxes.items():
            if _sides_beyond(boxes[channel], box, volume.spacing) > SIDES_WITH_SKULL:
                return f"{volume.path} is not stripped as {scan[other].path.name} is: it reaches further all round."
        profiles = _depth_profiles(volume.voxels[boxes[channel]], volume.spacing)
        if (
            sum(_shows_skull(each, bright_rim=channel in ("T1", "T1ce", "Flair")) for each in profiles)
            >= SIDES_WITH_SKULL
        ):
            return f"{volume.path} is not skull-stripped: a layer like scalp or bone surrounds the brain."
    return None


def _sides_beyond(box: Sequence[slice], other: Sequence[slice], spacing: Sequence[float]) -> int:
    margins = [[inner.start - outer.start, outer.stop - inner.stop] for outer, inner in zip(box, other, strict=True)]
    return int((np.transpose(margins) * spacing > THINNEST_SKULL_MM).sum())


def _depth_profiles(head: np.ndarray, spacing: Sequence[float]) -> Iterator[np.ndarray]:
    """Yield, for each of the six sides, the median intensity by depth along central rays, in standard deviations."""
    sample = head[::3, ::3, ::3]
    deviation = sample[sample != 0].std(dtype=float) if sample.any() else 0
    for axis, direction in itertools.product(range(3), (1, -1)) if deviation else ():
        turned = np.moveaxis(head, axis, -1)[..., ::direction]
        central = [np.linspace(0.3 * size, 0.7 * size, 15).astype(int) for size in turned.shape[:2]]
        rays = turned[np.ix_(*central)].reshape(-1, turned.shape[-1])
        if len(rays := rays[rays.any(axis=1)]):
            depths = (rays != 0).argmax(axis=1)[:, None] + np.arange(math.ceil(PROFILE_MM / spacing[axis]))
            yield np.median(np.take_along_axis(rays, depths.clip(max=rays.shape[1] - 1), axis=1), axis=0) / deviation


def _shows_skull(profile: np.ndarray, *, bright_rim: bool) -> bool:
    """Return whether there is bone (a dark layer between brighter ones) or, with `bright_rim` (not T2), scalp."""
    outside, inside = np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1]
    rim = profile[: len(profile) // 4 + 1].max() - np.median(profile[len(profile) // 2 :])
    # If the brain alone was z-scored, the background is brighter than its cortex, and blurs into a rim of 0.
    bone = (np.minimum(outside, inside) - profile)[outside > FAINTEST_SCALP]
    return bone.max(initial=0) > BONE_DARKER_BY or (bright_rim and rim > SCALP_BRIGHTER_BY)


def _why_misaligned(scan: Scan) -> str | None:
    volumes = list(scan.values())
    outlines = [volume.voxels != 0 for volume in volumes]
    for volume, outline in zip(volumes[1:], outlines[1:], strict=True):
        if cause := _displacement(outline, outlines[0]):
            return f"{volume.path} is {cause} against {volumes[0].path}: the outlines of the brain show it."
    if len(volumes) > 1 and (pair := _pair_with_unmatched_edges(volumes, outlines)):
        return (
            f"{pair[0].path} is not aligned with {pair[1].path}: their edges do not match. "
            "One has moved, or is of another patient or visit."
        )
    return None


def _displacement(outline: np.ndarray, brain: np.ndarray) -> str | None:
    """Return "shifted" or "flipped" if that explains why the outlines differ. Neither explains a cropped sequence."""
    differing = np.count_nonzero(outline != brain)
    if differing < 0.005 * np.count_nonzero(brain):
        return None
    shift = np.rint(np.subtract(_centre(brain), _centre(outline))).astype(int)
    trials = [("shifted", np.roll(outline, shift, (0, 1, 2))), *(("flipped", np.flip(outline, a)) for a in FLIPS)]
    remaining, cause = min((np.count_nonzero(moved != brain), cause) for cause, moved in trials)
    return cause if remaining < 0.25 * differing else None


def _centre(outline: np.ndarray) -> list[float]:
    plane = outline.sum(axis=2, dtype=np.int32)
    lines = (plane.sum(axis=1), plane.sum(axis=0), outline.sum(axis=(0, 1), dtype=np.int32))
    return [np.average(np.arange(len(line)), weights=line) for line in lines]


def _pair_with_unmatched_edges(volumes: list[Volume], outlines: list[np.ndarray]) -> tuple[Volume, Volume] | None:
    """Return two misaligned sequences, if any. Aligned ones share their edges, so moving one makes them agree less.

    Some pairs have little in common, such as T1ce and FLAIR. It is enough that aligned pairs link all the sequences.
    """
    shared = outlines[0].copy(order="K")
    for outline in outlines[1:]:
        shared &= outline
    box, voxel_mm = bounding_box(shared.T)[::-1], np.array(volumes[0].spacing)
    factors = np.maximum(np.rint(WORKING_VOXEL_MM / voxel_mm), 1).astype(int)
    inside = _eroded(_eroded(_block_sums(shared[box], factors) == factors.prod()))
    points = np.argwhere(inside)
    if len(points) < MIN_POINTS:
        return None if shared.any() else (volumes[1], volumes[0])
    spacing, points = voxel_mm * factors, points[:: math.ceil(len(points) / MAX_POINTS)]
    original, *moved = (np.ravel_multi_index(each.T, inside.shape, mode="clip") for each in _moves(points, spacing))
    edges = [_edges(_block_sums(volume.voxels[box], factors), inside, spacing) for volume in volumes]

    def aligned(one: int, other: int) -> bool:
        fixed = edges[one].take(original, axis=1)
        unmoved, *others = (_agreement(fixed, edges[other].take(each, axis=1)) for each in (original, *moved))
        least = MIN_DROP_IF_OUTLINES_DIFFER if _outlines_differ(outlines[one], outlines[other]) else MIN_AGREEMENT_DROP
        return unmoved - float(np.mean(others)) > least

    linked = [0]
    for one in linked:  # A breadth-first search: the list grows during the loop.
        linked += [other for other in range(len(volumes)) if other not in linked and aligned(one, other)]
    if not (rest := [index for index in range(len(volumes)) if index not in linked]):
        return None
    fewer, more = sorted((rest, linked), key=len)
    return volumes[fewer[0]], volumes[more[0]]


def _outlines_differ(one: np.ndarray, other: np.ndarray) -> bool:
    """Return whether each outline reaches beyond the other. A cropped sequence lies entirely within the other."""
    one, other = one[::2, ::2, ::2], other[::2, ::2, ::2]
    shared = np.count_nonzero(one & other)
    return bool(min(np.count_nonzero(one), np.count_nonzero(other)) > (1 + OUTLINES_DIFFER) * shared)


def _block_sums(voxels: np.ndarray, factors: np.ndarray) -> np.ndarray:
    shape = voxels.shape // factors
    sums = np.zeros_like(voxels, np.float32, shape=shape)
    for start in np.ndindex(*factors):
        sums += voxels[tuple(map(slice, start, shape * factors, factors))]
    return np.ascontiguousarray(sums)


def _eroded(mask: np.ndarray) -> np.ndarray:
    padded, result = np.pad(mask, 1), mask.copy()
    for axis, shift in itertools.product(range(3), (1, -1)):
        result &= np.roll(padded, shift, axis)[1:-1, 1:-1, 1:-1]
    return result


def _moves(points: np.ndarray, spacing: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the points, then each shift along an axis and rotation about one that moves them by about `MOVE_MM`."""
    yield points
    centred = (points - points.mean(axis=0)) * spacing
    for axis in (*np.eye(3), *-np.eye(3)):
        rotation = np.cross(axis, centred)
        for move in (axis, rotation / np.sqrt((rotation**2).sum(axis=1).mean())):
            yield np.rint(points + move * np.maximum(MOVE_MM / spacing, 1)).astype(int)


def _edges(image: np.ndarray, inside: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return the normalised gradient field, flattened. Strong edges have a length near 1, whatever their contrast."""
    gradient = np.array(np.gradient(image / (np.abs(image).max() or 1), *spacing.tolist())) * inside
    squares = np.einsum("i...,i...", gradient, gradient)
    return (gradient / np.sqrt(squares + (squares.sum() / np.float32(inside.sum()) or 1))).reshape(3, -1)


def _agreement(one: np.ndarray, other: np.ndarray) -> float:
    """Return the mean squared cosine between two gradient fields, weighted by their strengths. Chance gives 1/3."""
    products, first, second = (np.einsum("ij,ij->j", *pair) for pair in ((one, other), (one, one), (other, other)))
    return float(products @ products / (first @ second or 1))
