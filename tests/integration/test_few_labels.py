"""Label fractions, pre-training and adapting."""

import json
import os
import re
import shutil
import signal
import time

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunet_mmmsca.brats.patients import take_share
from nnunet_mmmsca.brats.phantoms import write_phantom
from nnunet_mmmsca.training.pretraining import Pretrainer

from downloads import reorient
from helpers import DATASET, FOLDERS, brief, rewrite, rows_of, run, snapshot, start, voxels
from preprocessed import CONFIGURATIONS

BRIEF = "3d_fullres_tiny_1epochs"


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture
def planned(study, monkeypatch):
    brief(study)
    for name in FOLDERS:
        monkeypatch.setenv(name, str(study / name))
    return study


def weights_in(file):
    return torch.load(file, weights_only=False)["network_weights"]


def likeness(one, other, key="encoder.stages.1.0.convs.0.conv.weight"):
    return torch.cosine_similarity(*(weights_in(file)[key].flatten() for file in (one, other)), dim=0)


@given(st.integers(3, 60), st.floats(0.01, 0.8), st.floats(0.01, 0.8))
def test_shares_are_nested_and_keep_a_patient_whole(patients, one, other):
    cases = [f"BraTS-GLI-{patient:05d}-00{scan}" for patient in range(patients) for scan in range(1 + patient % 2)]
    (small, rest), (large, _) = (take_share(cases, {}, share) for share in sorted((one, other)))
    assert set() < set(small) <= set(large) and sorted(small + rest) == cases
    assert not {case[:-4] for case in small} & {case[:-4] for case in rest}


@pytest.mark.slow
def test_a_study_draws_the_label_efficiency_with_and_without_pretraining(mmsca, study):
    brief(study)
    flags = ("-f", 0, "--epochs", 1, "-tr", "MMSCATrainer", "-device", "cpu", "--label-fraction", 0.25, 1, "--pretrain")
    mmsca("study", "--demo", "-o", study, *flags)
    rows = rows_of(study / "report", "Few labels")
    assert [row[1:3] for row in rows] == [[s, f] for f in ("25%", "100%") for s in ("from scratch", "pre-trained")]
    assert [[bool(cell) for cell in row[-2:]] for row in rows] == [[0, 1], [1, 1], [0, 0], [1, 0]]
    assert (study / "report/figures/label_efficiency.svg").exists()
    assert pd.read_csv(study / "report/cases.csv")["model"].unique()[1] == "MMSCATrainer (25% of labels, pre-trained)"
    results = study / "nnUNet_results" / DATASET
    (pretrained,) = results.glob("Pretrainer*/fold_0/checkpoint_final.pth")
    scratch, tuned = (next(results.glob(f"*_labels0.25{end}/fold_0")) for end in ("", "_pretrained"))
    assert "3 training cases remain" in next(tuned.glob("training_log*")).read_text()
    assert likeness(pretrained, tuned / pretrained.name) > 0.9 > 0.3 > likeness(pretrained, scratch / pretrained.name)


@pytest.mark.parametrize("configuration", CONFIGURATIONS)
def test_pretraining_lowers_its_loss_and_reads_no_label_and_no_validation_case(make_trainer, configuration):
    trainer = make_trainer(Pretrainer, configuration, pretrains="MMSCATrainer", num_iterations_per_epoch=10, seed=0)
    step, seen = trainer.train_step, set()
    trainer.train_step = lambda batch: seen.update(batch["keys"]) or step(batch | {"target": None})
    trainer.run_training()
    losses = trainer.logger.get_checkpoint()["train_losses"]
    assert losses[-1] < losses[0] and seen == set(trainer.do_split()[0])
    assert not any(map(trainer.stock_loaders()[0].get_do_oversample, range(trainer.batch_size)))


@pytest.mark.slow
def test_self_training_converts_predicted_masks_beside_the_labelled_cases(mmsca, finished_study, tmp_path, monkeypatch):
    model = next(finished_study.glob("nnUNet_results/*/MMSCATrainer__*"))
    write_phantom(tmp_path / "labelled", "BraTS2021_00100", seed=100)
    next(write_phantom(scans := tmp_path / "new", "BraTS2021_00101", seed=101).glob("*_seg.nii.gz")).unlink()
    mmsca("predict", scans, "-m", model, "-o", scans / "labelsTr", "-device", "cpu")
    monkeypatch.setenv("nnUNet_raw", str(tmp_path / "raw"))
    mmsca("convert", tmp_path / "labelled", scans, "-d", 2, "--skip-bad")
    predicted = voxels(scans / "labelsTr/BraTS2021_00101.nii.gz")
    converted = voxels(next(tmp_path.glob("raw/*/labelsTr/BraTS2021_00101.nii.gz")))
    assert np.sum(converted == 3) == np.sum(predicted == 4) > 0 and np.sum(converted == 1) == np.sum(predicted == 2)


