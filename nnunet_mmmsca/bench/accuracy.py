"""`mmsca bench accuracy` and `mmsca bench adapt`: benchmarks of Dice."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_mmmsca.brats.cases import Case, FoundCases, find_labelled
from nnunet_mmmsca.brats.editions import REGIONS
from nnunet_mmmsca.brats.labels import find_masks
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.patients import match_patients
from nnunet_mmmsca.brats.scans import read_labelled
from nnunet_mmmsca.brats.sources import open_sources, read_source
from nnunet_mmmsca.brats.splits import SEED
from nnunet_mmmsca.errors import MMSCAError, format_names
from nnunet_mmmsca.inference.model import TrainedModel
from nnunet_mmmsca.inference.outputs import OutputFolder
from nnunet_mmmsca.inference.predict import predict_cases
from nnunet_mmmsca.inference.segmenter import Segmenter
from nnunet_mmmsca.nnunet.folders import FoldName
from nnunet_mmmsca.scoring.cross_validation import CrossValidation, read_cross_validations
from nnunet_mmmsca.scoring.evaluate import pair_masks
from nnunet_mmmsca.scoring.metrics import dice_by_region
from nnunet_mmmsca.scoring.pairs import Pair, score_pairs
from nnunet_mmmsca.scoring.statistics import format_difference, format_points, mean_interval, paired_difference
from nnunet_mmmsca.study.adapt import find_cases, train_on
from nnunet_mmmsca.study.workspace import environment_variables
from nnunet_mmmsca.training.devices import choose_device, describe_device
from nnunet_mmmsca.utils.cache import Cache
from nnunet_mmmsca.utils.tables import format_numbers, markdown_table


def bench_accuracy(
    *, models: Sequence[Path], folds: Sequence[int] | None = None, test: Path | None = None, device: str | None = None
) -> str:
    """Predict each fold's validation cases with that fold, compare with nnU-Net's masks, and return Markdown."""
    device = choose_device(device)
    if test:
        return "\n\n".join(_ensemble_table(model, test, folds, device) for model in models)
    header = ["Model", "Cases", "nnU-Net's sliding window", "mmsca predict", "Difference in points (95%)"]
    validated = [model for path in models for model in read_cross_validations([path], folds=folds)]
    caption = f"Mean Dice of WT, TC and ET, with mirroring and without post-processing. {describe_device(device)}."
    return f"{caption}\n\n{markdown_table(header, [_row(model, device) for model in validated])}"


def _ensemble_table(model: Path, test: Path, folds: Sequence[int] | None, device: str) -> str:
    """Compare the default ensemble with nnU-Net's, which has every fold, mirroring and tile, in float32."""
    load = partial(Segmenter, model, folds=folds, device=device, postprocess=False)
    with environment_variables({"MMSCA_BFLOAT16": "0"}):
        segmenters = {"Exhaustive": load(exhaustive=True)}
    segmenters, scores = segmenters | {"Default": load(), "--passes 2": load(passes=2)}, {}
    with (
        tempfile.TemporaryDirectory(prefix="mmsca-bench-") as scratch,
        open_sources([test], output=Path(scratch)) as opened,
    ):
        found = find_labelled(opened, ConversionOptions())
        for name, segmenter in segmenters.items():
            predict_cases(segmenter, found, OutputFolder(masks := Path(scratch, name)), may_drop=True)
            table = score_pairs(pair_masks(opened[0], read_source(masks)), Cache({})).cases
            scores[name] = table[table["region"].isin(REGIONS)].groupby("case")[["dice", "lesion_dice", "hd95"]].mean()
    rows = []
    for name, table in scores.items():
        gains = [table[key] - scores["Exhaustive"][key] for key in ("dice", "lesion_dice")]
        cells = [format_difference(mean_interval(gain, gain.index.to_series())) if gain.any() else "" for gain in gains]
        rows.append([name, *format_numbers(table.mean()[:2], 4), f"{table['hd95'].mean():.1f}", *cells])
    header = ["Ensemble", "Dice", "Lesion-wise Dice", "HD95 (mm)", "Dice, in points (95%)", "Lesion-wise, in points"]
    caption = f"{model.name} on {len(table)} cases. The weights are the same, so intervals are over the cases."
    return f"{caption} {describe_device(device)}.\n\n{markdown_table(header, rows)}"


def _row(model: CrossValidation, device: str) -> list[str]:
    with tempfile.TemporaryDirectory(prefix="mmsca-bench-") as scratch:
        for fold in model.folds:
            segmenter = Segmenter(
                model.folder.path, folds=fold, device=device, postprocess=False, allow_unprepared=True
            )
            predict_cases(segmenter, _scans(model, fold, segmenter), OutputFolder(Path(scratch)), may_drop=True)
        masks = find_masks(read_source(Path(scratch)), flag="the header")
        ours = _mean_dice([Pair(case, reference, masks[case]) for case, reference in model.references.items()])
    baseline = _mean_dice(list(model.pairs.values()))
    difference = format_difference(paired_difference(ours, baseline, model.cases))
    return [model.folder.name, str(len(ours)), *format_numbers([baseline.mean(), ours.mean()], 4), difference]


