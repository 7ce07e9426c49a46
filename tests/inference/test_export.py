"""Models that leave this machine or come from another, and outputs that are ready to hand on."""

import json
import runpy
import shutil
import sys
import zipfile

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import pdist

from nnunet_mmmsca import Segmenter
from nnunet_mmmsca.brats.phantoms import write_phantom
from nnunet_mmmsca.scoring.lesions import measure_lesions

from downloads import SUFFIXES, as_nnunet
from helpers import DATASET, ROOT, edit, run, voxels

CASE = "BraTS2021_00100"


def change_checkpoint(model, **entries):
    torch.save(torch.load(file := model / "fold_0/checkpoint_final.pth") | entries, file)


def test_an_export_holds_nothing_private_and_predicts_the_same(mmsca, predict, model, case, tmp_path):
    edit(
        model / "dataset.json", lambda dataset: dataset.update(mmsca_patients={"Jane_1": "Jane_0"}, description="Ours")
    )
    change_checkpoint(model, optimizer_state={"Jane": torch.ones(9)}, logging={"host": str(tmp_path)})
    summary = {
        "mean": {"(2, 3)": {"Dice": 0.75}},
        "metric_per_case": [{"prediction_file": f"{tmp_path}/Jane_1.nii.gz"}],
    }
    (model / "fold_0/validation").mkdir()
    (model / "fold_0/validation/summary.json").write_text(json.dumps(summary))
    mmsca("export", model, "-o", file := tmp_path / "shared.zip")
    assert b"Jane" not in file.read_bytes() and bytes(tmp_path) not in file.read_bytes()
    card = zipfile.Path(file, f"{DATASET}/{model.name}/MODEL_CARD.md").read_text()
    assert "| 0 | tumor core | 1 | 0.750 |" in card and "Ours" in card
    masks = [voxels(predict(case, models=[each], to=each.suffix or "out") / f"{CASE}.nii.gz") for each in (model, file)]
    assert masks[0].any() and np.array_equal(*masks)
    assert "does not exist yet" in mmsca("export", model, "-o", file, fails=True)
    run("nnUNetv2_install_pretrained_model_from_zip", file, root=tmp_path)
    assert Segmenter(tmp_path / "nnUNet_results" / DATASET / model.name).digest == Segmenter(file).digest


@pytest.mark.slow
def test_the_onnx_graph_and_its_example_give_our_mask(mmsca, model, case, tmp_path, monkeypatch):
    shutil.copytree(model / "fold_0", model / "fold_1")
    mmsca("export", model, "-o", file := tmp_path / "shared.zip", "--onnx")
    assert bytes(ROOT) not in file.read_bytes() and b"site-packages" not in file.read_bytes()
    graph = zipfile.ZipFile(file).extract(f"{DATASET}/{model.name}/model.onnx", tmp_path)
    scans = [str(case / f"{CASE}_{suffix}.nii.gz") for suffix in SUFFIXES]
    monkeypatch.setattr(sys, "argv", ["", graph, str(tmp_path / "mask.nii.gz"), *scans])
    runpy.run_path(str(ROOT / "docs/examples/predict_onnx.py"))
    monkeypatch.setenv("MMSCA_BFLOAT16", "0")
    ours, theirs = Segmenter(model, exhaustive=True)(case, edition="2023"), nibabel.load(tmp_path / "mask.nii.gz")
    assert np.allclose(ours.affine, theirs.affine) and ours.get_fdata().any()
    assert (ours.get_fdata() != theirs.get_fdata()).sum() <= 2


def test_a_trainer_that_is_not_installed_is_replaced_only_if_the_weights_fit(mmsca, predict, copy_model, model, case):
    expected = voxels(predict(case, models=[stock := copy_model("StockTrainer")]) / f"{CASE}.nii.gz")
    for each in (stock, model):
        change_checkpoint(each, trainer_name="nnUNetTrainerWandb250")
    assert np.array_equal(voxels(predict(case, models=[stock], to="other") / f"{CASE}.nii.gz"), expected)
    assert "nnUNetTrainerWandb250 is not installed" in mmsca.log
    assert "nnUNet_extTrainer" in predict(case, fails=True)


