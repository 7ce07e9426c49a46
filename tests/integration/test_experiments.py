"""The paper's experiments: sets of trainers, seeds, a grid and test sets."""

import json
import shutil

import pandas as pd
import pytest

from nnunet_mmmsca.brats.phantoms import write_phantom, write_phantoms
from nnunet_mmmsca.report import experiments
from nnunet_mmmsca.study.options import PAPER_GRID, StudyOptions

from downloads import reorient
from helpers import DATASET, brief, rows_of, snapshot
from results_folders import mask, write_model


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")


def test_sets_share_their_trainers_and_the_papers_grid_has_27_settings():
    trainers = StudyOptions(trainers=["ablation", "rivals"]).trainers
    assert trainers[0] == "FastUNetTrainer" and len(trainers) == len(set(trainers)) == 13
    assert len({variant.suffix for variant in StudyOptions(**PAPER_GRID).run_configs}) == 27


def test_the_ablation_and_the_rivals_get_their_tables(mmsca, tmp_path):
    sizes = {"FastUNetTrainer": 10, "MMSCATrainer": 40, "MMSCATrainer_noGAF": 25, "SegNetTrainer": 0}
    models = [write_model(tmp_path, name, mask(oedema=size)) for name, size in sizes.items()]
    mmsca("compare", *models, "-o", tmp_path / "report")
    wt = {name: 100 * 2 * (size + 30) / (size + 100) / 3 for name, size in sizes.items()}
    ablation = {row[1]: row[-2:] for row in rows_of(tmp_path / "report", "Ablation")}
    assert list(ablation) == ["none", "stems, MSCA", "stems, MSCA, GAF"]
    against = [float(cell.replace("−", "-")) for cell in ablation["stems, MSCA"]]
    assert against == pytest.approx([wt["MMSCATrainer_noGAF"] - wt[o] for o in list(sizes)[:2]], abs=0.01)
    assert rows_of(tmp_path / "report", "Rivals")[-1][-1] == f"−{wt['MMSCATrainer'] - wt['SegNetTrainer']:.2f}"


@pytest.mark.slow
def test_seeds_are_averaged_and_their_spread_is_shown(mmsca, study):
    brief(study)
    mmsca(
        "study", "--demo", "-o", study, "-f", 0, "--epochs", 1, "-tr", "MMSCATrainer", "--seeds", 1, 2, "-device", "cpu"
    )
    cases = pd.read_csv(study / "report/cases.csv").query("region in ['WT', 'TC', 'ET']")
    means = cases.groupby("seed")["dice"].mean()
    assert list(means.index) == [1, 2] and means.std() > 0
    assert rows_of(study / "report", "Spread between seeds")[0][2:] == [
        f"{means.mean():.3f}",
        f"{100 * means.std():.2f}",
    ]
    assert [row[-1].split()[0] for row in rows_of(study / "report", "Dice")] == [f"{means.mean():.3f}"]


@pytest.mark.slow
def test_a_grid_is_ranked_on_set_aside_patients_and_only_its_winner_meets_the_reported_ones(mmsca, study):
    brief(study)
    arguments = ("study", "--demo", "-o", study, "-f", 0, "--epochs", 1, "-tr", "MMSCATrainer", "-device", "cpu")
    mmsca(*arguments, "--optimizer", "adamw", "--lr", 1e-7, 1e-2, 1e30, "--batch", 4)
    assert [(row[2], row[-1]) for row in rows_of(study / "report", "Grid of settings")] == [
        ("0.01", "0"),
        ("1e-07", ""),
        ("1e+30", ""),
    ]
    results = study / "nnUNet_results" / DATASET
    winner, loser = (next(results.glob(f"*_lr{rate}_*/fold_0")) for rate in ("0.01", "1e-07"))
    assert (winner / "validation").exists() and not (loser / "validation").exists()
    split = json.loads((study / "nnUNet_raw" / DATASET / "splits_final.json").read_text())[0]
    aside = [json.loads((fold / "set_aside.json").read_text())["cases"] for fold in (winner, loser)]
    assert aside[0] == aside[1] and set() < set(aside[0]) < set(split["train"])
    before = snapshot(winner), snapshot(loser)
    mmsca(*arguments, "--optimizer", "adamw", "--lr", 1e-2, 1e30, 1e-7, "--batch", 4)
    assert (snapshot(winner), snapshot(loser)) == before
    assert [path.name.split("_bestof")[1] for path in results.glob("*bestof*")] == ["3_088f16"]  # As in format 1.