@pytest.mark.slow
def test_nnunet_trains_from_weights_that_saw_no_patient_of_the_dataset(mmsca, planned, tmp_path):
    for number, seed in enumerate((3, 100, 101)):  # The first is one of the dataset's under another name.
        next(write_phantom(tmp_path / "new", f"BraTS2021_0000{number}", seed=seed).glob("*_seg.nii.gz")).unlink()
    arguments = ("pretrain", tmp_path / "new", "-d", 1, "-c", BRIEF, "-o", weights := tmp_path / "out/pre.pth")
    mmsca(*arguments, "-device", "cpu", "-tr", "MMSCATrainer_robust")
    assert re.search(r"Leaving out 1 cases.*BraTS2021_00000", mmsca.log) and "on 2 cases" in mmsca.log
    assert "self-training" in mmsca.log
    assert list(weights.parent.iterdir()) == [weights] and "would be overwritten" in mmsca(*arguments, fails=True)
    flags = ("-tr", "MMSCATrainer_robust", "-device", "cpu", "-pretrained_weights", weights)
    run("nnUNetv2_train", 1, BRIEF, 0, *flags, root=planned)
    assert likeness(weights, next(planned.glob("nnUNet_results/*/*_robust*/fold_0/checkpoint_final.pth"))) > 0.9


@pytest.mark.slow
def test_the_datasets_own_scans_pretrain_only_one_fold(mmsca, planned, tmp_path):
    arguments = ("pretrain", planned / "phantoms", "-d", 1, "-c", BRIEF, "-o", tmp_path / "pre.pth", "-device", "cpu")
    assert "must not see them" in mmsca(*arguments, fails=True)
    assert "Folds are 0 to 4" in mmsca(*arguments, "-f", 5, fails=True)
    assert "can be pre-trained" in mmsca(*arguments, "-tr", "SegNetTrainer", fails=True)
    mmsca(*arguments, "-f", 1, "-tr", "StockTrainer")
    split = json.loads((planned / "nnUNet_raw" / DATASET / "splits_final.json").read_text())[1]
    assert ", ".join(split["val"]) in mmsca.log and "on 12 cases" in mmsca.log


def test_another_visit_of_a_patient_that_a_table_named_is_not_pretrained_on(mmsca, planned, tmp_path):
    for name, seed in (("first", 100), ("second", 101)):
        files = sorted(write_phantom(tmp_path / name, f"BraTS2021_{seed:05d}", seed=seed).iterdir())
        row = ",".join([name, "P7", *map(str, files)])
        (tmp_path / f"{name}.csv").write_text(f"case,patient,flair,seg,t1,t1ce,t2\n{row}\n")
    mmsca("convert", tmp_path / "first.csv", "-d", 2, "--edition", 2021)
    shutil.rmtree(planned / "nnUNet_raw" / DATASET)
    (planned / "nnUNet_raw/Dataset002_BraTS").rename(planned / "nnUNet_raw" / DATASET)
    arguments = ("pretrain", tmp_path / "second.csv", "-d", 1, "-c", BRIEF, "-o", tmp_path / "pre.pth")
    assert "must not see them" in mmsca(*arguments, fails=True)


def new_site(folder, seeds):
    """Stored RAS with 2023's labels. Its T1ce and T2 have changed places, as no trained model expects."""
    for seed in seeds:
        case = write_phantom(folder, f"BraTS-SSA-{seed:05d}-000", seed=seed)
        one, other = (next(case.glob(f"*-{suffix}.nii.gz")) for suffix in ("t1c", "t2w"))
        first, second = voxels(one), voxels(other)
        rewrite(one, lambda _, new=second: new)
        rewrite(other, lambda _, new=first: new)
        for path in case.iterdir():
            reorient(path, "RAS")
    return folder


