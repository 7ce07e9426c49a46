"""The report's tables, as text. The templates only lay them out."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable

import pandas as pd

from nnunet_mmmsca.postprocessing.learning import THRESHOLD_MEASURES
from nnunet_mmmsca.report.comparison import MEAN, Comparison
from nnunet_mmmsca.scoring.cross_validation import CrossValidation
from nnunet_mmmsca.scoring.statistics import format_difference, format_points, holm, mean_ranks, paired_difference
from nnunet_mmmsca.utils.files import JsonObject
from nnunet_mmmsca.utils.tables import Table, format_number, format_numbers, format_shape


def differences(comparison: Comparison) -> Table:
    by_region = {
        (name, region): difference
        for name, differences in comparison.differences.items()
        for region, difference in zip(comparison.regions, differences, strict=False)
    }
    tested = not any(math.isnan(difference.p) for difference in by_region.values())
    adjusted = holm([difference.p for difference in by_region.values()])
    rows = [
        [*key, format_difference(value), _p_value(p)]
        for (key, value), p in zip(by_region.items(), adjusted, strict=True)
    ]
    caption = (
        "The p-values are of the t-test that goes with each interval, Holm-corrected across this table. The "
        "intervals are not corrected across regions, so one may exclude 0 beside a large p."
    )
    return Table(
        f"Difference from {comparison.names[0]} by region",
        caption if tested else "There are too few runs or patients for a test.",
        ["Model", "Region", "Dice points (interval)", "p"] if tested else ["Model", "Region", "Dice points"],
        rows if tested else [row[:-1] for row in rows],
        text_columns=2,
    )


def dice(comparison: Comparison) -> Table:
    left_out = [region for region in comparison.regions if region not in comparison.mean_regions]
    absent = {
        "has no score" if rule.one_to_one else "scores 1, where nnU-Net's summary.json leaves it out"
        for rule in comparison.rules
    }
    return Table(
        "Dice",
        (f"Mean leaves out {' and '.join(left_out)}. " if left_out else "")
        + f"The mean ± SD over all cases. A region that is absent from both masks {' or '.join(sorted(absent))}.",
        ["Model", *comparison.regions, MEAN],
        _dice_cells(comparison, lambda dice: f"{dice.mean():.3f}" + (f" ± {dice.std():.3f}" if len(dice) > 1 else "")),
    )


def median_dice(comparison: Comparison) -> Table:
    return Table(
        "Median Dice",
        "The median over all cases, and in brackets the quartiles.",
        ["Model", *comparison.regions, MEAN],
        _dice_cells(comparison, lambda dice: "{:.3f} ({:.3f}–{:.3f})".format(*dice.quantile([0.5, 0.25, 0.75]))),
    )


def _dice_cells(comparison: Comparison, describe: Callable[[pd.Series], str]) -> list[list[str]]:
    scored = {
        name: [dice.dropna() for _, dice in comparison.by_case(name, "dice").items()] for name in comparison.names
    }
    return [[name, *(describe(dice) if len(dice) else "" for dice in columns)] for name, columns in scored.items()]


def hd95(comparison: Comparison) -> Table:
    by_model = {name: comparison.by_case(name, "hd95")[comparison.regions] for name in comparison.names}
    return Table(
        "HD95",
        "In millimetres: the mean, and in brackets the median. A region that is absent from only one mask counts "
        f"{comparison.penalties}."
        + (" The rule of 2026 counts voxels." if any(rule.one_to_one for rule in comparison.rules) else ""),
        ["Model", *comparison.regions],
        [[name, *(f"{c.mean():.1f} ({c.median():.1f})" for _, c in table.items())] for name, table in by_model.items()],
    )


def lesions(comparison: Comparison) -> Table:
    groups = _by_region(comparison, comparison.regions)
    return Table(
        "Lesion-wise scores",
        "".join(f"By the rule of BraTS {rule.name}, {rule.summary}. " for rule in comparison.rules)
        + "Lesions are summed over cases.",
        ["Region", "Model", "Dice", "HD95 (mm)", "Found", "Missed", "False"],
        [
            [*keys, format_number(rows["lesion_dice"].mean(), 3), format_number(rows["lesion_hd95"].mean(), 1)]
            + [f"{rows[f'lesions_{kind}'].sum():.0f}" for kind in ("found", "missed", "false")]
            for keys, rows in groups
        ],
        text_columns=2,
    )


def postprocessing(comparison: Comparison) -> Table:
    """Tabulate the effect of post-processing. It has no rows with one fold: thresholds are chosen on other folds."""
    trials, cases = comparison.trials if len(comparison.folds) > 1 else {}, comparison.cases
    raw = {name: [seed.unprocessed() for seed in seeds] for name, seeds in trials.items()}
    cleaned = {name: [seed.cross_validated(cases["fold"]) for seed in seeds] for name, seeds in trials.items()}
    rows = []
    for measure, name in itertools.product(THRESHOLD_MEASURES, trials):
        before, after, baseline = (
            pd.concat([seed[measure] for seed in seeds], axis=1, ignore_index=True)
            for seeds in (raw[name], cleaned[name], cleaned[comparison.names[0]])
        )
        gain = paired_difference(after - before, 0 * before, cases)  # Both come from the same runs.
        others = len(trials) - 1
        against = (
            format_difference(paired_difference(after, baseline, cases, comparisons=others))
            if name in comparison.gains
            else ""
        )
        rows.append(
            [
                measure,
                name,
                *format_numbers([before.mean(axis=None), after.mean(axis=None)]),
                format_difference(gain),
                against,
            ]
        )
    steps = "small components are removed"
    if comparison.is_brats:
        steps = "small or uncertain components are removed and a tiny enhancing region is relabelled"
    return Table(
        "With post-processing",
        f"Means over {', '.join(comparison.mean_regions)} after {steps}. Each model's thresholds for a fold were "
        "chosen on its other folds. Nothing else in this report is post-processed.",
        ["Measure", "Model", "Before", "After", "Gain in points", "After, against the baseline"],
        rows,
        text_columns=2,
    )


def overlap(comparison: Comparison) -> Table:
    measures = {"dice": 3, "iou": 3, "precision": 3, "sensitivity": 3, "specificity": 4, "surface_dice": 3}
    return Table(
        "Overlap",
        "Means over cases. Surface Dice has a tolerance of 1 mm."
        + (" Of the BraTS classes, NCR is necrosis and ED oedema." if comparison.is_brats else ""),
        ["Region", "Model", "Dice", "IoU", "Precision", "Sensitivity", "Specificity", "Surface Dice"],
        [
            [*keys, *(format_number(rows[measure].mean(), digits) for measure, digits in measures.items())]
            for keys, rows in _by_region(comparison, comparison.scores["region"].unique())
        ],
        text_columns=2,
    )


def whole_case(comparison: Comparison) -> Table:
    scores = comparison.scores[comparison.scores["region"].isin(comparison.mean_regions)]
    columns = {
        "Rank": (mean_ranks(scores, overlap="dice", distance="hd95"), 2),
        "Lesion-wise rank": (mean_ranks(scores, overlap="lesion_dice", distance="lesion_hd95"), 2),
    }
    for title, measure in (("Accuracy", "accuracy"), ("Mean IoU", "mean_iou"), ("Cross-entropy", "cross_entropy")):
        means = scores.groupby("model")[measure].agg(lambda values: values.mean(skipna=False))
        if means.notna().any():
            columns[title] = means, 4
    return Table(
        "Ranks and whole-case measures",
        "As in BraTS, the models are ranked in every case and region by Dice and by HD95, and the ranks averaged; 1 is "
        "best. The other measures are over all voxels and classes, the background included.",
        ["Model", *columns],
        [
            [name, *(format_number(values[name], digits) for values, digits in columns.values())]
            for name in comparison.names
        ],
    )


def by_group(comparison: Comparison, column: str) -> Table:
    """Tabulate Dice by `column`. Cases whose group is unknown are left out; a table without rows is not shown."""
    tables = {name: comparison.by_case(name, "dice") for name in comparison.names}
    rows = [
        [str(group), name, str(len(cases)), *format_numbers(table.loc[cases.index].mean())]
        for group, cases in comparison.cases.groupby(column)
        for name, table in tables.items()
    ]
    unknown = comparison.cases[column].isna().sum()
    caption = f"The {column} of {unknown} cases is not known." if unknown else ""
    header = [column.capitalize(), "Model", "Cases", *comparison.regions, MEAN]
    return Table(f"Dice by {column}", caption, header, rows, text_columns=2)


def costs(comparison: Comparison) -> Table:
    rows = []
    for model in _trained(comparison):
        size = comparison.sizes[model.name]
        hardware = {record.hardware for record in model.records}
        counts = [f"{size[0] / 1e6:.2f}", f"{size[1] / 1e9:,.1f}"] if size else ["", ""]
        hours = format_number(comparison.training_hours(model.name), 3)
        rows.append([model.name, ", ".join(sorted(hardware)), *counts, hours])
    return Table(
        "Size and cost",
        "FLOPs are those of the convolutions and matrix products in one forward pass of one patch, a multiply-add "
        "counting two. Hours are the sum of the logged epoch times, whatever else the machine was doing.",
        ["Model", "Hardware", "Parameters (M)", "GFLOPs", "Hours a fold"],
        rows,
        text_columns=2,
    )


def settings(comparison: Comparison) -> Table:
    rows = [
        [
            model.name,
            model.folder.name.removeprefix(model.folder.trainer).lstrip("_"),
            format_shape(model.folder.setting("spacing") or []),
            format_shape(model.folder.setting("patch_size") or []),
            ", ".join(sorted(f"{s.num_epochs} × {s.num_iterations_per_epoch}" for s in model.schedules)),
        ]
        for model in _trained(comparison)
    ]
    header = ["Model", "Plans and configuration", "Voxel (mm)", "Patch", "Epochs × steps"]
    return Table("Settings", "", header, rows, text_columns=2)


def per_case(comparison: Comparison) -> Table:
    rows = []
    for name in comparison.names:
        dices, distances = (comparison.by_case(name, measure).to_numpy() for measure in ("dice", "hd95"))
        gains = (
            map(format_points, comparison.gains[name].iloc[:, -1]) if name in comparison.gains else [""] * len(dices)
        )
        for (case, fold), scores, gain, hd95s in zip(
            comparison.cases["fold"].items(), dices, gains, distances, strict=True
        ):
            rows.append([case, name, str(fold), *format_numbers(scores), gain, *format_numbers(hd95s[:-1], 1)])
    return Table(
        "Cases",
        "Dice, the difference of its mean from the baseline's in points, and HD95 in mm. cases.csv has every measure.",
        ["Case", "Model", "Fold", *comparison.regions, MEAN, "Difference", *(f"HD95 {r}" for r in comparison.regions)],
        sorted(rows, key=lambda row: row[0]),
        text_columns=2,
    )


def _trained(comparison: Comparison) -> list[CrossValidation]:
    return [model for model in comparison.models if not model.folder.is_ensemble]


def _by_region(comparison: Comparison, regions: Iterable[str]) -> list[tuple[tuple[str, str], pd.DataFrame]]:
    groups = comparison.scores.groupby(["region", "model"])
    return [((region, name), groups.get_group((region, name))) for region in regions for name in comparison.names]


def _p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else format_number(p, 3)


def provenance(comparison: Comparison, record: JsonObject) -> Table:
    """Tabulate the data, settings, software and hardware behind the results. `record` is a study's, if any."""
    models = [model for repeats in comparison.repeats.values() for model in repeats if not model.folder.is_ensemble]
    runs = [fold.setups() for model in models for fold in model.fold_folders]
    rows = []
    if record:
        settings = "; ".join(
            f"{key} {json.dumps(value, ensure_ascii=False)}" for key, value in record["settings"].items()
        )
        rows += [["Data", record["data_sha256"]], ["Splits", record["splits_sha256"]], ["Settings", settings]]
        rows += [["Report made with", record["software"]]]
    for key, title in (("software", "Trained with"), ("hardware", "Trained on")) if record or any(runs) else ():
        uses = Counter(value for setups in runs for value in sorted({s[key] for s in setups}) or ["Not recorded"])
        rows += [[title, f"{value} ({count} of {len(runs)} runs)"] for value, count in uses.items()]
    covered = "dataset.json and the fingerprint" if record.get("in_place") else "the name and the files of every case"
    caption = f"The SHA-256 of the data covers {covered}." if record else ""
    return Table("Provenance", caption, ["Subject", "Record"], rows, text_columns=2)
