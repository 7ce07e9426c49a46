"""Scoring predicted mask files against their references."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from nnunet_mmmsca.brats.editions import LesionRule, edition_of
from nnunet_mmmsca.brats.masks import Mask
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.evaluation.case import COLUMNS, CaseScores, score_case
from nnunet_mmmsca.evaluation.probabilities import precision_recall
from nnunet_mmmsca.parallel import map_cases
from nnunet_mmmsca.scoring.cache import Cache
from nnunet_mmmsca.scoring.probabilities import probability_file, read_probabilities

_COUNTS = dict.fromkeys(("lesions_found", "lesions_missed", "lesions_false"), "Int64")


@dataclass(frozen=True)
class Pair:
    case: str
    reference: Mask
    prediction: Mask

    @property
    def rule(self) -> LesionRule:
        edition = edition_of(self.case)
        return edition.lesions if edition else LesionRule()


@dataclass(frozen=True)
class Scores:
    """One row per case and region, and the precision-recall curves if every case has probabilities."""

    cases: pd.DataFrame
    curves: pd.DataFrame | None


def score_pairs(pairs: Sequence[Pair], cache: Cache, *, title: str = "Scoring") -> Scores:
    def score(pair: Pair) -> CaseScores:
        return CaseScores(**cache.get(_describe(pair), lambda: vars(score_pair(pair))))

    scored = map_cases(score, pairs, title=title)
    rows = [{"case": pair.case, **row} for pair, scores in zip(pairs, scored, strict=True) for row in scores.rows]
    cases = pd.DataFrame(rows, columns=["case", "region", *COLUMNS]).astype(_COUNTS)
    if not all(scores.histograms for scores in scored):
        return Scores(cases, None)
    curves = {name: precision_recall([scores.histograms[name] for scores in scored]) for name in scored[0].histograms}
    return Scores(cases, pd.concat(curves, names=["region"]).reset_index("region"))


def score_pair(pair: Pair) -> CaseScores:
    """In world space: the prediction may be stored in another orientation."""
    theirs, ours = pair.reference.scheme, pair.prediction.scheme
    if theirs.regions != ours.regions:
        raise MMSCAError(f"{pair.prediction.path} has the labels {ours.regions}, but its reference {theirs.regions}.")
    reference, stored = Volume.read_any_format(pair.reference.path), Volume.read_any_format(pair.prediction.path)
    prediction = stored.oriented_like(reference.affine)
    prediction.require_grid_of(reference)
    truth, file = reference.relabelled(theirs.labels, scheme=theirs.name), probability_file(pair.prediction)
    return score_case(
        truth,
        prediction.relabelled(ours.labels, scheme=ours.name),
        spacing=reference.spacing,
        regions=theirs.regions,
        rule=pair.rule,
        annotated=None if theirs.ignored is None else truth != theirs.ignored,
        probabilities=read_probabilities(file, ours, stored, like=reference) if file else None,
    )


def _describe(pair: Pair) -> object:
    """Masks are small enough to know by content. Probabilities are known by size and time."""
    saved = file.stat() if (file := probability_file(pair.prediction)) else None
    masks = [(_digest(mask.path), mask.scheme) for mask in (pair.reference, pair.prediction)]
    return masks, pair.rule, saved and (saved.st_size, saved.st_mtime_ns)


def _digest(path: Path) -> str:
    if not path.is_file():
        raise MMSCAError(f"{path} is missing.")
    return hashlib.sha256(path.read_bytes()).hexdigest()
