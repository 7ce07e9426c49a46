"""A scan is brought to a background of zeros, and refused if it has its skull or is misaligned."""

import json
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch

from nnunet_mmmsca import Segmenter
from nnunet_mmmsca.brats.checks import PREPARATION_GUIDE
from nnunet_mmmsca.brats.phantoms import write_phantom
from nnunet_mmmsca.errors import MMSCAError

from downloads import SUFFIXES, write_as
from helpers import ROOT, rewrite, voxels
from unprepared import BACKGROUNDS, depth_from, moved, with_skull

CASE, OTHER, VOXEL_MM = "BraTS2021_00100", "BraTS2021_00101", 3


def file(case, suffix):
    return case / f"{case.name}_{suffix}.nii.gz"


@pytest.fixture
def fine(tmp_path):
    """A small brain, so that a skull does not show by its volume alone."""
    case = write_phantom(tmp_path / "fine", CASE, seed=100, shape=(66, 66, 44))
    for path in case.iterdir():
        rewrite(path, lambda array: np.pad(array, 5), affine=np.diag([-VOXEL_MM, -VOXEL_MM, VOXEL_MM, 1]))
    return case


@pytest.mark.parametrize("changed", [SUFFIXES[3:], SUFFIXES], ids=["one", "all"])
@pytest.mark.parametrize("background", BACKGROUNDS)
def test_a_constant_or_faint_background_gives_the_clean_scans_mask(model, case, background, changed):
    segmenter, change = Segmenter(model, mirror=False, tiles=True), BACKGROUNDS[background]
    images = {suffix: nibabel.load(file(case, suffix)) for suffix in SUFFIXES}

    def mask(change):
        arrays = {suffix: change(np.asarray(images[suffix].dataobj)) for suffix in changed}
        return np.asarray(
            segmenter(**images | {s: nibabel.Nifti1Image(a, images[s].affine) for s, a in arrays.items()}).dataobj
        )

    clean = mask(lambda image: change(image) * (image != 0) if background == "splines" else image)  # They also blur.
    assert (mask(change) != clean).sum() < 0.01 * np.count_nonzero(clean)


def test_conversion_writes_such_a_background_as_zeros(convert, case):
    clean = voxels(file(case, "t2"))
    rewrite(file(case, "t2"), BACKGROUNDS["plus 1"])
    assert np.array_equal(voxels(convert(case) / f"imagesTr/{CASE}_0002.nii.gz"), clean)


def add_skull(suffixes, **layers):
    def change(case):
        depth = depth_from(voxels(file(case, "t1")), voxel_mm=VOXEL_MM)
        for suffix in suffixes:
            rewrite(file(case, suffix), lambda image: with_skull(image, depth, **layers))

    return change


def turn_t1ce(case):
    rewrite(file(case, "t1ce"), lambda image: moved(image, voxel_mm=VOXEL_MM, degrees=12, mm=6))  # It is smooth.


def borrow_flair(case):
    other = write_phantom(case.parents[1] / "other", OTHER, seed=101, shape=(66, 66, 44))
    rewrite(file(case, "flair"), lambda _: np.pad(voxels(file(other, "flair")), 5))


@pytest.mark.parametrize(
    ("change", "cause", "named"),
    [
        (turn_t1ce, "misaligned", "t1ce"),
        (borrow_flair, "misaligned", "flair"),
        (add_skull(["t1ce", "flair"]), "skull", "t1ce"),
        (add_skull(["t1ce", "flair"], bone=(0, 0), scalp=(6, 1)), "skull", "t1ce"),
        (add_skull(SUFFIXES, bone=(3, 0.15), scalp=(3, 1.5)), "skull", "t1"),
    ],
)
def test_an_unprepared_scan_is_refused_or_marked(predict, convert, model, fine, change, cause, named):
    convert(fine)
    change(fine)
    for message in (predict(fine, fails=True), convert(fine, fails=True)):
        assert (
            f"{file(fine, named)} is not" in message
            and PREPARATION_GUIDE in message
            and "--allow-unprepared" in message
        )
    with pytest.raises(MMSCAError, match=PREPARATION_GUIDE):
        Segmenter(model)(fine)
    out = predict(fine, "--allow-unprepared")
    assert pd.read_csv(out / "volumes.csv")["unreliable"].tolist() == [cause]
    assert nibabel.load(out / f"{CASE}.nii.gz").header["intent_name"] == cause.encode()
    dataset = convert(fine, "--allow-unprepared")
    assert json.loads((dataset / "dataset.json").read_text())["mmsca_unprepared"] == {CASE: [cause]}


def test_a_dark_cavity_that_is_labelled_as_tumour_is_not_taken_for_a_flipped_mask(convert, case):
    for path in case.iterdir():
        rewrite(path, lambda array: np.roll(array, 4, 0))
    cavity = voxels(file(case, "seg")) > 0
    rewrite(file(case, "flair"), lambda image: np.where(cavity, 60, image))
    assert (convert(case) / "labelsTr" / f"{CASE}.nii.gz").exists()


def test_a_folder_of_dicom_is_pointed_to_the_recipe(predict, convert, case, tmp_path):
    (series := tmp_path / "dicom/P1/series 3").mkdir(parents=True)
    (series / "0001.dcm").touch()
    assert PREPARATION_GUIDE in convert(tmp_path / "dicom", fails=True) and (ROOT / PREPARATION_GUIDE).exists()
    shutil.copytree(series, case.with_name(OTHER))
    assert f"{OTHER} has no scan" in (message := predict(case.parent, fails=True)) and PREPARATION_GUIDE in message


@pytest.fixture
def robust(model):
    """The same weights, under a trainer that may do without a sequence."""
    checkpoint = torch.load(file := model / "fold_0/checkpoint_final.pth", weights_only=False)
    weights = checkpoint["network_weights"]
    weights["encoder.stems.stand_in.weight"] = torch.zeros(8, 4, 3, 3, 3)
    torch.save(checkpoint | {"trainer_name": "MMSCATrainer_robust"}, file)
    return model


def test_bids_contrast_is_the_same_patients_t1ce(predict, robust, case, tmp_path):
    suffixes = ("T1w", "ce-gad_T1w", "acq-fast_T2w", "FLAIR")
    write_as(tmp_path / "bids", "sub-01/anat/sub-01_{}.nii.gz", seed=100, suffixes=suffixes, shape=(40, 40, 26))
    expected, out = (
        voxels(predict(case, to="clean") / f"{CASE}.nii.gz"),
        predict(tmp_path / "bids", "--edition", "2021"),
    )
    assert [path.name for path in out.glob("*.nii.gz")] == ["sub-01.nii.gz"]
    assert np.array_equal(voxels(out / "sub-01.nii.gz"), expected)


def test_a_sequence_under_an_unknown_name_does_not_become_a_second_patient(predict, robust, tmp_path):
    write_as(tmp_path / "own", "P1_{}.nii.gz", seed=100, suffixes=("T1", "post_T1", "T2", "FLAIR"))
    message = predict(tmp_path / "own", fails=True)
    assert "If P1_post_T1.nii.gz is that" in message and "P1_post may be a sequence of P1" in message
    assert not list(tmp_path.glob("out/*.nii.gz"))
