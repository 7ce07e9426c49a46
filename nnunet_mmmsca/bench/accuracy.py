"""`mmsca bench accuracy`: what the fast path costs in Dice, on a model's own cross-validation cases."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from nnunet_mmmsca.brats.cases import Found
from nnunet_mmmsca.brats.labels import REGIONS
from nnunet_mmmsca.brats.masks import find_masks
from nnunet_mmmsca.brats.sources import read_source
from nnunet_mmmsca.cache import Cache
from nnunet_mmmsca.devices import choose_device
from nnunet_mmmsca.errors import MMSCAError, listed
from nnunet_mmmsca.evaluation.paired import paired_difference
from nnunet_mmmsca.inference.outputs import OutputFolder
from nnunet_mmmsca.inference.predict import predict_cases
from nnunet_mmmsca.inference.segmenter import Segmenter
from nnunet_mmmsca.machine import describe_device
from nnunet_mmmsca.report.comparison import pair_up
from nnunet_mmmsca.report.models import Model, read_models, shared_folds
from nnunet_mmmsca.report.references import describe_cases, find_references
from nnunet_mmmsca.report.summary import points
from nnunet_mmmsca.scoring.pairs import Pair, score_pairs


def bench_accuracy(*, models: Sequence[Path], folds: Sequence[int] | None = None, device: str | None = None) -> str:
    """Predict each fold's validation cases with that fold, and compare with nnU-Net's masks. Returns Markdown."""
    device = choose_device(device)
    return "\n".join(
        [
            f"Mean Dice of WT, TC and ET, with mirroring and without post-processing. {describe_device(device)}.",
            "",
            "| Model | Cases | nnU-Net's sliding window | mmsca predict | Difference in points (95%) |",
            "| --- | ---: | ---: | ---: | ---: |",
            *(_row(model, shared_folds([model], folds), device) for model in read_models(models)),
        ]
    )


def _row(model: Model, folds: Sequence[int], device: str) -> str:
    predictions = model.predictions(folds)
    references = find_references(model, predictions, None)
    with tempfile.TemporaryDirectory(prefix="mmsca-bench-") as scratch:
        for fold in folds:
            segmenter = Segmenter(model.folder, folds=fold, device=device, postprocess=False, allow_unprepared=True)
            predict_cases(segmenter, _scans(model, fold, segmenter), OutputFolder(Path(scratch)))
        masks = find_masks(read_source(Path(scratch)), flag="the header")
        ours = _mean_dice([Pair(case, reference, masks[case]) for case, reference in references.items()])
    theirs = _mean_dice(list(pair_up(model, predictions, references).values()))
    fold_of = pd.Series({case: fold for fold in folds for case in model.folds[fold]})
    difference = paired_difference(ours, theirs, describe_cases(model, references).assign(fold=fold_of))
    return f"| {model.name} | {len(ours)} | {theirs.mean():.4f} | {ours.mean():.4f} | {points(difference)} |"


def _scans(model: Model, fold: int, segmenter: Segmenter) -> Found:
    sources = [read_source(images) for raw in model.sibling("nnUNet_raw") if (images := raw / "imagesTr").is_dir()]
    cases = [case for case in segmenter.find(sources[:1]).cases if case.name in model.folds[fold]]
    if missing := model.folds[fold].keys() - {case.name for case in cases}:
        raise MMSCAError(f"imagesTr in nnUNet_raw lacks the scans of {listed(missing)}.")
    return Found(cases)


def _mean_dice(pairs: Sequence[Pair]) -> pd.Series:
    scores = score_pairs(pairs, Cache({})).cases
    return scores[scores["region"].isin(REGIONS)].groupby("case")["dice"].mean()
