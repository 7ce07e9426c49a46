"""`mmsca evaluate`: two folders of masks in, a table out."""

import logging
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from nnunet_mmmsca import escaping
from nnunet_mmmsca.brats.masks import find_masks
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import write_text
from nnunet_mmmsca.scoring.cache import cache_beside
from nnunet_mmmsca.scoring.pairs import Pair, score_pairs

log = logging.getLogger(__name__)


def evaluate(
    reference: Path,
    prediction: Path,
    output: Path,
    *,
    reference_labels: str | None = None,
    prediction_labels: str | None = None,
    chill: bool = False,
) -> pd.DataFrame:
    """Score every prediction, write one row per case and region to `output`, and return that table.

    Example:
        evaluate(Path("MICCAI_BraTS2020_TrainingData"), Path("predictions"), Path("scores.csv"))
    """
    if output.suffix.lower() != ".csv" or output.is_dir():
        raise MMSCAError(f"The output is a .csv file, not {output}.")
    pairs = pair_masks(
        reference, prediction, reference_labels=reference_labels, prediction_labels=prediction_labels, chill=chill
    )
    with cache_beside(output) as cache:
        scores = score_pairs(pairs, cache)
    write_text(output, escaping.to_csv(scores.cases))
    curves = output.with_name(f"{output.stem}_precision_recall.csv")
    if scores.curves is None:
        curves.unlink(missing_ok=True)  # Those of an earlier run would pass for this one's.
    else:
        write_text(curves, escaping.to_csv(scores.curves))
    return scores.cases


def pair_masks(
    reference: Path,
    prediction: Path,
    *,
    reference_labels: str | None = None,
    prediction_labels: str | None = None,
    chill: bool = False,
) -> list[Pair]:
    """By case name. Two single files are a pair whatever they are called."""
    references = find_masks(reference, labels=reference_labels, flag="--reference-labels")
    predictions = find_masks(prediction, labels=prediction_labels, flag="--prediction-labels")
    if reference.is_file() and prediction.is_file():
        return [Pair(*references.popitem(), *predictions.values())]
    if unknown := predictions.keys() - references.keys():
        raise MMSCAError(f"{reference} has no reference for {_listed(unknown)}.")
    if (missing := references.keys() - predictions.keys()) and prediction.is_dir():
        if not chill:
            raise MMSCAError(f"{prediction} has no prediction for {_listed(missing)}. --chill scores the others.")
        log.info("Leaving out %s.", _listed(missing))
    return [Pair(case, references[case], mask) for case, mask in sorted(predictions.items())]


def summarise(cases: pd.DataFrame) -> str:
    means = cases.groupby("region", sort=False)[["dice", "hd95", "lesion_dice", "lesion_hd95"]].mean()
    table = means.rename_axis(None).to_string(float_format="{:.3f}".format, na_rep="")
    return f"Means over {cases['case'].nunique()} cases:\n{table}"


def _listed(cases: Collection[str], *, most: int = 20) -> str:
    names = sorted(cases)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
