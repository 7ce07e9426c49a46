"""Prints each model's Dice and its difference from a baseline, from a report's scores with one scan a patient.

Usage: python results/differences.py SCORES.csv BASELINE [MODEL...]

In a table with the column `set`, every run has scored the same test cases.
"""

import sys

import pandas as pd

from nnunet_mmmsca.scoring.statistics import format_difference, paired_difference

file, baseline, *models = sys.argv[1:]
scores = pd.read_csv(file).query("region in ('WT', 'TC', 'ET')")
scores = scores if "seed" in scores else scores.assign(seed=0)
if is_test := "set" in scores:
    scores = scores.assign(seed=list(zip(scores["seed"], scores["fold"], strict=True)), fold=0)
cases = scores.groupby("case")[["fold"]].first().assign(patient=lambda table: table.index)
dice = {name: own.pivot_table("dice", "case", "seed") for name, own in scores.groupby("model", sort=False)}
dice = {name: own.dropna(axis="columns") for name, own in dice.items()}  # A seed that lacks a fold is left out.
models = models or [name for name in dice if name != baseline]
for name in models:
    ours, theirs = dice[name], dice[baseline]
    if is_test:  # Runs of one fold have the same training patients, so they are paired.
        ours, theirs = ours.align(theirs, join="inner")
        found = paired_difference(ours - theirs, 0 * theirs, cases, comparisons=len(models))
    else:
        found = paired_difference(ours, theirs, cases, comparisons=len(models))
    means = f"{ours.mean(axis=None):.3f} against {theirs.mean(axis=None):.3f}"
    settle = found.seeds_to_settle
    advice = f", which about {settle} {'runs' if is_test else 'seeds'} would settle" if settle else ""
    print(f"{name}: {means}, {format_difference(found)}, {found.verdict}{advice}")
