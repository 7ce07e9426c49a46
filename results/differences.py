"""Prints each model's Dice and its difference from a baseline, from a report's cases.csv with one scan a patient.

Usage: python results/differences.py CASES.csv BASELINE [MODEL...]
"""

import sys

import pandas as pd

from nnunet_mmmsca.scoring.statistics import format_difference, paired_difference

file, baseline, *models = sys.argv[1:]
scores = pd.read_csv(file).query("region in ('WT', 'TC', 'ET')")
scores = scores if "seed" in scores else scores.assign(seed=0)
cases = scores.groupby("case")[["fold"]].first().assign(patient=lambda table: table.index)
dice = {name: own.pivot_table("dice", "case", "seed") for name, own in scores.groupby("model", sort=False)}
models = models or [name for name in dice if name != baseline]
print(f"{baseline}: {dice[baseline].mean(axis=None):.3f}")
for name in models:
    found = paired_difference(dice[name], dice[baseline], cases, comparisons=len(models))
    seeds = f", which about {found.seeds_to_settle} seeds would settle" if found.seeds_to_settle else ""
    print(f"{name}: {dice[name].mean(axis=None):.3f}, {format_difference(found)}, {found.verdict}{seeds}")
