"""Choosing post-processing thresholds from cross-validation, and scoring them on held-out folds."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_mmmsca.brats.editions import REGIONS
from nnunet_mmmsca.brats.labels import Mask
from nnunet_mmmsca.brats.mask_header import voxel_checksum
from nnunet_mmmsca.brats.splits import FOLDS
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.postprocessing.thresholds import (
    CONFIDENT,
    Components,
    Thresholds,
    relabel_enhancing,
    whole_tumour_probability,
)
from nnunet_mmmsca.scoring.cross_validation import read_cross_validations
from nnunet_mmmsca.scoring.lesions import LesionFinder, box_around, match_lesions, region_mask
from nnunet_mmmsca.scoring.metrics import overlap_scores
from nnunet_mmmsca.scoring.pairs import (
    Pair,
    pair_cache_key,
    probability_file,
    read_pair,
    read_probabilities,
    reference_voxels,
)
from nnunet_mmmsca.scoring.statistics import format_difference, mean_interval, paired_difference
from nnunet_mmmsca.utils.cache import Cache, digest
from nnunet_mmmsca.utils.files import read_json_if_complete, write_json
from nnunet_mmmsca.utils.parallel import map_cases

COMPONENT_MM3 = (0, 25, 50, 100, 250)
ENHANCING_MM3 = (0, 25, 50, 100, 250)
PROBABILITIES = (0, 0.6, 0.7, CONFIDENT)
CANDIDATES = [
    Thresholds(component, enhancing, probability)
    for probability, component, enhancing in itertools.product(PROBABILITIES, COMPONENT_MM3, ENHANCING_MM3)
]
MIN_PATIENTS = 20
THRESHOLD_MEASURES = ("Dice", "Lesion-wise Dice")


@dataclass(frozen=True)
class ThresholdScores:
    """Each measure's mean over WT, TC and ET, or over another dataset's labels, by case, candidate and measure."""

    cases: Sequence[str]
    scores: np.ndarray

    @classmethod
    def of(cls, pairs: Sequence[Pair], cache: Cache, *, title: str) -> ThresholdScores:
        candidates = digest(CANDIDATES)

        def score(pair: Pair) -> list[list[float]]:
            description = (
                pair_cache_key(pair),
                read_json_if_complete(_components_file(pair.prediction)),
                pair.edition.name,
                candidates,
            )
            return cache.get(description, lambda: _try_candidates(pair))

        return cls([pair.case for pair in pairs], np.array(map_cases(score, pairs, title=title)))

    def choose(self, cases: pd.DataFrame) -> tuple[Thresholds, str]:
        """Return the best thresholds if cross-validation shows a gain, and else empty ones, with the reason.

        `cases` has the `patient` and `fold` of each. The patients of a single fold are split into five.
        """
        patients, folds = cases["patient"][self.cases], cases["fold"][self.cases]
        if (count := patients.nunique()) < MIN_PATIENTS:
            return Thresholds(), f"{count} patients are too few to learn from; it takes {MIN_PATIENTS}"
        if folds.nunique() == 1:
            folds = pd.Series(pd.factorize(patients)[0] % FOLDS, self.cases)
        gain = (self.cross_validated(folds) - self.unprocessed()).mean(axis=1)
        if not mean_interval(gain, patients).low > 0:
            return Thresholds(), f"{count} patients show no gain from thresholds that the others choose"
        return CANDIDATES[_best(self.scores)], f"learnt from {count} patients"

    def unprocessed(self) -> pd.DataFrame:
        return pd.DataFrame(self.scores[:, 0], self.cases, THRESHOLD_MEASURES)

    def cross_validated(self, fold_of: pd.Series) -> pd.DataFrame:
        """Return each case's scores under the thresholds that the other folds choose."""
        folds = fold_of[self.cases].to_numpy()
        chosen = {fold: _best(self.scores[folds != fold]) for fold in set(folds)}
        rows = [scores[chosen[fold]] for scores, fold in zip(self.scores, folds, strict=True)]
        return pd.DataFrame(rows, self.cases, THRESHOLD_MEASURES)


def _best(scores: np.ndarray) -> int:
    """Return the index of the candidate with the best mean of both measures. A tie goes to the first and mildest."""
    return int(scores.mean(axis=(0, 2)).round(12).argmax())


