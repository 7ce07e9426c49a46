"""Dice with every subset of the sequences."""

import pandas as pd

from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.brats.labels import REGIONS
from nnunet_mmmsca.evaluation.paired import paired_difference
from nnunet_mmmsca.report.comparison import MEAN, Comparison
from nnunet_mmmsca.report.summary import points
from nnunet_mmmsca.report.tables import Table, fixed
from nnunet_mmmsca.scoring.subsets import SUBSETS, read_subsets

_WHOLE = " ".join(CHANNELS)
_COLUMNS = ["case", "sequences", "region", "dice"]


def gather_subsets(comparison: Comparison) -> pd.DataFrame | None:
    """Of the models that have them for every fold and seed, as means over the seeds."""
    rows = []
    for name, repeats in comparison.repeats.items():
        found = [read_subsets(model.folder / f"fold_{fold}") for model in repeats for fold in comparison.folds]
        rows += [] if None in found else [(name, *row) for each in found for row in each or ()]
    table = pd.DataFrame(rows, columns=["model", *_COLUMNS])
    return table.groupby(["model", *_COLUMNS[:-1]], sort=False, as_index=False).mean() if rows else None


def tables(scores: pd.DataFrame, cases: pd.DataFrame) -> list[Table]:
    dice = {
        str(name): own.pivot_table("dice", ["sequences", "case"], "region")[list(REGIONS)]
        for name, own in scores.groupby("model", sort=False)
    }
    return [_summary(dice, cases), _by_subset(dice)]


def _summary(dice: dict[str, pd.DataFrame], cases: pd.DataFrame) -> Table:
    by_case = {name: table.groupby("case").mean().mean(axis=1) for name, table in dice.items()}
    baseline, rows = next(iter(dice)), []
    for name, table in dice.items():
        mean, whole = by_case[name].mean(), table.loc[_WHOLE].mean(axis=None)
        pair = by_case[name], by_case[baseline]
        against = "" if name == baseline else points(paired_difference(*pair, cases, comparisons=len(dice) - 1))
        share = f"{mean / whole:.1%}" if whole else ""
        rows.append([name, *fixed([*table.mean(), mean, whole]), share, against])
    return Table(
        "Missing sequences",
        f"Dice averaged over the {len(SUBSETS)} subsets of the sequences, on {len(by_case[baseline])} cases that "
        "have all four. Every model is given zeros for an absent one, and is tiled, without mirroring or "
        "post-processing.",
        ["Model", *REGIONS, MEAN, "With all four", "Share of that", f"Against {baseline}"],
        rows,
    )


def _by_subset(dice: dict[str, pd.DataFrame]) -> Table:
    means = {name: table.groupby("sequences").mean() for name, table in dice.items()}
    return Table(
        "Dice by subset",
        f"Each cell holds {' / '.join(REGIONS)}. subsets.csv has every case.",
        ["Sequences", *means],
        [[subset, *(" / ".join(fixed(table.loc[subset])) for table in means.values())] for subset in SUBSETS],
    )
