"""Finding the lesions in a mask, and matching predicted ones to the reference's, by each of BraTS's rules."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import cc3d
import numpy as np
from scipy.ndimage import find_objects
from scipy.optimize import linear_sum_assignment
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from nnunet_mmmsca.brats.editions import Regions
from nnunet_mmmsca.brats.scoring_rules import ScoringRule
from nnunet_mmmsca.brats.volumes import bounding_box

Box = tuple[slice, ...]

_NEIGHBOURS = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if not all(step)])  # And itself.


@dataclass(frozen=True)
class Lesions:
    """The lesions of one region. `zones` numbers the dilated lesions from 1, and may skip numbers."""

    mask: np.ndarray
    zones: np.ndarray

    @property
    def numbers(self) -> np.ndarray:
        return self.zones * self.mask


@dataclass(frozen=True)
class LesionMatches:
    """Each scored lesion with its prediction, within a box around both, and the counts of lesions."""

    pairs: list[tuple[np.ndarray, np.ndarray]]
    found: int
    missed: int
    false: int
    penalised: int  # The lesions that enter the means with the worst scores.
    scored: bool = True  # Whether the rule defines means for this case.

    def mean(self, scores: Sequence[float], *, worst: float, best: float) -> float:
        """Return a case's lesion-wise score, from that of each pair."""
        if not self.scored:
            return math.nan
        return (sum(scores) + self.penalised * worst) / count if (count := len(scores) + self.penalised) else best

    @property
    def dice(self) -> float:
        scores = [2 * np.count_nonzero(a & b) / (np.count_nonzero(a) + np.count_nonzero(b)) for a, b in self.pairs]
        return self.mean(scores, worst=0, best=1)


class LesionFinder:
    """Finds the lesions of each region in one label map.

    The official scorers number lesions in the order of their dilated masks, and that can decide which are joined. So
    a cropped map needs a margin of `rule.max_dilations`.
    """

    def __init__(
        self, labels: np.ndarray, regions: Regions, rule: ScoringRule, *, voxel_mm3: float, predicted: bool
    ) -> None:
        self._labels, self._regions, self._rule = labels, regions, rule
        self._voxel_mm3, self._predicted = voxel_mm3, predicted
        self._found: dict[str, Lesions] = {}

    def __call__(self, region: str) -> Lesions:
        lesions = self._separate(region)
        for other in self._rule.joined_by.get(region, ()):
            if other in self._regions and lesions.zones.max() > 1:
                lesions = _join(lesions, self._separate(other))
        return lesions

    def _separate(self, region: str) -> Lesions:
        if region not in self._found:
            rule, mask = self._rule.for_region(region), region_mask(self._labels, self._regions[region])
            is_merged = rule.dilations and (rule.prediction_filter or not self._predicted)
            zones = cc3d.connected_components(dilate(mask, rule.dilations) if is_merged else mask, connectivity=26)
            if self._predicted and rule.prediction_filter:
                unit = self._voxel_mm3 if rule.prediction_filter == "mm3" else 1
                mask[mask] = np.bincount(numbers := zones[mask])[numbers] * unit > rule.ignored_up_to
            self._found[region] = Lesions(mask, zones)
        return self._found[region]


def _join(lesions: Lesions, others: Lesions) -> Lesions:
    """Join the lesions that touch the same one of `others`. A lesion that touches several follows the first."""
    points = np.argwhere(lesions.mask & dilate(others.mask, 1))
    around = np.pad(others.numbers, 1)[tuple((points[:, None] + 1 + _NEIGHBOURS).T)].astype(int)
    untouched = int(others.zones.max()) + 1
    first = np.full(int(lesions.zones.max()) + 1, untouched)
    np.minimum.at(first, lesions.zones[tuple(points.T)], np.where(around, around, untouched).min(axis=0))
    numbers = np.arange(len(first), dtype=lesions.zones.dtype)
    for other in np.unique(first[first != untouched]):
        numbers[first == other] = numbers[first == other].min()
    return Lesions(lesions.mask, numbers[lesions.zones])


def match_lesions(reference: Lesions, prediction: Lesions, rule: ScoringRule, *, voxel_mm3: float) -> LesionMatches:
    match = _match_one_to_one if rule.one_to_one else _match_by_contact
    return match(reference, prediction, rule, voxel_mm3)


