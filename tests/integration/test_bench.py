"""That the benchmarks run and add up. How fast anything is belongs in results/."""

import re

import pandas as pd
import pytest

from nnunet_mmmsca.brats.phantoms import write_phantom

from helpers import FOLDERS, snapshot
from preprocessed import write_preprocessed


@pytest.mark.slow
def test_bench_train_prints_ratios_and_leaves_the_users_folders_alone(mmsca, tmp_path, monkeypatch):
    write_preprocessed(tmp_path)
    for name in FOLDERS:
        monkeypatch.setenv(name, str(tmp_path / name))
    before = snapshot(tmp_path)
    assert "no configuration '3d_fullres'" in mmsca("bench", "train", "-d", 1, fails=True)
    output = mmsca("bench", "train", "-d", 1, "-c", "3d", "-device", "cpu", "--seconds", 0)
    rows = re.findall(r"\| ([\d.]+) \| ([\d.]+) \(([\d.]+)×\) \|", output.replace(",", ""))
    assert len(rows) == 3
    for peer, ours, ratio in rows:
        assert float(peer) / float(ours) == pytest.approx(float(ratio), rel=0.1)
    assert snapshot(tmp_path) == before


def test_bench_evaluate_agrees_with_its_peer(mmsca, tmp_path):
    for folder, seed in (("reference", 0), ("prediction", 1)):
        write_phantom(tmp_path / folder, "BraTS2021_00000", seed=seed)
    output = mmsca("bench", "evaluate", tmp_path / "reference", tmp_path / "prediction")
    assert float(re.search(r"The 3 values of HD95 .* at most (\S+) mm", output)[1]) < 1e-9


@pytest.mark.slow
def test_bench_predict_runs_both_commands_on_the_same_cases(mmsca, finished_study):
    model = next(finished_study.glob("nnUNet_results/*/MMSCATrainer__nnUNetPlans*"))
    output = mmsca("bench", "predict", finished_study / "phantoms", "-m", model, "--disable_tta", "-device", "cpu")
    rows = re.findall(r"\| ([\d.]+) \| ([\d.]+) \| ([\d.]+)× \|", output)
    assert [float(peer) / float(ours) for peer, ours, _ in rows] == pytest.approx([float(r[2]) for r in rows], rel=0.05)
    assert len(rows) == 2 and float(re.search(r"([\d.]+)% of the voxels", output)[1]) > 95


def test_bench_accuracy_starts_from_the_dice_of_the_report(mmsca, finished_study):
    model = next(finished_study.glob("nnUNet_results/*/StockTrainer__nnUNetPlans*"))
    _, cases, theirs, ours, _ = mmsca("bench", "accuracy", model).splitlines()[-1].strip("| ").split(" | ")
    scores = pd.read_csv(finished_study / "report/cases.csv").query(
        "model == 'StockTrainer' and region in ['WT', 'TC', 'ET']"
    )
    assert int(cases) == 3 and float(theirs) == pytest.approx(scores["dice"].mean(), abs=1e-4)
    assert float(ours) == pytest.approx(float(theirs), abs=0.02)