def test_a_test_set_leaves_out_and_counts_the_patients_of_the_training(mmsca, study, demo_arguments, tmp_path):
    for number, seed in enumerate((3, 100, 101)):
        for path in write_phantom(tmp_path / "new", f"BraTS-SSA-0000{number}-000", seed=seed).iterdir():
            reorient(path, "RAS")
    write_phantom(tmp_path / "new", "BraTS-SSA-00000-001", seed=102)  # Another scan of the patient who was seen.
    write_phantom(tmp_path / "old", "BraTS20_Training_001", seed=4)
    before = snapshot(study / "nnUNet_results" / DATASET / "StockTrainer__nnUNetPlans__3d_fullres_tiny_2epochs/fold_0")
    mmsca(*demo_arguments[:-1], "-o", study, "--test", tmp_path / "new", tmp_path / "old")
    none, *rows = rows_of(study / "report", "Test sets")
    assert none[:5] == ["2020", "No score: every patient was seen in training", "0", "1", ""]
    assert [row[:4] for row in rows] == [["2023-SSA", name, "2", "2"] for name in ("StockTrainer", "MMSCATrainer")]
    scores = pd.read_csv(study / "report/test.csv").query("region == 'WT'")
    assert set(scores["case"]) == {"BraTS-SSA-00001-000", "BraTS-SSA-00002-000"} and (scores["dice"] > 0.5).all()
    assert before.items() <= snapshot(study / "nnUNet_results").items()
    write_phantom(tmp_path / "other", "BraTS-SSA-00001-000", seed=5)  # Under its name, now a scan that was seen.
    shutil.copytree(tmp_path / "other", tmp_path / "new", dirs_exist_ok=True)
    mmsca(*demo_arguments[:-1], "-o", study, "--test", tmp_path / "new", tmp_path / "old")
    assert rows_of(study / "report", "Test sets")[-1][2:4] == ["1", "3"]


def test_editions_that_are_too_small_for_an_interval_have_one_together():
    editions = ["2019"] * 4 + ["2021"] * 4 + ["2020"]
    cases = pd.DataFrame({"set": editions, "patient": range(9), "seen": [False] * 8 + [True]})
    scores = pd.DataFrame(
        {"model": model, "folder": seed, "set": edition, "case": case, "region": "WT", "dice": dice + seed / 1000}
        for case, edition in enumerate(editions[:8])
        for model, dice in (("baseline", 0.5), ("ours", 0.7 if edition == "2019" else 0.8))
        for seed in (-1, 1)
    )
    rows = {row[0]: row[2:] for row in experiments.test_sets(scores, cases, ["WT"]).rows if row[1] == "ours"}
    assert rows["2019"] == ["4", "0", "0.700", "0.700", "+20.00"]
    assert rows["All"][:4] == ["8", "1", "0.750", "0.750"] and rows["All"][4].startswith("+25.00 (+2")


@pytest.mark.slow
def test_the_papers_split_trains_one_fold_and_scores_the_held_out_patients(mmsca, tmp_path):
    write_phantoms(tmp_path / "in", count=10)
    flags = ("--splits", "paper", "--preset", "tiny", "--epochs", 1, "-tr", "MMSCATrainer_paper", "-device", "cpu")
    mmsca("study", tmp_path / "in", "-o", tmp_path / "out", *flags)
    assert [row[:4] for row in rows_of(tmp_path / "out/report", "Test sets")] == [
        ["2021, held out", "MMSCATrainer_paper", "1", "0"]
    ]
    assert "incomplete" not in (tmp_path / "out/report/report.md").read_text()