def test_a_model_of_version_1_is_named_as_such(predict, case, tmp_path):
    (old := tmp_path / "old/nnUNetTrainerV2__nnUNetPlansv2.1").mkdir(parents=True)
    (old / "plans.pkl").touch()
    for model in (old, shutil.make_archive(tmp_path / "old", "zip", old.parent)):
        assert "nnU-Net v1" in predict(case, models=[model], fails=True)


def test_a_model_of_nnunet_2_9_is_named_as_such(predict, model, case, tmp_path):
    newer = shutil.copytree(model, tmp_path / model.name)
    for file in list(newer.glob("fold_*/*.pth")):
        file.rename(file.with_suffix(".safetensors"))
    assert "nnU-Net 2.9" in predict(case, models=[newer], fails=True)


def test_a_submission_holds_this_runs_masks_and_nothing_else(predict, case, tmp_path):
    predict(write_phantom(tmp_path / "earlier", "BraTS2021_00007", seed=7))
    out = predict(case, "--overlay", "--submission", file := tmp_path / "out/submission.zip")
    with zipfile.ZipFile(file) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == {
            f"{CASE}.nii.gz": (out / f"{CASE}.nii.gz").read_bytes()
        }
    row = pd.read_csv(out / "volumes.csv").iloc[-1]
    assert row["lesions"] >= 1 and 0.9 * row["WT_ml"] < row["largest_ml"] <= row["WT_ml"]
    twins = [write_phantom(tmp_path / "two", f"BraTS-{task}-00001-000", seed=1) for task in ("GLI", "SSA")]
    assert "one task at a time" in predict(*twins, "--submission", file, fails=True)


@given(st.integers(0, 1000), st.sampled_from([1, 6]))
def test_the_largest_lesions_diameter_is_that_of_its_farthest_voxels(seed, depth):
    mask, spacing = np.random.default_rng(seed).random((7, 8, depth)) < 0.25, (0.5, 1.0, 3.0)
    numbers, count = ndimage.label(mask, np.ones((3, 3, 3)))
    sizes = np.bincount(numbers[mask])
    diameters = [
        pdist(np.argwhere(numbers == n) * spacing).max(initial=0) for n in np.flatnonzero(sizes == sizes.max())
    ]
    found, volume, diameter = measure_lesions(mask, spacing)
    assert (found, volume) == (count, pytest.approx(sizes.max() * 0.0015)) and np.isclose(diameter, diameters).any()


def test_a_model_of_other_labels_takes_nnunets_names_and_keeps_its_own_values(predict, mmsca, model, case, tmp_path):
    expected = np.array([0, 9, 5, 0, 7])[voxels(predict(case, to="brats") / f"{CASE}.nii.gz")]
    own = {
        "labels": {"background": 0, "organ": [5, 7, 9], "inner": [7, 9], "centre": 7},
        "regions_class_order": [5, 9, 7],
    }
    edit(model / "dataset.json", lambda d: d.update(own, channel_names=dict(zip("0123", "abcd", strict=True))))
    out = predict(as_nnunet(case, tmp_path / "scans", name="P1"), "--overlay", "--save_probabilities")
    assert set(np.unique(expected)) == {0, 5, 7, 9} and np.array_equal(voxels(out / "P1.nii.gz"), expected)
    assert pd.read_csv(out / "volumes.csv")["centre_ml"][0] == pytest.approx((expected == 7).sum() * 0.216)
    assert "centre" in mmsca("evaluate", out, out, "-o", tmp_path / "scores.csv")
    assert "Leave --edition out" in predict(tmp_path / "scans", "--edition", 2021, fails=True)
