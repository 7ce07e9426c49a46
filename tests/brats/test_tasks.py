"""Each BraTS task and public collection: its names, labels, patients and scoring rule."""

import json
import shutil

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

from nnunet_mmmsca.brats.phantoms import write_phantom

from downloads import SUFFIXES, write_as
from helpers import edit, rewrite, voxels
from results_folders import save, write_model
from tasks import TASKS, write_task


@pytest.fixture
def download(tmp_path):
    def write(name, count=2, to="download"):
        cases = [write_phantom(tmp_path / f"{to}.2021", f"BraTS2021_{n}", seed=n) for n in range(count)]
        return write_task(name, tmp_path / to, cases)

    return write


def splits_of(dataset):
    return json.loads((dataset / "splits_final.json").read_text())


@pytest.mark.parametrize("name", TASKS)
def test_a_download_converts_without_flags_and_its_dataset_scores_as_itself(convert, mmsca, download, tmp_path, name):
    (source, masks), task = download(name), TASKS[name]
    dataset = convert(source)
    assert "Ignoring" not in convert.log
    labels = json.loads((dataset / "dataset.json").read_text())["labels"]
    for case, mask in masks.items():
        converted = voxels(dataset / f"labelsTr/{case}.nii.gz")
        expected = {"GTV": (1,)}
        if task.regions != "GTV":
            core = (task.values[0], task.values[2], *([task.extra] if "CC" in task.regions else []))
            expected = {"whole tumor": (*core, task.values[1]), "tumor core": core, "enhancing tumor": task.values[2:]}
        for region, values in expected.items():
            assert np.array_equal(np.isin(converted, labels[region]), np.isin(mask, values))
    mmsca("evaluate", source, dataset / "labelsTr", "-o", tmp_path / "scores.csv")
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert set(scores["dice"]) == {1} and set(scores["rule"]) == {task.rule}
    assert " ".join(scores["region"].unique()) == task.regions


@pytest.mark.parametrize("name", [name for name, task in TASKS.items() if task.regions == "WT TC ET NCR ED"])
def test_a_mask_comes_back_in_its_downloads_labels(predict, download, name):
    source, masks = download(name, count=1)
    ((case, mask),) = masks.items()
    predicted = voxels(predict(source) / f"{case}.nii.gz")
    assert set(np.unique(predicted)) == set(np.unique(mask)) and (predicted == mask)[mask > 0].mean() > 0.7


def test_a_datalists_folds_are_kept(convert, download):
    source, masks = download("MONAI", count=4)
    assert [fold["val"] for fold in splits_of(convert(source))] == [list(masks)[1::2], list(masks)[::2]]


def test_years_that_share_their_names_are_asked_about_unless_something_tells(convert, predict, tmp_path):
    case = write_phantom(tmp_path / "children", "BraTS-PED-00001-000", seed=0)
    assert "--edition 2024-PED" in convert(case, fails=True)
    assert "2023-PED and 2024-PED" in predict(case, fails=True)
    adult, child = (voxels(predict(case, "--edition", y, to=y) / f"{case.name}.nii.gz") for y in ("2023", "2024"))
    assert adult.any() and np.array_equal(np.array([0, 2, 4, 1])[adult], child)
    assert "paediatric" in convert(case, "--edition", "2024-GLI", fails=True)
    named = shutil.copytree(case, tmp_path / "ASNR-MICCAI-BraTS2023-PED-Challenge-TrainingData" / case.name)
    assert json.loads((convert(named) / "sources.json").read_text())[case.name]["edition"] == "2023-PED"


def test_a_region_is_never_lost_in_silence(predict, mmsca, model, case, tmp_path):
    labels = {"background": 0, "edema": 1, "necrosis": 2, "enhancing": 3, "cavity": 4}
    edit(model / "dataset.json", lambda dataset: dataset.update(labels=labels, regions_class_order=None))
    checkpoint = torch.load(file := model / "fold_0/checkpoint_final.pth")
    for name, weight in checkpoint["network_weights"].items():
        if "seg_layers" in name:
            checkpoint["network_weights"][name] = weight.new_zeros(5, *weight.shape[1:])
            checkpoint["network_weights"][name][4] = weight.ndim == 1
    torch.save(checkpoint, file)
    assert "segments the cavity" in predict(case, fails=True)
    assert not voxels(predict(case, "--edition", 2021) / f"{case.name}.nii.gz").any()
    assert "cavity, so that is written as background" in mmsca.log
    metastasis = write_phantom(tmp_path / "metastases", "BraTS-MET-00001-000", seed=1)
    out = predict(metastasis, "--overlay", "--save_probabilities", to="met")
    row = pd.read_csv(out / "volumes.csv").iloc[0]
    assert voxels(out / f"{metastasis.name}.nii.gz").max() == 4 and row["labels"] == "2025-MET" and row["RC_ml"] > 0