def _try_candidates(pair: Pair) -> list[list[float]]:
    masks, scheme, rule = read_pair(pair), pair.reference.scheme, pair.rule
    annotated = True if masks.annotated is None else masks.annotated
    box = box_around((masks.truth | masks.predicted) != 0, rule.max_dilations if rule.joined_by else 0)
    truth, predicted = (np.ascontiguousarray((each * annotated)[box]) for each in (masks.truth, masks.predicted))
    tumour = _read_tumour_probability(pair.prediction, masks.stored, like=masks.reference)
    components = Components(predicted, None if tumour is None else tumour[box], is_brats=scheme.is_brats)
    regions, voxel_mm3 = scheme.regions, math.prod(masks.reference.spacing)
    finder = functools.partial(LesionFinder, regions=regions, rule=rule, voxel_mm3=voxel_mm3)
    references = {name: finder(truth, predicted=False)(name) for name in (REGIONS if scheme.is_brats else regions)}
    known: dict[tuple[str, bytes], tuple[float, float]] = {}

    def scores(region: str, tissues: np.ndarray) -> tuple[float, float]:
        """Return both measures. Where a rule leaves one undefined, removing the last false voxel scores best."""
        mask, true = region_mask(tissues, regions[region]), references[region]
        if (key := (region, np.packbits(mask).tobytes())) not in known:
            found = finder(tissues, predicted=True)(region)
            dice = overlap_scores(true.mask, found.mask, voxels=mask.size)["dice"]
            by_lesion = match_lesions(true, found, rule.for_region(region), voxel_mm3=voxel_mm3).dice
            known[key] = dice, dice if math.isnan(by_lesion) else by_lesion
        return known[key]

    @functools.cache
    def after_removing(removed: tuple[bool, ...]) -> dict[float, list[float]]:
        """Return the scores without these components, for each threshold for enhancing tumour."""
        tissues = components.without(np.array(removed))
        if not scheme.is_brats:
            return dict.fromkeys(ENHANCING_MM3, np.mean([scores(name, tissues) for name in regions], axis=0).tolist())
        outer, limit = [scores("WT", tissues), scores("TC", tissues)], pair.edition.removable_mm3
        inner = {v: scores("ET", relabel_enhancing(tissues, voxels=min(v, limit) / voxel_mm3)) for v in ENHANCING_MM3}
        return {volume: np.mean([*outer, et_scores], axis=0).tolist() for volume, et_scores in inner.items()}

    removals = (components.to_remove(each.capped(pair.edition), voxel_mm3=voxel_mm3) for each in CANDIDATES)
    return [after_removing(tuple(r.tolist()))[each.enhancing_mm3] for each, r in zip(CANDIDATES, removals, strict=True)]


def save_component_probabilities(prediction: Mask) -> None:
    """Write the mean probability of each component of a mask beside it, which outlasts the far larger `.npz`."""
    if file := probability_file(prediction):
        stored = Volume.read(prediction.path)
        tumour = whole_tumour_probability(read_probabilities(file, prediction.scheme, stored, like=stored))
        means = _components(prediction, stored, tumour).probabilities
        write_json(
            _components_file(prediction), {"mask": voxel_checksum(stored.voxels), "probabilities": means.tolist()}
        )


def _components_file(prediction: Mask) -> Path:
    return prediction.beside(".components")


def _read_tumour_probability(prediction: Mask, stored: Volume, *, like: Volume) -> np.ndarray | None:
    """Return the WT probability on `like`'s grid, or None. Without the `.npz`, each component gets its saved mean."""
    if file := probability_file(prediction):
        return whole_tumour_probability(read_probabilities(file, prediction.scheme, stored, like=like))
    if not (kept := read_json_if_complete(_components_file(prediction))) or kept["mask"] != voxel_checksum(
        stored.voxels
    ):
        return None
    means = np.array(kept["probabilities"], np.float32)[_components(prediction, stored).numbers]
    return replace(stored, voxels=means).oriented_like(like.affine).voxels


def _components(prediction: Mask, stored: Volume, tumour: np.ndarray | None = None) -> Components:
    return Components(stored.relabelled(prediction.scheme.labels, scheme=prediction.scheme.name), tumour)


def learn_thresholds(folder: Path, *, reference: Path | None = None, rule: str | None = None) -> str:
    """Learn thresholds from a model's finished folds, store them in its `plans.json`, and describe the gain.

    Example:
        learn_thresholds(Path("MMSCATrainer__nnUNetPlans__3d_fullres"))
    """
    (model,) = read_cross_validations([folder], reference=reference, rule=rule)
    pairs = list(model.pairs.values())
    model.require_same_references(reference_voxels(pairs))
    trials = ThresholdScores.of(pairs, Cache({}), title="Trying thresholds")
    thresholds, reason = trials.choose(model.cases)
    thresholds.store(model.folder)
    lines = [f"Stored: {thresholds} ({reason})."]
    if len(model.folds) > 1:
        after, before = trials.cross_validated(model.cases["fold"]), trials.unprocessed()
        for measure in THRESHOLD_MEASURES:
            difference = paired_difference(after[measure], before[measure], model.cases)
            lines.append(
                f"{measure}, with thresholds from the other folds: {format_difference(difference, ' points')}."
            )
    return "\n".join(lines)
