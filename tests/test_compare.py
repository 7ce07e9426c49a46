import shutil

import numpy as np
import pandas as pd
import pytest
from results_folders import CASES, REGION_LABELS, mask, save, write_model

from nnunet_mmmsca.evaluation.paired import paired_difference

WORSE = mask(oedema=20, enhancing=10)
WORSE_DICE = {"WT": 2 * 40 / 110, "TC": 2 * 20 / 50, "ET": 2 * 10 / 30}


@pytest.fixture
def compare(mmsca, tmp_path):
    def call(*arguments, fails=False):
        output = mmsca("compare", *arguments, "-o", tmp_path / "report", fails=fails)
        if fails:
            assert not (tmp_path / "report").exists()
            return output
        assert output.strip() == str(tmp_path / "report" / "report.html")
        return pd.read_csv(tmp_path / "report" / "cases.csv"), (tmp_path / "report" / "report.md").read_text()

    return call


def mean_dice(cases):
    return cases.groupby("region")["dice"].mean().to_dict()


def test_dice_per_case_fold_and_overall_with_the_paired_difference(compare, tmp_path):
    cases, report = compare(write_model(tmp_path, "nnUNetTrainer"), write_model(tmp_path, "MMSCATrainer", WORSE))
    assert len(cases) == 2 * 4 * 3
    assert cases.groupby("case")["fold"].first().tolist() == [0, 0, 1, 1]
    assert mean_dice(cases[cases["model"] == "MMSCATrainer"]) == pytest.approx(WORSE_DICE)
    assert "| nnUNetTrainer | 1.000 | 1.000 | 1.000 | 1.000 |" in report
    assert "| 1 | MMSCATrainer | 2 | 0.727 | 0.800 | 0.667 | 0.731 |" in report
    assert "-26.9 (-26.9 to -26.9)" in report
    assert "synthetic" not in report and "short" not in report


@pytest.mark.parametrize(
    "labels",
    [
        {"background": 0, "edema": 1, "necrosis": 2, "enhancing tumor": 3},
        {"background": 0, "edema": 1, "non-enhancing tumor": 2, "enhancing tumour": 3},
        {"background": 0, "whole_tumor": [1, 2, 3], "tumor_core": [2, 3], "enhancing_tumor": 3},
    ],
)
def test_regions_are_found_under_any_usual_label_names(compare, tmp_path, labels):
    cases, _ = compare(write_model(tmp_path, "A", WORSE, labels=labels))
    assert mean_dice(cases) == pytest.approx(WORSE_DICE)


def test_classes_are_read_by_name_not_by_number(compare, tmp_path):
    labels = {"background": 0, "NCR": 1, "ED": 2, "ET": 3}
    cases, _ = compare(write_model(tmp_path, "A", WORSE, labels=labels))
    assert mean_dice(cases)["TC"] == pytest.approx(2 * 30 / 90)


def test_another_dataset_is_scored_by_its_own_labels_outside_the_ignored_ones(compare, tmp_path):
    labels = {"background": 0, "liver": 1, "lesion": 2, "ignore": 3}
    predicted = np.where(mask(oedema=20) == 3, 2, mask(oedema=20))
    cases, _ = compare(write_model(tmp_path, "A", predicted, labels=labels))
    assert mean_dice(cases) == pytest.approx({"liver": 2 / 3, "lesion": 1})


@pytest.mark.parametrize(("predicted", "dice"), [(0, 1), (1, 0)])
def test_a_case_without_enhancing_tumour_still_counts(compare, tmp_path, predicted, dice):
    cases, _ = compare(write_model(tmp_path, "A", mask(enhancing=predicted), reference=mask(enhancing=0)))
    assert cases[cases["region"] == "ET"]["dice"].tolist() == [dice] * 4


def test_moved_masks_are_asked_for_and_then_used(compare, tmp_path):
    model = write_model(tmp_path, "A", WORSE)
    moved = shutil.move(next(tmp_path.rglob("gt_segmentations")), tmp_path / "moved")
    assert "--reference" in compare(model, fails=True)
    assert mean_dice(compare(model, "--reference", moved)[0]) == pytest.approx(WORSE_DICE)


def test_the_download_serves_as_the_reference_in_its_own_labels(compare, tmp_path):
    for case in CASES:
        save(tmp_path / "download" / case / f"{case}_seg.nii.gz", np.array([0, 2, 1, 4], np.uint8)[mask()])
    cases, _ = compare(write_model(tmp_path, "A", WORSE), "--reference", tmp_path / "download")
    assert mean_dice(cases) == pytest.approx(WORSE_DICE)


def test_a_reference_with_necrosis_and_oedema_swapped_is_refused(compare, tmp_path):
    for case in CASES:
        save(tmp_path / "other" / f"{case}.nii.gz", np.array([0, 2, 1, 3], np.uint8)[mask()])
    message = compare(write_model(tmp_path, "A"), "--reference", tmp_path / "other", fails=True)
    assert "its TC has 60 voxels, not 30" in message


def test_different_splits_are_refused(compare, tmp_path):
    other = write_model(tmp_path, "B", folds={0: CASES[::2], 1: CASES[1::2]})
    assert "different splits" in compare(write_model(tmp_path, "A"), other, fails=True)


def test_unfinished_folds_and_unequal_schedules_are_flagged(compare, tmp_path):
    cases, report = compare(write_model(tmp_path, "A"), write_model(tmp_path, "B", folds={0: CASES[:2]}, epochs=5))
    assert set(cases["fold"]) == {0}
    assert "leaves out folds 1, 2, 3, 4" in report and "unequal, from 1,250 to 250,000" in report


def test_a_missing_prediction_or_wrong_folder_is_named(compare, tmp_path):
    model = write_model(tmp_path, "A")
    assert "not an nnU-Net results folder" in compare(model / "fold_0", fails=True)
    (model / "fold_1/validation" / f"{CASES[3]}.nii.gz").unlink()
    assert f"{CASES[3]}.nii.gz is missing" in compare(model, fails=True)


def test_models_of_one_trainer_get_different_names(compare, tmp_path):
    cases, _ = compare(write_model(tmp_path / "old", "A"), write_model(tmp_path / "new", "A", labels=REGION_LABELS))
    assert [name.split("/")[0] for name in cases["model"].unique()] == ["old", "new"]


def test_users_text_stays_text(compare, tmp_path):
    cases, report = compare(write_model(tmp_path, "<i>A", folds={0: ["<b>x", "=1+1", "a|b&c"]}))
    page = (tmp_path / "report" / "report.html").read_text()
    assert "&lt;b&gt;x" in page and "<b>x" not in page and "<i>A" not in page
    assert r"| \<b\>x |" in report and r"| a\|b\&c |" in report
    assert set(cases["case"]) == {"<b>x", "'=1+1", "a|b&c"}


def test_a_patients_second_scan_does_not_narrow_the_interval():
    differences = pd.Series(np.random.default_rng(0).normal(0.02, 0.05, 40))
    patients = pd.Series(range(40))
    once = paired_difference(differences, patients)
    twice = paired_difference(*(pd.concat([each] * 2, ignore_index=True) for each in (differences, patients)))
    assert vars(twice) == pytest.approx(vars(once))
    assert once.high - once.low == pytest.approx(2 * 1.96 * differences.sem(), rel=0.1)