def test_without_masks_the_message_names_what_was_passed_over(convert, tmp_path):
    write_as(tmp_path / "in", "P1/P1_{}.nii.gz", seed=0, suffixes=(*SUFFIXES, "drawn"))
    message = convert(tmp_path / "in", fails=True)
    assert "P1_drawn.nii.gz" in message and "CSV" in message


def test_the_organisers_workbook_joins_the_visits_of_2021(convert, tmp_path):
    for number in range(3):
        write_as(tmp_path / "2021", f"BraTS2021_0000{number}/BraTS2021_0000{number}_{{}}.nii.gz", seed=number)
    book = openpyxl.Workbook()
    book.active.append(["BraTS2023", "BraTS2021", "Site No (represents the originating institution)", "Local ID "])
    for number, name in enumerate(("00000-000", "00000-001", "00002-000")):
        book.active.append([f"BraTS-GLI-{name}", f"BraTS2021_0000{number}", 1, "new-not-previously-in-TCIA"])
    assert len(splits_of(convert(tmp_path / "2021"))) == 3
    book.save(tmp_path / "BraTS2023_2017_GLI_Mapping.xlsx")
    assert ["BraTS2021_00000", "BraTS2021_00001"] in [fold["val"] for fold in splits_of(convert(tmp_path / "2021"))]


def test_a_report_of_2021_without_the_workbook_says_that_its_folds_are_not_by_patient(mmsca, tmp_path):
    model = write_model(tmp_path, "A")
    mmsca("compare", model, "-o", tmp_path / "report", "--rule", 2026)
    report = (tmp_path / "report/report.md").read_text()
    assert "not by patient" in report.partition("##")[0] and "By the rule of BraTS 2026" in report


def test_a_rescaled_copy_in_another_collection_is_the_same_patient(convert, download):
    (first, _), (second, masks) = download("UPENN-GBM", 3), download("UCSF-PDGM", 1, to="other")
    for file in second.rglob("*.nii.gz"):
        rewrite(file, lambda image: image * 3 if image.max() > 4 else image)
    sources = json.loads((convert(first, second) / "sources.json").read_text())
    assert sources["UPENN-GBM-00001_11"]["patient"] in masks and len({s["patient"] for s in sources.values()}) == 3


@pytest.mark.parametrize(
    ("case", "flags", "dice", "absent"),
    [
        ("BraTS-GLI-00001-000", (), 0.5, 1),
        ("BraTS-GLI-00001-000", ("--rule", 2024), 1, 1),
        ("BraTS-GLI-00001-100", (), 1, 1),
        ("BraTS-MET-00001-000", ("--rule", 2025), 0.5, np.nan),
        ("BraTS-GoAT-00001", ("--rule", 2026), 1, np.nan),
    ],
)
def test_a_stray_voxel_and_an_absent_region_score_by_the_editions_rule(mmsca, tmp_path, case, flags, dice, absent):
    mask = np.zeros((30, 10, 10), np.uint8)
    mask[:6, :6, :6] = 2
    save(reference := tmp_path / f"reference/{case}-seg.nii.gz", mask)
    mask[-1, -1, -1] = 2
    save(prediction := tmp_path / f"prediction/{case}-seg.nii.gz", mask)
    assert "by the rule of BraTS" in mmsca("evaluate", reference, prediction, "-o", tmp_path / "scores.csv", *flags)
    scores = pd.read_csv(tmp_path / "scores.csv", index_col="region")
    np.testing.assert_equal([scores["lesion_dice"]["WT"], scores["dice"]["ET"]], [dice, absent])
