"""Choosing post-processing thresholds from cross-validation, and scoring them on cases that had no say."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nnunet_mmmsca.brats.labels import REGIONS
from nnunet_mmmsca.brats.volumes import bounding_box
from nnunet_mmmsca.cache import Cache
from nnunet_mmmsca.evaluation.lesions import lesion_dice
from nnunet_mmmsca.evaluation.overlap import overlap_scores, region_mask
from nnunet_mmmsca.inference.postprocessing import Thresholds, relabel_enhancing, remove_components
from nnunet_mmmsca.parallel import map_cases
from nnunet_mmmsca.scoring.pairs import Pair, describe_masks, read_pair

COMPONENT_MM3 = (0, 25, 50, 100, 250, 500, 1000, 2500, 5000)
ENHANCING_MM3 = (0, 25, 50, 100, 200, 300, 500, 750, 1000)
CANDIDATES = [Thresholds(*values) for values in itertools.product(COMPONENT_MM3, ENHANCING_MM3)]
MEASURES = ("Dice", "Lesion-wise Dice")


@dataclass(frozen=True)
class Trials:
    """Each measure's mean over WT, TC and ET, by case, candidate and measure."""

    cases: Sequence[str]
    scores: np.ndarray

    @classmethod
    def of(cls, pairs: Sequence[Pair], cache: Cache, *, title: str) -> Trials:
        def score(pair: Pair) -> list[list[float]]:
            return cache.get((describe_masks(pair), COMPONENT_MM3, ENHANCING_MM3), lambda: _try_candidates(pair))

        return cls([pair.case for pair in pairs], np.array(map_cases(score, pairs, title=title)))

    def best(self) -> Thresholds:
        return CANDIDATES[_best(self.scores)]

    def unprocessed(self) -> pd.DataFrame:
        return pd.DataFrame(self.scores[:, 0], self.cases, MEASURES)

    def cross_validated(self, fold_of: pd.Series) -> pd.DataFrame:
        """Each case's scores under the thresholds that the other folds choose."""
        folds = fold_of[self.cases].to_numpy()
        chosen = {fold: _best(self.scores[folds != fold]) for fold in set(folds)}
        rows = [scores[chosen[fold]] for scores, fold in zip(self.scores, folds, strict=True)]
        return pd.DataFrame(rows, self.cases, MEASURES)


def _best(scores: np.ndarray) -> int:
    """By the mean of both measures. Of equal candidates, the first is the mildest."""
    return int(scores.mean(axis=(0, 2)).round(12).argmax())


def _try_candidates(pair: Pair) -> list[list[float]]:
    masks = read_pair(pair)
    annotated = True if masks.annotated is None else masks.annotated
    box = bounding_box((masks.truth | masks.predicted) != 0)
    truth, predicted = (np.ascontiguousarray((each * annotated)[box]) for each in (masks.truth, masks.predicted))
    spacing, references = masks.reference.spacing, {name: region_mask(truth, v) for name, v in REGIONS.items()}
    known: dict[tuple[str, int], tuple[float, float]] = {}

    def scores(region: str, tissues: np.ndarray) -> tuple[float, float]:
        """A larger threshold only ever shrinks a region, so its size tells whether it has been scored."""
        mask, reference = region_mask(tissues, REGIONS[region]), references[region]
        if (key := (region, int(np.count_nonzero(mask)))) not in known:
            dice = overlap_scores(reference, mask, voxels=mask.size)["dice"]
            known[key] = dice, lesion_dice(reference, mask, spacing, pair.rule)
        return known[key]

    rows = []
    for component_mm3 in COMPONENT_MM3:
        predicted = remove_components(predicted, voxels=component_mm3 / math.prod(spacing))
        outer = [scores("WT", predicted), scores("TC", predicted)]
        for enhancing_mm3 in ENHANCING_MM3:
            inner = scores("ET", relabel_enhancing(predicted, voxels=enhancing_mm3 / math.prod(spacing)))
            rows.append(np.mean([*outer, inner], axis=0).tolist())
    return rows
