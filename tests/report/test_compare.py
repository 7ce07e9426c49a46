import json
import shutil

import numpy as np
import pandas as pd
import pytest

from nnunet_mmmsca.report.comparison import score_models
from nnunet_mmmsca.scoring.cross_validation import read_cross_validations

from helpers import architecture, edit, snapshot
from results_folders import CASES, mask, save, write_model

WORSE = mask(oedema=20, enhancing=10)
WORSE_DICE = {"WT": 2 * 40 / 110, "TC": 2 * 20 / 50, "ET": 2 * 10 / 30}


@pytest.fixture
def compare(mmsca, tmp_path):
    def call(*arguments, fails=False):
        output = mmsca("compare", *arguments, "-o", tmp_path / "report", fails=fails)
        if fails:
            assert not (tmp_path / "report" / "cases.csv").exists()
            return output
        assert output.strip() == str(tmp_path / "report" / "report.html")
        return pd.read_csv(tmp_path / "report" / "cases.csv"), (tmp_path / "report" / "report.md").read_text()

    return call


def mean_dice(cases):
    return cases[~cases["region"].isin(["NCR", "ED"])].groupby("region")["dice"].mean().to_dict()


def scores_of(*models, reference=None):
    """What cases.csv would hold, without the time that drawing takes."""
    return score_models(read_cross_validations(models, reference=reference), models[0].parent / "report").scores


def test_dice_per_case_fold_and_overall_with_the_paired_difference(compare, tmp_path):
    models = write_model(tmp_path, "nnUNetTrainer"), write_model(tmp_path, "MMSCATrainer", WORSE)
    splits = [{"train": CASES[2:], "val": CASES[:2]}, {"train": CASES[:2], "val": CASES[2:]}]
    next(tmp_path.rglob("gt_segmentations")).with_name("splits_final.json").write_text(json.dumps(splits))
    cases, report = compare(*models)
    assert len(cases) == 2 * 4 * 5
    assert cases.groupby("case")["fold"].first().tolist() == [0, 0, 1, 1]
    assert mean_dice(cases[cases["model"] == "MMSCATrainer"]) == pytest.approx(WORSE_DICE)
    assert "| nnUNetTrainer | 1.000 | 1.000 | 1.000 | 1.000 |" in report
    assert "| 1 | MMSCATrainer | 2 | 0.727 | 0.800 | 0.667 | 0.731 |" in report
    assert "is −26.87 points. There are too few patients" in report
    assert "| nnUNetTrainer | 1.00 | 1.33 |" in report  # TC and ET are too small to be lesions, and so tie.
    assert "| MMSCATrainer | 2.00 | 1.67 |" in report
    assert "synthetic" not in report and "short" not in report and "incomplete" not in report
    assert "leak" not in report


def test_folds_that_leak_a_patient_are_flagged(compare, tmp_path):
    scans = ["BraTS-GLI-00001-000", "BraTS-GLI-00001-001"]
    model = write_model(tmp_path, "nnUNetTrainer", folds={0: scans[:1]})
    splits = [{"train": scans[1:], "val": scans[:1]}]
    next(tmp_path.rglob("gt_segmentations")).with_name("splits_final.json").write_text(json.dumps(splits))
    assert f"validates on {scans[0]} and trains on {scans[1]}" in compare(model)[1]


@pytest.mark.parametrize(
    "labels",
    [
        {"background": 0, "edema": 1, "necrosis": 2, "enhancing tumor": 3},
        {"background": 0, "edema": 1, "non-enhancing tumor": 2, "enhancing tumour": 3},
        {"background": 0, "whole_tumor": [1, 2, 3], "tumor_core": [2, 3], "enhancing_tumor": 3},
    ],
)
def test_regions_are_found_under_any_usual_label_names(tmp_path, labels):
    cases = scores_of(write_model(tmp_path, "A", WORSE, labels=labels))
    assert mean_dice(cases) == pytest.approx(WORSE_DICE)


def test_classes_are_read_by_name_not_by_number(tmp_path):
    labels = {"background": 0, "NCR": 1, "ED": 2, "ET": 3}
    cases = scores_of(write_model(tmp_path, "A", WORSE, labels=labels))
    assert mean_dice(cases)["TC"] == pytest.approx(2 * 30 / 90)


