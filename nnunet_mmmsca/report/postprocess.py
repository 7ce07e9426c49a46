"""`mmsca postprocess`: from a model's cross-validation to the thresholds that it predicts with."""

from pathlib import Path

import pandas as pd

from nnunet_mmmsca.brats.schemes import Scheme
from nnunet_mmmsca.cache import Cache
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.evaluation.paired import paired_difference
from nnunet_mmmsca.report.comparison import pair_up
from nnunet_mmmsca.report.models import read_models, shared_folds
from nnunet_mmmsca.report.references import describe_cases, find_references, require_same_references
from nnunet_mmmsca.report.summary import points
from nnunet_mmmsca.scoring.pairs import reference_voxels
from nnunet_mmmsca.scoring.thresholds import MEASURES, Trials


def learn_thresholds(folder: Path, *, reference: Path | None = None) -> str:
    """Store in the model's `plans.json` what suits all its finished folds, and say what that gains.

    Example:
        learn_thresholds(Path("MMSCATrainer__nnUNetPlans__3d_fullres"))
    """
    (model,) = read_models([folder])
    if not Scheme.of_dataset(model.dataset).is_brats:
        raise MMSCAError(f"The labels of {folder} do not name BraTS's regions or tissues.")
    folds = shared_folds([model], None)
    predictions = model.predictions(folds)
    references = find_references(model, predictions, reference)
    pairs = list(pair_up(model, predictions, references).values())
    require_same_references(model, predictions, reference_voxels(pairs), references)
    trials = Trials.of(pairs, Cache({}), title="Trying thresholds")
    fold_of = pd.Series({case: fold for fold in folds for case in model.folds[fold]})
    cases = describe_cases(model, references).assign(fold=fold_of)
    thresholds, reason = trials.choose(cases)
    thresholds.store(model.folder)
    lines = [f"Stored: {thresholds} ({reason})."]
    if len(folds) > 1:
        after, before = trials.cross_validated(fold_of), trials.unprocessed()
        for measure in MEASURES:
            difference = paired_difference(after[measure], before[measure], cases)
            lines.append(f"{measure}, with thresholds from the other folds: {points(difference, ' points')}.")
    return "\n".join(lines)
