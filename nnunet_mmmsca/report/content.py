"""What the report says, as plain text and tables. The templates only lay it out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from nnunet_mmmsca.brats.editions import patient_of
from nnunet_mmmsca.evaluation.paired import Difference, paired_difference
from nnunet_mmmsca.report.models import Model
from nnunet_mmmsca.training.schedule import Schedule

MEAN = "Mean"


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # The others hold numbers.


@dataclass(frozen=True)
class Report:
    title: str
    scope: str
    cautions: Sequence[str]
    tables: Sequence[Table]


def build_report(models: Sequence[Model], folds: Sequence[int], scores: pd.DataFrame) -> Report:
    dice = {model.name: _dice_by_case(scores[scores["model"] == model.name]) for model in models}
    differences = [_differences(dice)] if len(models) > 1 else []
    return Report(
        title=f"Cross-validation on {models[0].plans['dataset_name']}",
        scope=_scope(models[0], folds, scores),
        cautions=_cautions(models, folds),
        tables=[_overall(dice), *differences, _per_fold(dice), _settings(models, folds), _per_case(dice)],
    )


def _dice_by_case(scores: pd.DataFrame) -> pd.DataFrame:
    wide = scores.pivot(index=["fold", "case"], columns="region", values="dice")[scores["region"].unique()]
    return pd.concat([wide, wide.mean(axis=1).rename(MEAN)], axis=1)


def _scope(baseline: Model, folds: Sequence[int], scores: pd.DataFrame) -> str:
    cases = scores["case"].unique()
    patients = len(set(map(patient_of, cases)))
    who = "phantoms" if baseline.dataset.get("synthetic") else "patients"
    scans = f"{len(cases)} scans of " if len(cases) > patients else ""
    return (
        f"{scans}{patients} {who} at {_sizes(baseline.plans['original_median_spacing_after_transp'])} mm, "
        f"in {_folds(folds)}. Each was segmented by the one fold that did not train on it."
    )


def _cautions(models: Sequence[Model], folds: Sequence[int]) -> list[str]:
    cautions = []
    if any(model.dataset.get("synthetic") for model in models):
        cautions.append(
            "The data is synthetic. These scores show that the pipeline runs, and nothing about real scans."
        )
    if missing := sorted({*range(5), *(fold for model in models for fold in model.folds)} - set(folds)):
        cautions.append(f"This cross-validation is incomplete: it leaves out {_folds(missing)}.")
    steps = sorted({schedule.steps for model in models for schedule in model.schedules(folds)})
    if len(steps) > 1:
        cautions.append(f"The schedules are unequal, from {steps[0]:,} to {steps[-1]:,} training steps.")
    if steps and steps[-1] < Schedule().steps:
        cautions.append(
            f"The schedule is short: {steps[-1]:,} training steps, where nnU-Net's own has {Schedule().steps:,}. "
            "Fully trained models may rank differently."
        )
    return cautions


def _overall(dice: dict[str, pd.DataFrame]) -> Table:
    return Table(
        "Dice",
        "The mean over all cases. A region that is absent from both masks scores 1, as in BraTS; "
        "nnU-Net's summary.json leaves such cases out, so its means can differ.",
        ["Model", *_regions(dice)],
        [[name, *_scores(table.mean())] for name, table in dice.items()],
    )


def _differences(dice: dict[str, pd.DataFrame]) -> Table:
    (baseline, base), *others = dice.items()
    patients = pd.Series([patient_of(case) for _, case in base.index], base.index)
    return Table(
        f"Paired difference from {baseline}",
        "In Dice points (hundredths), with a 95% bootstrap interval over patients. An interval that includes 0 does "
        "not show a difference. With one run per fold, the variance between seeds is not measured.",
        ["Model", *_regions(dice)],
        [
            [name, *(_points(paired_difference(column, patients)) for _, column in (table - base).items())]
            for name, table in others
        ],
    )


def _per_fold(dice: dict[str, pd.DataFrame]) -> Table:
    rows = [
        (fold, [str(fold), name, str(len(cases)), *_scores(cases.mean())])
        for name, table in dice.items()
        for fold, cases in table.groupby("fold")
    ]
    return Table("Dice per fold", "", ["Fold", "Model", "Cases", *_regions(dice)], _interleaved(rows), text_columns=2)


def _per_case(dice: dict[str, pd.DataFrame]) -> Table:
    base = next(iter(dice.values()))
    rows = []
    for name, table in dice.items():
        gains = table.iloc[:, -1] - base.iloc[:, -1]
        for (fold, case), values, gain in zip(table.index, table.to_numpy(), gains, strict=True):
            rows.append(
                (case, [case, name, str(fold), *_scores(values), "" if table is base else f"{100 * gain:+.1f}"])
            )
    return Table(
        "Dice per case",
        "The difference is that of the mean from the baseline's, in Dice points.",
        ["Case", "Model", "Fold", *_regions(dice), "Difference"],
        _interleaved(rows),
        text_columns=2,
    )


def _settings(models: Sequence[Model], folds: Sequence[int]) -> Table:
    rows = [
        [
            model.name,
            model.folder.name,
            _sizes(model.setting("spacing") or []),
            _sizes(model.setting("patch_size") or []),
            ", ".join(sorted(f"{s.num_epochs} × {s.num_iterations_per_epoch}" for s in model.schedules(folds))),
        ]
        for model in models
    ]
    return Table("Models", "", ["Model", "Folder", "Voxel (mm)", "Patch", "Epochs × steps"], rows, text_columns=2)


def _interleaved(rows: Sequence[tuple[int | str, list[str]]]) -> list[list[str]]:
    return [row for _, row in sorted(rows, key=lambda pair: pair[0])]


def _regions(dice: dict[str, pd.DataFrame]) -> list[str]:
    return list(next(iter(dice.values())).columns)


def _scores(values: Sequence[float]) -> list[str]:
    return [f"{value:.3f}" for value in values]


def _points(difference: Difference) -> str:
    interval = f" ({100 * difference.low:+.1f} to {100 * difference.high:+.1f})"
    return f"{100 * difference.mean:+.1f}" + ("" if math.isnan(difference.low) else interval)


def _sizes(values: Sequence[float]) -> str:
    return " × ".join(f"{round(value, 2):g}" for value in values)


def _folds(folds: Sequence[int]) -> str:
    return f"fold{'s' if len(folds) > 1 else ''} {', '.join(map(str, folds))}"