def test_another_dataset_is_scored_by_its_own_labels_outside_the_ignored_ones(compare, tmp_path):
    labels = {"background": 0, "liver": 1, "lesion": 2, "ignore": 3}
    predicted = np.where(mask(oedema=20) == 3, 2, mask(oedema=20))
    cases, _ = compare(write_model(tmp_path, "A", predicted, labels=labels))
    assert mean_dice(cases) == pytest.approx({"liver": 2 / 3, "lesion": 1})


@pytest.mark.parametrize(("predicted", "dice"), [(0, 1), (1, 0)])
def test_a_case_without_enhancing_tumour_still_counts(tmp_path, predicted, dice):
    cases = scores_of(write_model(tmp_path, "A", mask(enhancing=predicted), reference=mask(enhancing=0)))
    assert cases[cases["region"] == "ET"]["dice"].tolist() == [dice] * 4


def test_moved_masks_are_asked_for_and_then_used(compare, tmp_path):
    model = write_model(tmp_path, "A", WORSE)
    moved = shutil.move(next(tmp_path.rglob("gt_segmentations")), tmp_path / "moved")
    assert "--reference" in compare(model, fails=True)
    assert mean_dice(scores_of(model, reference=moved)) == pytest.approx(WORSE_DICE)


def test_the_download_serves_as_the_reference_in_its_own_labels(compare, tmp_path):
    for case in CASES:
        save(
            tmp_path / "download" / ("HGG" if case < CASES[3] else "LGG") / case / f"{case}_seg.nii.gz",
            np.array([0, 2, 1, 4], np.uint8)[mask()],
        )
    cases, report = compare(write_model(tmp_path, "A", WORSE), "--reference", tmp_path / "download")
    assert mean_dice(cases) == pytest.approx(WORSE_DICE)
    assert all(row in report for row in ("| HGG | A | 3 |", "| LGG | A | 1 |", "| 2021 | A | 4 |"))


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
    assert "not an nnU-Net model" in compare(model / "fold_0", fails=True)
    assert f"does not exist. There are: {model}" in compare(model.with_name("Typo__a__b"), fails=True)
    assert f"not an nnU-Net model. There are: {model}" in compare(tmp_path, fails=True)
    (model / "fold_1/validation" / f"{CASES[3]}.nii.gz").unlink()
    assert f"{CASES[3]}.nii.gz is missing" in compare(model, fails=True)


def test_models_of_one_trainer_get_different_names(tmp_path):
    cases = scores_of(write_model(tmp_path / "old", "A"), write_model(tmp_path / "new", "A"))
    assert [name.split("/")[0] for name in cases["model"].unique()] == ["old", "new"]


def test_a_model_against_itself_shows_no_difference_and_a_worse_one_is_called_worse(compare, tmp_path):
    folds = {fold: [f"case{fold}{number}" for number in range(4)] for fold in (0, 1)}
    model = write_model(tmp_path, "A", folds=folds)
    _, report = compare(model, model, write_model(tmp_path, "B", WORSE, folds=folds))
    assert report.split("\n\n")[1].startswith("**A (2) is equivalent to A")
    assert "+0.00 (+0.00 to +0.00)" in report and "| A (2) | WT | +0.00 (+0.00 to +0.00) | 1.000 |" in report
    assert "**B is worse than A.**" in report and "widened to 97.5%" in report


def test_one_run_of_each_model_gives_no_verdict_however_large_the_gap(compare, tmp_path):
    folds = {0: [f"case{number}" for number in range(8)]}
    _, report = compare(write_model(tmp_path, "A", WORSE, folds=folds), write_model(tmp_path, "B", folds=folds))
    assert "**This run of B scored higher than A's.**" in report and "better" not in report and " to +" not in report


