import json
import os
import shutil
import signal
import time

import blosc2
import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

from nnunet_mmmsca.brats.phantoms import write_phantoms
from nnunet_mmmsca.nnunet.config import derive_configuration, scaled_name

from helpers import DATASET, architecture, edit, rewrite, run, snapshot, start

MODEL = f"nnUNet_results/{DATASET}/{{}}__nnUNetPlans__3d_fullres_tiny_2epochs"


def test_the_demo_ends_with_a_report_that_says_it_is_synthetic(finished_study):
    output = (finished_study.parent / "study.out").read_text()
    assert output.splitlines()[-1] == str(finished_study / "report" / "report.html")
    assert " left" in output
    for name in ("report.html", "report.md"):
        assert "The data is synthetic" in (finished_study / "report" / name).read_text()


def test_both_models_and_their_ensemble_learn_the_phantoms(finished_study):
    cases = pd.read_csv(finished_study / "report" / "cases.csv").query("region in ['WT', 'TC', 'ET']")
    dice = cases.groupby("model", sort=False)["dice"].mean()
    assert list(dice.index) == ["StockTrainer", "MMSCATrainer", "Ensemble"]
    assert (dice > 0.5).all()


def test_our_dice_is_nnunets(finished_study):
    summary = json.loads((finished_study / MODEL.format("MMSCATrainer") / "fold_0/validation/summary.json").read_text())
    cases = pd.read_csv(finished_study / "report" / "cases.csv").query("model == 'MMSCATrainer' and region == 'TC'")
    assert list(cases["dice"]) == pytest.approx(
        [case["metrics"]["(2, 3)"]["Dice"] for case in summary["metric_per_case"]]
    )


@pytest.mark.slow
def test_the_plans_and_preprocessed_data_are_those_of_nnunets_own_command(finished_study, tmp_path):
    shutil.copytree(finished_study / "nnUNet_raw", tmp_path / "nnUNet_raw")
    run(
        "nnUNetv2_plan_and_preprocess",
        "-d",
        1,
        "-c",
        "3d_fullres",
        "-np",
        1,
        "-npfp",
        1,
        root=tmp_path,
        nnUNet_n_proc_DA="1",
    )
    stock, ours = (root / "nnUNet_preprocessed" / DATASET for root in (tmp_path, finished_study))
    planned = [json.loads((each / "nnUNetPlans.json").read_text())["configurations"] for each in (stock, ours)]
    assert planned[0].items() <= planned[1].items()
    assert len(files := list(stock.glob("*/*.b2nd"))) == 30
    assert all(np.array_equal(blosc2.open(f)[:], blosc2.open(ours / f.relative_to(stock))[:]) for f in files)


@pytest.mark.slow
def test_a_rerun_of_a_moved_study_redoes_only_what_is_missing(study, demo_arguments):
    fold = study / MODEL.format("MMSCATrainer") / "fold_0"
    lost = next((fold / "validation").glob("*.npz"))
    lost.unlink()
    kept = [study / "nnUNet_raw", study / "nnUNet_preprocessed", study / MODEL.format("StockTrainer")]
    before, weights = list(map(snapshot, kept)), (fold / "checkpoint_final.pth").stat().st_mtime_ns
    assert "1 of 2 runs to do" in run("mmsca", *demo_arguments, "-o", study)
    assert list(map(snapshot, kept)) == before
    assert lost.exists() and (fold / "checkpoint_final.pth").stat().st_mtime_ns == weights


def test_an_ensemble_is_made_again_only_after_a_fold_has_changed(mmsca, study, demo_arguments):
    ensembles = study / "nnUNet_results" / DATASET / "ensembles"
    before = snapshot(ensembles)
    mmsca(*demo_arguments, "-o", study)
    assert before and snapshot(ensembles) == before
    edit(study / MODEL.format("MMSCATrainer") / "fold_0/validation/summary.json", lambda summary: None)
    mmsca(*demo_arguments, "-o", study)
    assert not snapshot(ensembles).items() & before.items()


