"""Dice with every subset of the sequences: its file in a fold's folder, and its tables."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.brats.labels import REGIONS
from nnunet_mmmsca.evaluation.paired import paired_difference
from nnunet_mmmsca.files import read_json, write_json
from nnunet_mmmsca.report.comparison import MEAN, Comparison
from nnunet_mmmsca.report.summary import points
from nnunet_mmmsca.report.tables import Table, fixed

SUBSETS = {
    " ".join(kept): kept for size in range(1, len(CHANNELS) + 1) for kept in itertools.combinations(CHANNELS, size)
}
_WHOLE = " ".join(CHANNELS)
_FILE = "subsets.json"
_COLUMNS = ["case", "sequences", "region", "dice"]

Row = tuple[str, str, str, float]


def write_subsets(fold: Path, rows: Sequence[Row]) -> None:
    write_json(fold / _FILE, {"validation": _validation_digest(fold), "rows": rows})


def read_subsets(fold: Path) -> list[Row] | None:
    """None if they were not scored, or if the fold has been trained further since."""
    if not (fold / _FILE).exists() or not (fold / "validation" / "summary.json").exists():
        return None
    content = read_json(fold / _FILE)
    return content["rows"] if content["validation"] == _validation_digest(fold) else None


def _validation_digest(fold: Path) -> str:
    return hashlib.sha256((fold / "validation" / "summary.json").read_bytes()).hexdigest()


def gather_subsets(comparison: Comparison) -> pd.DataFrame | None:
    """Of the models that have them for every fold and seed, as means over the seeds."""
    rows = []
    for name, repeats in comparison.repeats.items():
        found = [read_subsets(model.folder / f"fold_{fold}") for model in repeats for fold in comparison.folds]
        rows += [] if None in found else [(name, *row) for each in found for row in each or ()]
    table = pd.DataFrame(rows, columns=["model", *_COLUMNS])
    return table.groupby(["model", *_COLUMNS[:-1]], sort=False, as_index=False).mean() if rows else None


def tables(scores: pd.DataFrame, patients: pd.Series) -> list[Table]:
    dice = {
        str(name): own.pivot_table("dice", ["sequences", "case"], "region")[list(REGIONS)]
        for name, own in scores.groupby("model", sort=False)
    }
    return [_summary(dice, patients), _by_subset(dice)]


def _summary(dice: dict[str, pd.DataFrame], patients: pd.Series) -> Table:
    by_case = {name: table.groupby("case").mean().mean(axis=1) for name, table in dice.items()}
    baseline, rows = next(iter(dice)), []
    for name, table in dice.items():
        mean, whole = by_case[name].mean(), table.loc[_WHOLE].mean(axis=None)
        gain = by_case[name] - by_case[baseline]
        against = "" if name == baseline else points(paired_difference(gain, patients, comparisons=len(dice) - 1))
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