def _scans(model: CrossValidation, fold: int, segmenter: Segmenter) -> FoundCases:
    folders = [raw / "imagesTr" for raw in model.folder.dataset_folders("nnUNet_raw") if (raw / "imagesTr").is_dir()]
    found = segmenter.find([read_source(folder) for folder in folders[:1]])
    cases = [case for case in found.cases if case.name in model.finished[fold]]
    if missing := model.finished[fold].keys() - {case.name for case in cases}:
        raise MMSCAError(f"imagesTr in nnUNet_raw lacks the scans of {format_names(missing)}.")
    return FoundCases(cases)


def _mean_dice(pairs: Sequence[Pair]) -> pd.Series:
    scores = score_pairs(pairs, Cache({})).cases
    return scores[scores["region"].isin(REGIONS)].groupby("case")["dice"].mean()


def bench_adapt(
    *,
    source: Path,
    model: Path,
    folds: Sequence[FoldName] | None = None,
    patients: int = 5,
    draws: int = 1,
    device: str | None = None,
) -> str:
    """Adapt on different patients in each draw, score the remaining ones, and return the result as Markdown."""
    device, loaded = choose_device(device), TrainedModel.load(model, folds=folds)
    raw = next((folder for folder in loaded.folder.dataset_folders("nnUNet_raw") if folder.is_dir()), None)
    if raw is None:
        raise MMSCAError(f"nnUNet_raw must hold {loaded.plans.dataset_name}, so that its patients can be left out.")
    with (
        tempfile.TemporaryDirectory(prefix="mmsca-bench-") as scratch,
        open_sources([source], output=Path(scratch)) as opened,
    ):
        labelled = find_cases(opened, loaded, ConversionOptions()).cases
        matches = match_patients(labelled, opened, dataset=raw, channels=loaded.channels)
        cases = [case for case in labelled if not matches[case.name].in_dataset]
        patient = pd.Series({case.name: matches[case.name].patient for case in cases}, dtype=object)
        order = np.random.RandomState(SEED).permutation(patient.unique())
        if min(patients, draws) < 1 or len(order) < max(patients + 1, patients * draws):
            raise MMSCAError(
                f"The model has not seen {len(order)} patients: too few for {draws} × {patients} and more."
            )
        unadapted, rows, means = _dice_by_case(model, cases, loaded, device), [], []
        for draw in range(draws):
            drawn = order[draw * patients : (draw + 1) * patients]
            training, scored = (
                [case for case in cases if (patient[case.name] in drawn) == is_training]
                for is_training in (True, False)
            )
            adapted, alone = (
                _dice_by_case(
                    train_on(
                        training,
                        loaded,
                        Path(scratch, f"{draw}{from_scratch}"),
                        device=device,
                        from_scratch=from_scratch,
                    ),
                    scored,
                    loaded,
                    device,
                )
                for from_scratch in (False, True)
            )
            means.append([dice.mean() for dice in (unadapted[adapted.index], alone, adapted)])
            gains = [format_points(means[-1][-1] - baseline) for baseline in means[-1][:2]]
            rows.append([str(draw + 1), str(len(scored)), *(f"{mean:.3f}" for mean in means[-1]), *gains])
    table = pd.DataFrame(means)
    gains = [
        format_difference(mean_interval(table[2] - table[baseline], table.index.to_series(), comparisons=2))
        for baseline in (0, 1)
    ]
    rows += [["All", "", *(f"{mean:.3f}" for mean in table.mean()), *gains]] if draws > 1 else []
    header = ["Draw", "Cases", "Unadapted", "On those alone", "Adapted", "Against unadapted", "Against alone"]
    return (
        f"Mean Dice of {', '.join(REGIONS)} after training on {patients} patients, without mirroring or "
        f"post-processing. Intervals are over the draws, and hold 95% across the row. {describe_device(device)}.\n\n"
        + markdown_table(header, rows)
    )


def _dice_by_case(folder: Path, cases: Sequence[Case], source: TrainedModel, device: str) -> pd.Series:
    segmenter = Segmenter(folder, folds=source.folds, device=device, mirror=False, postprocess=False)
    scores = {}
    for case in cases:
        scan, tissues = read_labelled(case)
        predicted = segmenter.run(segmenter.prepare(scan, segmenter.edition_for(case, may_drop=True))).tissues
        scores[case.name] = np.mean(list(dice_by_region(tissues, predicted, REGIONS).values()))
    return pd.Series(scores)