def _match_by_contact(reference: Lesions, prediction: Lesions, rule: ScoringRule, voxel_mm3: float) -> LesionMatches:
    """Match each reference lesion to all predicted ones that touch its dilated mask.

    A lesion that is too small is left out with whatever matched it. Any other predicted lesion is false.
    """
    predicted, pairs, missed = prediction.numbers, [], 0
    boxes = [None, *find_objects(predicted)]
    unmatched = np.array([box is not None for box in boxes])
    for number, zone_box in enumerate(find_objects(reference.zones), start=1):
        if zone_box is None:
            continue
        zone = reference.zones[zone_box] == number
        touching = np.flatnonzero(np.bincount(predicted[zone_box][zone & prediction.mask[zone_box]]))
        unmatched[touching] = False
        if np.count_nonzero(zone & reference.mask[zone_box]) * voxel_mm3 <= rule.ignored_up_to:
            continue
        if len(touching):
            box = _enclosing_box([zone_box, *(boxes[each] for each in touching)])
            lesion = (reference.zones[box] == number) & reference.mask[box]
            pairs.append((lesion, np.isin(np.arange(len(boxes)), touching)[predicted[box]]))
        else:
            missed += 1
    false = int(unmatched.sum())
    return LesionMatches(pairs, len(pairs), missed, false, missed + (false if rule.counts_false_lesions else 0))


def _match_one_to_one(reference: Lesions, prediction: Lesions, rule: ScoringRule, voxel_mm3: float) -> LesionMatches:
    """Match overlapping lesions so that the sum of their Dice scores is highest."""
    true, predicted = reference.zones, prediction.zones
    true_sizes, predicted_sizes = (np.bincount(each.zones[each.mask], minlength=1) for each in (reference, prediction))
    both = reference.mask & prediction.mask
    (rows, row_of), (columns, column_of) = (np.unique(each[both], return_inverse=True) for each in (true, predicted))
    overlaps = np.bincount(row_of * len(columns) + column_of, minlength=len(rows) * len(columns))
    dice = 2 * overlaps.reshape(len(rows), len(columns)) / (true_sizes[rows, None] + predicted_sizes[columns])
    chosen = zip(*linear_sum_assignment(dice, maximize=True), strict=True)
    matched = {rows[row]: columns[column] for row, column in chosen if dice[row, column] > 0}
    missed, false = len(true_sizes) - 1 - len(matched), len(predicted_sizes) - 1 - len(matched)
    large = set(np.flatnonzero(true_sizes * voxel_mm3 >= (rule.large_from or 0))) - {0}
    true_boxes, predicted_boxes, pairs = find_objects(true), find_objects(predicted), []
    for lesion in large & matched.keys():
        box = _enclosing_box([true_boxes[lesion - 1], predicted_boxes[matched[lesion] - 1]])
        pairs.append((true[box] == lesion, predicted[box] == matched[lesion]))
    if rule.large_from is None:
        return LesionMatches(pairs, len(matched), missed, false, int(not pairs), bool(matched or missed or false))
    return LesionMatches(pairs, len(matched), missed, false, len(large) - len(pairs) + false, bool(large))


def _enclosing_box(boxes: Sequence[Box | None]) -> Box:
    sides = zip(*filter(None, boxes), strict=True)
    return tuple(slice(min(side.start for side in each), max(side.stop for side in each)) for each in sides)


def box_around(mask: np.ndarray, margin: int) -> Box:
    return tuple(slice(max(0, side.start - margin), side.stop + margin) for side in bounding_box(mask))


def region_mask(labels: np.ndarray, values: Sequence[int]) -> np.ndarray:
    mask = np.zeros_like(labels, bool)
    for value in values:  # For a few values this is several times as fast as np.isin.
        mask |= labels == int(value)
    return mask


def dilate(mask: np.ndarray, times: int) -> np.ndarray:
    """Dilate by the 18-neighbourhood (a 3 × 3 square in each plane), using shifts, which are far faster than SciPy."""
    box = box_around(mask, times)
    grown = mask[box]
    for _ in range(times):
        along_x = _dilate_along(grown, 0)
        grown = _dilate_along(along_x, 1) | _dilate_along(along_x | _dilate_along(grown, 1), 2)
    result = np.zeros_like(mask)
    result[box] = grown
    return result


def _dilate_along(mask: np.ndarray, axis: int) -> np.ndarray:
    result = mask.copy()
    source, target = mask.swapaxes(0, axis), result.swapaxes(0, axis)
    target[1:] |= source[:-1]
    target[:-1] |= source[1:]
    return result


def measure_lesions(mask: np.ndarray, spacing: Sequence[float]) -> tuple[int, float, float]:
    """Return the number of 26-connected lesions, and the largest one's volume in ml and longest diameter in mm."""
    numbers = cc3d.connected_components(np.ascontiguousarray(mask), connectivity=26)
    if not len(sizes := np.bincount(numbers[mask])[1:]):
        return 0, 0.0, 0.0
    largest = numbers == sizes.argmax() + 1
    ends = np.diff(largest, axis=2, prepend=False, append=False)  # Only a voxel at the end of a run can be farthest.
    points = np.argwhere(largest & (ends[..., 1:] | ends[..., :-1])) * spacing
    if len(points) > 4:
        points = points[ConvexHull(points, qhull_options="QJ").vertices]
    return len(sizes), float(sizes.max() * math.prod(spacing) / 1000), float(pdist(points).max(initial=0))
