"""The lesion-wise scores of BraTS 2023."""

import math

import cc3d
import numpy as np
from scipy.ndimage import find_objects

from nnunet_mmmsca.brats.editions import LesionRule
from nnunet_mmmsca.brats.volumes import bounding_box
from nnunet_mmmsca.evaluation.overlap import overlap_scores
from nnunet_mmmsca.evaluation.surface import MISSED_HD95_MM, Spacing, surface_scores

Match = tuple[np.ndarray, np.ndarray]  # A lesion and what was predicted for it, within a box around both.


def lesion_scores(
    reference: np.ndarray, prediction: np.ndarray, spacing: Spacing, rule: LesionRule
) -> dict[str, float]:
    matches, false = _match(reference, prediction, spacing, rule)
    total, found = len(matches) + false, sum(bool(match.any()) for _, match in matches)
    hd95 = sum(surface_scores(lesion, match, spacing).hd95 for lesion, match in matches)
    return {
        "lesion_dice": _mean_dice(matches, false),
        "lesion_hd95": (hd95 + false * MISSED_HD95_MM) / total if total else 0.0,
        "lesions_found": found,
        "lesions_missed": len(matches) - found,
        "lesions_false": false,
    }


def lesion_dice(reference: np.ndarray, prediction: np.ndarray, spacing: Spacing, rule: LesionRule) -> float:
    return _mean_dice(*_match(reference, prediction, spacing, rule))


def _mean_dice(matches: list[Match], false: int) -> float:
    dice = [overlap_scores(lesion, match, voxels=lesion.size)["dice"] for lesion, match in matches]
    return sum(dice) / (len(dice) + false) if dice or false else 1.0


def _match(
    reference: np.ndarray, prediction: np.ndarray, spacing: Spacing, rule: LesionRule
) -> tuple[list[Match], int]:
    """Each reference lesion with every predicted component that touches its dilated mask, and how many are left.

    A lesion that is too small is left out with whatever matched it. Any other component is a false lesion.
    """
    zones = cc3d.connected_components(dilate(reference, rule.dilations), connectivity=26)
    components, count = cc3d.connected_components(prediction, connectivity=26, return_N=True)
    matched, matches, boxes = np.zeros(count + 1, bool), [], find_objects(components)
    for number, zone_box in enumerate(find_objects(zones), start=1):
        zone = zones[zone_box] == number
        touching = np.unique(components[zone_box][zone & prediction[zone_box]])
        matched[touching] = True
        if np.count_nonzero(zone & reference[zone_box]) * math.prod(spacing) > rule.ignored_up_to_mm3:
            box = _around([zone_box, *(boxes[each - 1] for each in touching)])
            lesion = (zones[box] == number) & reference[box]
            matches.append((lesion, np.isin(np.arange(count + 1), touching)[components[box]]))
    return matches, int(count - matched.sum())


def dilate(mask: np.ndarray, times: int) -> np.ndarray:
    """By the 18-neighbourhood: a 3 × 3 square in each of the three planes. Shifts are far faster than SciPy."""
    box = tuple(slice(max(0, side.start - times), side.stop + times) for side in bounding_box(mask))
    grown = mask[box]
    for _ in range(times):
        along_x = _spread(grown, 0)
        grown = _spread(along_x, 1) | _spread(along_x | _spread(grown, 1), 2)
    result = np.zeros_like(mask)
    result[box] = grown
    return result


def _spread(mask: np.ndarray, axis: int) -> np.ndarray:
    result = mask.copy()
    source, target = mask.swapaxes(0, axis), result.swapaxes(0, axis)
    target[1:] |= source[:-1]
    target[:-1] |= source[1:]
    return result


def _around(boxes: list[tuple[slice, ...]]) -> tuple[slice, ...]:
    return tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*boxes, strict=True))
