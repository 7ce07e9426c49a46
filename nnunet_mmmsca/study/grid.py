"""Choosing among settings, fold by fold, on patients set aside from that fold's training cases.

One fold's set-aside patients are reported by another fold. A single choice for all folds would have seen them.
"""

import hashlib
import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import atomic_folder, read_json, write_json
from nnunet_mmmsca.study.configure import Experiment
from nnunet_mmmsca.study.runs import Run


def choose(runs: Sequence[Run]) -> list[Run]:
    """For each trainer and fold with candidates, the one with the lowest loss."""
    contests: dict[tuple[str, int | str], list[Run]] = {}
    for run in runs:
        if run.candidate:
            contests.setdefault((run.trainer, run.fold), []).append(run)
    winners = [min(each, key=lambda run: run.set_aside_loss) for each in contests.values()]
    if lost := [run for run in winners if run.set_aside_loss == math.inf]:
        raise MMSCAError(f"Every setting of {lost[0].trainer} diverged in fold {lost[0].fold}.")
    return [replace(run, candidate=False) for run in winners]


def losses(runs: Sequence[Run], winners: Sequence[Run]) -> pd.DataFrame:
    won = {run.folder for run in winners}
    return pd.DataFrame(
        {
            "model": run.trainer,
            "optimizer": run.variant.settings.optimizer or "",
            "rate": str(run.variant.settings.initial_lr or ""),
            "batch": str(run.variant.settings.patches_per_update or ""),
            "fold": run.fold,
            "loss": run.set_aside_loss,
            "chosen": run.folder in won,
        }
        for run in runs
        if run.candidate
    )


def gather_winners(winners: Sequence[Run], experiment: Experiment, *, grid: Sequence[str]) -> Path:
    """A model whose folds are links to one trainer's winners. `grid` names the settings that competed."""
    name = f"{experiment.name}_bestof{len(grid)}_{hashlib.sha256(repr(sorted(grid)).encode()).hexdigest()[:6]}"
    first, plans = winners[0], read_json(experiment.file)
    folder = first.model.with_name(f"{first.trainer}__{experiment.plans.plans_name}__{name}")
    plans["configurations"][name] = {"inherits_from": experiment.name}
    if not folder.exists():
        with atomic_folder(folder) as staged:
            write_json(staged / "plans.json", plans)
            for file in ("dataset.json", "dataset_fingerprint.json"):
                shutil.copyfile(first.model / file, staged / file)
    for run in winners:
        if (link := folder / run.folder.name).is_symlink():
            link.unlink()
        if not link.exists():  # Copying a study may have turned the link into a folder.
            link.symlink_to(Path("..", run.model.name, run.folder.name), target_is_directory=True)
    return folder