@pytest.mark.slow
def test_an_interrupted_study_continues_with_nnunets_own_trainer_and_the_residual_planner(study):
    arguments = ("study", "--demo", "-o", study, "-f", 0, "--epochs", 2, "-pl", "nnUNetPlannerResEncM")
    arguments += ("-tr", "nnUNetTrainer", "MMSCATrainer")
    fold = study / f"nnUNet_results/{DATASET}/nnUNetTrainer__nnUNetResEncUNetMPlans__3d_fullres_tiny_2epochs/fold_0"
    data = snapshot(study / "nnUNet_preprocessed" / DATASET / "nnUNetPlans_3d_fullres")
    process = start("mmsca", *arguments)
    while not any("Epoch 1" in log.read_text() for log in fold.glob("training_log*")):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate()[0]
    assert "Traceback" not in output and "100% |" not in output and "same command continues" in output
    assert process.returncode == 130
    run("mmsca", *arguments)
    assert sum("Epoch 0" in log.read_text() for log in fold.glob("training_log*")) == 1
    report = (study / "report" / "report.md").read_text()
    assert report.count("2 × 100") == 2 and "unequal" not in report
    assert snapshot(study / "nnUNet_preprocessed" / DATASET / "nnUNetPlans_3d_fullres") == data


def test_without_a_gpu_or_preset_the_duration_comes_before_any_training(study):
    with start("mmsca", "study", study / "phantoms", "-o", study) as process:
        announcement = next(line for line in process.stdout if "will take" in line or "so far" in line)
        os.killpg(process.pid, signal.SIGKILL)
    assert "hours" in announcement or "days" in announcement


def test_results_are_not_reused_for_other_data_or_labels(mmsca, study, demo_arguments):
    assert "other cases or labels" in mmsca(*demo_arguments, "-o", study, "--labels", "classes", fails=True)
    rewrite(next((study / "phantoms").rglob("*_seg.nii.gz")), lambda mask: mask[::-1])
    assert "other cases or labels" in mmsca(*demo_arguments, "-o", study, fails=True)


def test_a_second_study_in_the_same_folder_is_refused(mmsca, study, demo_arguments):
    with FileLock(study / "logs" / "study.lock"):
        assert "Another study is running" in mmsca(*demo_arguments, "-o", study, fails=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-tr", "MMSCATrainr"], "no trainer 'MMSCATrainr'"),
        (["-pl", "Nope"], "no planner 'Nope'"),
        (["-f", 5], "Folds are 0 to 4"),
        (["--epochs", 0], "at least 1 epoch"),
        (["--ensemble", "-tr", "MMSCATrainer"], "at least two trainers"),
        (["--demo"], "either BraTS folders or --demo"),
        ([], "at least 5 different patients"),
    ],
)
def test_bad_arguments_leave_no_dataset(mmsca, tmp_path, flags, cause):
    write_phantoms(tmp_path / "source", count=4)
    assert cause in mmsca("study", tmp_path / "source", "-o", tmp_path / "out", *flags, fails=True)
    assert list(tmp_path.glob("out/*/Dataset*")) == []


def test_the_small_preset_shrinks_a_full_size_plan_without_touching_its_data():
    planned = {
        "architecture": architecture(widths=(32, 64, 128, 256, 320, 320)),
        "patch_size": [128] * 3,
        "batch_size": 2,
        "spacing": [1.0] * 3,
        "median_image_size_in_voxels": [140, 170, 138],
        "data_identifier": "nnUNetPlans_3d_fullres",
    }
    child = derive_configuration("3d_fullres", planned, preset="small", epochs=7)
    assert child["architecture"] == architecture(widths=(16, 32, 64, 128))
    assert (child["patch_size"], child["spacing"], child["num_epochs"]) == ([40] * 3, [2.0] * 3, 7)
    assert child["data_identifier"] != planned["data_identifier"]


def test_different_settings_get_different_folders():
    names = [scaled_name("2d", preset=p, epochs=e) for p in (None, "small", "tiny") for e in (None, 1, 10)]
    assert len(set(names)) == len(names) and names[0] == "2d"


def test_the_report_of_a_study_has_its_logs_probabilities_and_scans(finished_study):
    report = finished_study / "report"
    assert {"learning_curves", "precision_recall_by_epoch", "precision_recall", "overlays"} < {
        figure.stem for figure in (report / "figures").glob("*.pdf")
    }
    assert "scans were not found" not in (report / "report.html").read_text()
    entropy = pd.read_csv(report / "cases.csv").query("model != 'Ensemble'")["cross_entropy"]
    assert entropy.between(0, 0.2).all()
