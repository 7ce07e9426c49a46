"""A study of a user's own dataset, plans, splits and trainers, in nnU-Net's own folders."""

import json
import re

import nibabel
import numpy as np
import pandas as pd
import pytest

from nnunet_mmmsca.brats.phantoms import make_phantom
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.study import run_study

from helpers import FOLDERS, edit, examples_in, run, snapshot, voxels

pytestmark = pytest.mark.slow

NAME, CASES = "Dataset502_Liver", [f"liver_{number}" for number in range(6)]
SPLITS = [{"train": CASES[2:], "val": CASES[:2]}, {"train": CASES[:4], "val": CASES[4:]}]
LABELS = {"background": 0, "liver": 1, "lesion": 2}


def write_ct_and_pet(raw):
    for folder in ("imagesTr", "labelsTr"):
        (raw / folder).mkdir(parents=True)
    for seed, case in enumerate(CASES):
        images, tissues = make_phantom(seed, (16, 16, 16))
        files = {
            f"imagesTr/{case}_0000": images[1] - 1000,
            f"imagesTr/{case}_0001": images[3].astype(np.float32) / 100,
            f"labelsTr/{case}": tissues.clip(max=2),
        }
        for name, array in files.items():
            nibabel.save(nibabel.Nifti1Image(array, np.diag([4, 4, 4, 1])), raw / f"{name}.nii.gz")
    described = {"channel_names": {"0": "CT", "1": "PET"}, "labels": LABELS, "numTraining": 6, "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(json.dumps(described))


@pytest.fixture
def root(tmp_path, monkeypatch):
    write_ct_and_pet(tmp_path / "nnUNet_raw" / NAME)
    for name in FOLDERS:
        monkeypatch.setenv(name, str(tmp_path / name))
    return tmp_path


def narrow(plans):
    options = plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"]
    options["features_per_stage"] = [8] * options["n_stages"]


def test_only_the_missing_runs_are_trained_and_nothing_of_the_users_changes(mmsca, root, monkeypatch):
    preprocessed, results = root / "nnUNet_preprocessed" / NAME, root / "nnUNet_results" / NAME
    run(
        "nnUNetv2_plan_and_preprocess",
        "-d",
        502,
        "-c",
        "3d_fullres",
        "-np",
        1,
        "-npfp",
        1,
        root=root,
        nnUNet_n_proc_DA="1",
    )
    edit(plans := preprocessed / "nnUNetPlans.json", narrow)
    (preprocessed / "splits_final.json").write_text(json.dumps(SPLITS))
    run("nnUNetv2_train", 502, "3d_fullres", 0, "-tr", "nnUNetTrainer_1epoch", "-device", "cpu", root=root)
    (file := root / "my_trainers.py").write_text(examples_in("own-trainer.md")[2] + "\n    share_of_steps = 0.1\n")
    before, planned = snapshot(root), json.loads(plans.read_text())
    monkeypatch.setenv("nnUNet_tensorboard_enabled", "1")

    study = ("study", "-d", 502, "-o", root / "study", "--epochs", 1, "-tr", "StockTrainer", f"{file}:ShiftTrainer")
    mmsca(*study, "--names", "nnU-Net", "Shifted")
    assert "3 of 4 runs to do" in mmsca.log and "Shifted against nnU-Net" in mmsca.log
    assert {path for path in before if snapshot(root).get(path) != before[path]} == {plans}
    now = json.loads(plans.read_text())
    assert (
        now | {"configurations": {name: now["configurations"][name] for name in planned["configurations"]}} == planned
    )
    assert "Runs: 4 finished." in mmsca("status", root / "study")
    assert len(list(results.glob("*/fold_*/tensorboard/events.*"))) == 3
    report = (root / "study/report/report.md").read_text()
    assert "liver" in report and "mirroring, IntensityShift" in report and "SGD (initial learning rate 0.01" in report
    assert not re.search(r"necro|\b(ET|WT|TC)\b|enhancing|tumour", report, re.IGNORECASE)

    (model,), scans = results.glob("Stock*"), root / "nnUNet_raw" / NAME / "imagesTr"
    mmsca("predict", scans, "-m", model, "-f", 0, "-o", masks := root / "masks", "--tiles", "--overlay")
    assert np.array_equal(mask := voxels(masks / "liver_0.nii.gz"), voxels(model / "fold_0/validation/liver_0.nii.gz"))
    assert pd.read_csv(masks / "volumes.csv")["lesion_ml"][0] == pytest.approx((mask == 2).sum() * 0.064)
    assert "lesion" in mmsca("evaluate", scans.with_name("labelsTr"), masks, "-o", root / "scores.csv")
    assert "too few to learn from" in mmsca("postprocess", model)

    (preprocessed / "splits_final.json").write_text(json.dumps(SPLITS[::-1]))
    assert "has changed since" in mmsca(*study[:4], root / "other", *study[5:], fails=True)


def test_a_raw_dataset_is_planned_split_and_preprocessed_and_the_manuals_network_and_loss_train(mmsca, root):
    assert "give -d 502" in mmsca("study", root / "nnUNet_raw" / NAME, "-o", root / "copy", fails=True)
    assert "keeps its own labels" in mmsca("study", "-d", 502, "-o", root / "study", "--skip-bad", fails=True)
    (file := root / "more_trainers.py").write_text("\n".join(examples_in("own-trainer.md")))
    trainers = [f"{file}:PenaltyTrainer", f"{file}:SegResNetTrainer"]
    results = run_study(502, str(root / "study"), StudyOptions(trainers=trainers, preset="tiny", epochs=1, folds=[0]))
    assert (
        list(results.summary.index) == ["PenaltyTrainer", "SegResNetTrainer"] and results.summary["Mean"].notna().all()
    )
    assert "used SegResNet" in (report := results.path.read_text()) and "loss was WithLogitPenalty" in report


def test_doctor_passes_a_good_trainer_and_says_what_is_wrong_with_another(mmsca, tmp_path):
    source = examples_in("own-trainer.md")[0] + "class Forgetful(SegResNetTrainer):\n    deep_supervision = True\n"
    (file := tmp_path / "doctored.py").write_text(source)
    assert "loads and predicts" in mmsca("doctor", "-tr", f"{file}:SegResNetTrainer")
    assert "set deep_supervision = False" in mmsca("doctor", "-tr", f"{file}:Forgetful", fails=True)
    assert "nnUNet_extTrainer" in mmsca("study", "--demo", "-o", tmp_path / "out", "-tr", "Typo", fails=True)
