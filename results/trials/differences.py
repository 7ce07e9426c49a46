"""Prints the Dice of trials, and each one's difference from the first, from the scores that run.py wrote.

Usage: python results/trials/differences.py SCORES.csv PLAN validation|test DESIGN[:SEQUENCES]...

SEQUENCES is a subset such as "T1 T2", or `subsets` for the mean of all 15. The default is all four.
"""

import sys

import pandas as pd

from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.scoring.statistics import format_difference, paired_difference

file, plan, part, *names = sys.argv[1:]
scores = pd.read_csv(file).query("plan == @plan and set == @part")
scores["dice"] = scores[["WT", "TC", "ET"]].mean(axis=1)
cases = scores.groupby("case")[["fold"]].first().assign(patient=lambda table: table.index)


def dice(name):
    """Return a row for each case, and a column for each run that scored it."""
    design, _, sequences = name.partition(":")
    own = scores[scores["design"] == design]
    own = own if sequences == "subsets" else own[own["sequences"] == (sequences or " ".join(CHANNELS))]
    return own.pivot_table("dice", "case", ["seed", "fold"] if part == "test" else "seed")


for name in names:
    own, baseline = dice(name).align(dice(names[0]), join="inner")  # Only the runs that both have.
    folds = cases.loc[own.index]
    if part == "test":  # Every run scores every case. Runs of one seed and fold have the same training patients.
        gains = own - baseline
        found, runs = paired_difference(gains, 0 * gains, folds.assign(fold=0)), own.shape[1]
    else:
        found, runs = paired_difference(own, baseline, folds), own.shape[1] * folds["fold"].nunique()
    mean = own.mean(axis=None)
    difference = f", {format_difference(found)}, {mean / baseline.mean(axis=None):.1%}" if name != names[0] else ""
    print(f"{name}: {mean:.3f} in {runs} runs{difference}")