def test_a_schedule_that_is_shorter_by_design_is_not_called_unequal(compare, tmp_path):
    baseline, short = write_model(tmp_path, "A"), write_model(tmp_path, "B", epochs=250)
    assert "schedules are unequal" in compare(baseline, short)[1]
    for file in short.glob("*/debug.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"share_of_steps": "0.25"}))
    report = compare(baseline, short)[1]
    assert "schedules are unequal" not in report and "By design, B trains for 25%" in report


def test_a_resumed_log_replaces_the_epochs_that_were_trained_again(tmp_path):
    model = write_model(tmp_path, "A")

    def write_log(name, day, epochs, dice):
        lines = (
            "Epoch {}",
            "train_loss -0.5",
            f"Pseudo dice [np.float32({dice}), np.float32(nan)]",
            "Epoch time: 1800.0 s",
        )
        text = "".join(f"2027-{day} 10:00:0{epoch}.5: {line.format(epoch)} \n" for epoch in epochs for line in lines)
        (model / "fold_0" / f"training_log_2027_{name}.txt").write_text(text)

    write_log("9_30", "09-30", range(4), 0.25)
    write_log("10_1", "10-01", range(2, 3), 0.75)
    history = read_cross_validations([model], folds=[0])[0].history
    assert history[["epoch", "dice", "hours"]].to_numpy().tolist() == [[1, 0.25, 0.5], [2, 0.25, 1], [3, 0.75, 1.5]]


@pytest.mark.parametrize(
    ("change", "counted"), [({}, True), ({"network_class_name": "torch.nn.modules.module.warnings.warn"}, False)]
)
def test_size_comes_from_the_plans_unless_they_name_other_code(tmp_path, change, counted):
    model = write_model(tmp_path, "nnUNetTrainer")
    plans = json.loads((model / "plans.json").read_text())
    plans["configurations"]["3d_fullres"]["architecture"] = architecture(widths=(32, 64, 128, 256, 320, 320)) | change
    (model / "plans.json").write_text(json.dumps(plans))
    size = score_models(read_cross_validations([model]), tmp_path / "report").sizes["nnUNetTrainer"]
    assert size == (pytest.approx((31.2e6, 965e9), rel=0.01) if counted else None)


def test_a_cavity_has_a_column_but_no_part_in_the_mean(compare, tmp_path):
    labels = {"background": 0, "edema": 1, "necrosis": 2, "enhancing tumor": 3, "resection cavity": 4}
    models = [write_model(tmp_path, name, each, labels=labels) for name, each in (("A", mask()), ("B", WORSE))]
    for case in CASES:  # Of an edition that has no cavity.
        save(tmp_path / "download" / f"{case}_seg.nii.gz", np.array([0, 2, 1, 4], np.uint8)[mask()])
    _, report = compare(*models, "--reference", tmp_path / "download")
    assert "| B | 0.727 | 0.800 | 0.667 | 1.000 | 0.731 |" in report.replace(" ± 0.000", "")
    assert "(WT, TC, ET) is −26.87 points" in report


def test_patients_are_known_without_the_raw_dataset_and_skipped_cases_wherever_it_is(compare, tmp_path, monkeypatch):
    model = write_model(tmp_path, "A")
    edit(model / "dataset.json", lambda dataset: dataset.update(mmsca_patients=dict.fromkeys(CASES[:2], CASES[0])))
    assert "4 scans of 3 patients" in compare(model)[1]
    (raw := tmp_path / "elsewhere" / model.parent.name).mkdir(parents=True)
    (raw / "sources.json").write_text("{}")
    (raw / "conversion.json").write_text(json.dumps({"skipped": {"spoilt": "It is blank."}}))
    monkeypatch.setenv("nnUNet_raw", str(raw.parent))
    assert "skipped 1 bad cases: spoilt" in compare(model)[1]


def test_a_model_that_ignored_its_share_of_the_labels_is_refused(compare, tmp_path):
    model = write_model(tmp_path, "nnUNetTrainer")
    edit(model / "plans.json", lambda plans: plans["configurations"]["3d_fullres"].update(label_fraction=0.1))
    assert "trained on all the labels" in compare(model, fails=True)


def test_scores_outlast_a_report_of_other_models(tmp_path):
    first, second = write_model(tmp_path, "A"), write_model(tmp_path, "B", WORSE)
    scores_of(first), scores_of(second)
    before = snapshot(first.parent / "report")
    scores_of(first, second)
    assert before and snapshot(first.parent / "report") == before