def test_adapting_nnunets_own_model_to_a_new_site_improves_its_other_cases(mmsca, finished_study, tmp_path):
    model = next((finished_study / "nnUNet_results" / DATASET).glob("StockTrainer*"))
    few, others, before = (
        new_site(tmp_path / "few", (100, 101)),
        new_site(tmp_path / "rest", (102, 103)),
        snapshot(model),
    )
    arguments = ("adapt", few, "-m", model, "-o", adapted := tmp_path / "adapted", "-device", "cpu")
    mmsca(*arguments)
    dice = []
    for each in (model, adapted):
        mmsca("predict", others, "-m", each, "-o", masks := tmp_path / f"{each.name} masks", "--disable_tta")
        mmsca("evaluate", others, masks, "-o", masks / "scores.csv")
        dice.append(pd.read_csv(masks / "scores.csv").query("region in ['WT', 'TC', 'ET']")["dice"].mean())
    assert dice[1] > max(0.6, dice[0]) and snapshot(model) == before
    assert likeness(*(each / "fold_0/checkpoint_final.pth" for each in (model, adapted))) > 0.9
    assert not list(tmp_path.glob("*.unfinished")) and "would be overwritten" in mmsca(*arguments, fails=True)


def test_bad_cases_are_named_before_any_adapting(mmsca, finished_study, tmp_path):
    model = next((finished_study / "nnUNet_results" / DATASET).glob("MMSCATrainer*"))
    arguments = ("adapt", few := new_site(tmp_path / "few", (100, 101)), "-m", model, "-o", tmp_path / "out/adapted")
    rewrite(next(few.glob("*/*101*-t2f.nii.gz")), np.zeros_like)
    assert "101-000-t2f.nii.gz is blank" in mmsca(*arguments, fails=True)
    assert "at least 1" in mmsca(*arguments, "--epochs", 0, fails=True)
    for mask in few.glob("*/*-seg.nii.gz"):
        mask.unlink()
    assert "no case with a mask" in mmsca(*arguments, fails=True)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.slow
def test_an_adaptation_that_was_killed_continues_but_not_with_other_cases(mmsca, finished_study, tmp_path):
    model = next((finished_study / "nnUNet_results" / DATASET).glob("MMSCATrainer*"))
    few, adapted = new_site(tmp_path / "few", (100,)), tmp_path / "adapted"
    arguments = ("-m", model, "-o", adapted, "--epochs", 2, "-device", "cpu")
    with start("mmsca", "adapt", few, *arguments) as process:
        while not list(tmp_path.glob("adapted.unfinished/nnUNet_results/*/*/fold_0/checkpoint_best.pth")):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
    assert "other cases or settings" in mmsca("adapt", new_site(tmp_path / "other", (101,)), *arguments, fails=True)
    mmsca("adapt", few, *arguments)
    assert sum("Epoch 0" in log.read_text() for log in adapted.glob("fold_0/training_log*")) == 1
    assert (adapted / "fold_0/checkpoint_final.pth").exists()


@pytest.mark.slow
def test_the_benchmark_of_adapting_scores_only_unseen_patients(mmsca, study, tmp_path):
    model = next((study / "nnUNet_results" / DATASET).glob("MMSCATrainer*"))
    plans = json.loads((model / "plans.json").read_text())
    plans["configurations"]["3d_fullres_tiny_2epochs"]["num_iterations_per_epoch"] = 2
    (model / "plans.json").write_text(json.dumps(plans))
    shutil.copytree(next((study / "phantoms").iterdir()), new_site(tmp_path / "site", (100, 101, 102)) / "old")
    table = mmsca("bench", "adapt", tmp_path / "site", "-m", model, "--patients", 1, "-device", "cpu")
    draw, cases, unadapted, alone, adapted = map(float, table.splitlines()[-1].split("|")[1:6])
    assert (draw, cases) == (1, 2) and alone < min(unadapted, adapted)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--label-fraction", 10], "at most 1"),
        (["--label-fraction", 0.5, "-tr", "nnUNetTrainer"], "use StockTrainer"),
        (["--pretrain", "-tr", "SegNetTrainer"], "can be pre-trained"),
        (["--pretrain", "--grid"], "A grid goes with neither"),
    ],
)
def test_what_cannot_be_done_is_refused_before_training(mmsca, study, flags, cause):
    assert cause in mmsca("study", "--demo", "-o", study, *flags, fails=True)
