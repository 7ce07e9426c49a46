"""`mmsca evaluate`: score a folder of predicted masks against a folder of references, and write a CSV table."""

import logging
from dataclasses import replace

import pandas as pd

from nnunet_mmmsca.brats.editions import rule_named
from nnunet_mmmsca.brats.labels import find_masks
from nnunet_mmmsca.brats.names import image_stem
from nnunet_mmmsca.brats.sources import Source, open_sources
from nnunet_mmmsca.errors import MMSCAError, format_names
from nnunet_mmmsca.scoring.pairs import Pair, score_pairs
from nnunet_mmmsca.utils.cache import cache_beside
from nnunet_mmmsca.utils.files import PathLike, as_paths
from nnunet_mmmsca.utils.output_files import OutputFiles
from nnunet_mmmsca.utils.tables import to_csv

log = logging.getLogger(__name__)


def evaluate(
    reference: PathLike,
    prediction: PathLike,
    output: PathLike,
    *,
    reference_labels: str | None = None,
    prediction_labels: str | None = None,
    chill: bool = False,
    rule: str | None = None,
) -> pd.DataFrame:
    """Score every prediction, write one row per case and region to `output`, and return that table.

    Args:
        reference: A download, a folder of masks, or one mask.
        prediction: A folder of masks, or one mask.
        output: A CSV file.
        reference_labels: An edition, `nnunet`, a label map or a `dataset.json`, if nothing else tells.
        prediction_labels: Likewise.
        chill: Whether to score only the cases that have a prediction.
        rule: The year or edition whose scoring rule applies, in place of the data's own.

    Example:
        evaluate("MICCAI_BraTS2020_TrainingData", "masks", "scores.csv").groupby("region")["dice"].mean()
    """
    reference, prediction, output = as_paths([reference, prediction, output])
    if output.suffix.lower() != ".csv" or output.is_dir():
        raise MMSCAError(f"The output is a .csv file, not {output}.")
    if rule:
        rule_named(rule)
    files = OutputFiles(output)
    files.require_free([output.name])
    with open_sources([reference, prediction], output=output) as sources, cache_beside(output) as cache:
        pairs = pair_masks(
            *sources, reference_labels=reference_labels, prediction_labels=prediction_labels, chill=chill
        )
        scores = score_pairs([replace(pair, wanted_rule=rule) for pair in pairs], cache)
    tables = {output.name: scores.cases, f"{output.stem}_precision_recall.csv": scores.curves}
    files.write({name: to_csv(table).encode() for name, table in tables.items() if table is not None})
    return scores.cases


def pair_masks(
    reference: Source,
    prediction: Source,
    *,
    reference_labels: str | None = None,
    prediction_labels: str | None = None,
    chill: bool = False,
) -> list[Pair]:
    """Pair references with predictions by case name. Two single files form a pair whatever their names."""
    flag = "--{}-labels (an edition, nnunet, a map such as 1=necrosis,2=oedema,3=enhancing, or a dataset.json)"
    references = find_masks(reference, labels=reference_labels, flag=flag.format("reference"))
    predictions = find_masks(prediction, labels=prediction_labels, flag=flag.format("prediction"), predicted=True)
    one_reference, one_prediction = (
        bool(image_stem(s.path.name)) and s.path.is_file() for s in (reference, prediction)
    )
    if one_reference and one_prediction:
        return [Pair(*references.popitem(), predictions.popitem()[1])]
    if unknown := predictions.keys() - references.keys():
        raise MMSCAError(f"{reference.given} has no reference for {format_names(unknown)}.")
    if (missing := references.keys() - predictions.keys()) and not one_prediction:
        if not chill:
            raise MMSCAError(
                f"{prediction.given} has no prediction for {format_names(missing)}. --chill scores the others."
            )
        log.info("Leaving out %s.", format_names(missing))
    return [Pair(case, references[case], mask) for case, mask in sorted(predictions.items())]


def summarise(cases: pd.DataFrame) -> str:
    means = cases.groupby("region", sort=False)[["dice", "hd95", "lesion_dice", "lesion_hd95"]].mean()
    table = means.rename_axis(None).to_string(float_format="{:.3f}".format, na_rep="")
    rules = ", ".join(cases["rule"].unique())
    blank = " (blank where it has none)" if means.isna().any(axis=None) else ""
    return f"Cases: {cases['case'].nunique()}. Their means, by the rule of BraTS {rules}{blank}:\n{table}"
