"""No command replaces a file that it did not write or that someone has changed, and no case vanishes."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from nnunet_mmmsca import Segmenter
from nnunet_mmmsca.brats.phantoms import write_phantom
from nnunet_mmmsca.inference.predict import predict as predict_all

from downloads import SUFFIXES
from helpers import rewrite, snapshot, voxels
from results_folders import mask, save, write_model

CASE, OTHER = "BraTS2021_00100", "BraTS2021_00101"
VOXEL_ML = 6**3 / 1000


def volumes(out):
    return pd.read_csv(out / "volumes.csv", keep_default_na=False).set_index("case")


def test_a_report_replaces_only_its_own_unchanged_files(mmsca, tmp_path):
    model, out = write_model(tmp_path / "models", "nnUNetTrainer"), tmp_path / "here"
    (out / "figures").mkdir(parents=True)
    for name in ("cases.csv", "report.md", "tables.tex", "test.csv", "figures/learning_curves.svg"):
        (out / name).write_text("model,folder,mine")
    before = snapshot(out)
    message = mmsca("compare", model, "-o", out, fails=True)
    assert all(name in message for name in ("cases.csv", "report.md", "tables.tex")) and snapshot(out) == before
    for name in ("cases.csv", "report.md", "tables.tex"):
        (out / name).unlink()
    mmsca("compare", model, "-o", out)
    (out / "tables.tex").write_text("my caption")
    mmsca("compare", model, "-o", out)
    assert [(path.name, path.read_text()) for path in out.glob("replaced/*/*")] == [("tables.tex", "my caption")]
    assert (out / "test.csv").read_text() == (out / "figures/learning_curves.svg").read_text() == "model,folder,mine"
    assert "data:image" in (out / "scans.html").read_text()
    assert (out / "scans.html").read_text().split("base64,")[1][:-100] not in (out / "report.html").read_text()


def test_a_report_of_format_1_is_continued_and_nothing_in_it_is_lost(mmsca, tmp_path):
    model, out = write_model(tmp_path, "nnUNetTrainer"), tmp_path / "report"
    mmsca("compare", model, "-o", out)
    (out / ".cases.csv.sha256").unlink()
    (out / "report.md").write_text("older")
    mmsca("compare", model, "-o", out)
    assert (out / "replaced/1/report.md").read_text() == "older" != (out / "report.md").read_text()


def test_scores_overwrite_neither_their_input_nor_a_neighbour(mmsca, tmp_path):
    save(tmp_path / f"masks/{CASE}_seg.nii.gz", np.uint8([0, 2, 1, 4])[mask()])
    (listing := tmp_path / "list.csv").write_text(text := f"case,t1,seg\n{CASE},,masks/{CASE}_seg.nii.gz")
    (neighbour := tmp_path / "s_precision_recall.csv").write_text("region,mine")
    assert "Choose another -o" in mmsca("evaluate", listing, tmp_path / "masks", "-o", listing, fails=True)
    for _ in range(2):
        mmsca("evaluate", listing, tmp_path / "masks", "-o", tmp_path / "s.csv")
    assert listing.read_text() == text and neighbour.read_text() == "region,mine"
    assert not (tmp_path / "replaced").exists()


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8"), (";", "cp1252")])
def test_a_column_that_was_added_to_the_volumes_stays(predict, case, separator, encoding):
    out = predict(case)
    volumes(out).assign(seen_by="Zoë").to_csv(out / "volumes.csv", sep=separator, encoding=encoding)
    predict(write_phantom(case.parent, OTHER, seed=101))
    predict(case, "--tiles")
    assert volumes(out)["seen_by"].to_dict() == {CASE: "Zoë", OTHER: ""}
    (out / f"{CASE}.nii.gz").unlink()
    predict(case.with_name(OTHER))
    assert volumes(out).index.tolist() == [OTHER] and "Zoë" in (out / "replaced/2/volumes.csv").read_text("utf-8")


@pytest.mark.parametrize("keeps_header", [True, False])
def test_a_corrected_mask_stays_and_is_what_is_measured(predict, case, keeps_header):
    out = predict(case)
    image = nibabel.load(file := out / f"{CASE}.nii.gz")
    corrected = np.zeros(image.shape, np.int16)
    corrected[:10, 0, 0] = 4
    nibabel.save(nibabel.Nifti1Image(corrected, image.affine, image.header if keeps_header else None), file)
    for arguments in ([case], [case, "--tiles", "--overlay"], [write_phantom(case.parent, OTHER, seed=101)]):
        row = volumes(predict(*arguments)).loc[CASE]
        assert np.array_equal(voxels(file), corrected)
        assert (row["ET_ml"], row["WT_ml"], row["corrected"]) == (pytest.approx(10 * VOXEL_ML),) * 2 + ("yes",)
    assert volumes(out)["corrected"][OTHER] == ""
    file.unlink()
    assert volumes(predict(case))["corrected"][CASE] == ""


def test_a_corrected_mask_is_known_after_a_spreadsheet_and_an_editor_have_dropped_what_they_can(
    predict, case, tmp_path
):
    def named_001(folder):
        return [part for suffix in SUFFIXES for part in (f"--{suffix}", folder / f"{folder.name}_{suffix}.nii.gz")]

    out = predict(*named_001(case), "--name", "001")
    pd.read_csv(out / "volumes.csv").assign(grade=4).to_csv(out / "volumes.csv", index=False)
    rewrite(out / "001.nii.gz", np.zeros_like)
    predict(*named_001(case), "--name", "001")
    assert volumes(out).loc[1, ["WT_ml", "corrected", "grade"]].tolist() == [0, "yes", 4]
    other = write_phantom(case.parent, OTHER, seed=101)
    assert "corrected mask of other scans" in predict(*named_001(other), "--name", "001", fails=True)


def test_a_mask_that_was_only_saved_in_another_type_is_not_corrected(predict, case):
    image = nibabel.load(file := predict(case) / f"{CASE}.nii.gz")
    nibabel.save(nibabel.Nifti1Image(voxels(file), image.affine, image.header, dtype=np.int16), file)
    assert volumes(predict(case))["corrected"][CASE] == ""


def test_a_picture_that_is_not_as_we_drew_it_is_kept(predict, case, tmp_path):
    (picture := tmp_path / f"out/overlays/{CASE}.png").parent.mkdir(parents=True)
    picture.write_text("mine")
    predict(case, "--overlay")
    predict(case, "--overlay", "--tiles")
    picture.write_text("annotated")
    predict(case)
    assert sorted(path.read_text() for path in picture.parent.rglob("*.png")) == ["annotated", "mine"]


def test_someone_elses_mask_stays_in_its_place(predict, case, tmp_path):
    save(file := tmp_path / f"out/{CASE}.nii.gz", mask())
    write_phantom(case.parent, OTHER, seed=101)
    assert "is not from mmsca predict" in predict(case.parent, fails=True)
    assert np.array_equal(voxels(file), mask()) and volumes(file.parent).index.tolist() == [OTHER]


def test_two_runs_may_share_a_folder(model, case, tmp_path):
    for number in range(1, 4):
        write_phantom(case.parent, f"BraTS2021_0010{number}", seed=number)
    segmenters = [Segmenter(model, mirror=False, device="cpu") for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda each: predict_all(each, [case.parent], tmp_path / "out", extras=["probabilities"]), segmenters
            )
        )
    assert len(volumes(tmp_path / "out")) == len(list(tmp_path.glob("out/probabilities/*.gz"))) == 4


@pytest.mark.parametrize("ending", [".nrrd", ".mha"])
def test_nrrd_and_mha_are_read_as_nifti_is(predict, convert, case, tmp_path, ending):
    expected, dataset = predict(case, to="clean"), convert(case)
    for path in list(case.iterdir()):
        sitk.WriteImage(sitk.ReadImage(path), str(path).replace(".nii.gz", ending))
    convert(case)  # Both formats side by side are one case.
    for path in case.glob("*.nii.gz"):
        path.unlink()
    archive = shutil.make_archive(tmp_path / "download", "zip", case)
    pairs = [(expected, predict(archive), f"{CASE}.nii.gz")]
    pairs += [(dataset, convert(case), name) for name in (f"labelsTr/{CASE}.nii.gz", f"imagesTr/{CASE}_0001.nii.gz")]
    for one, other, name in pairs:
        assert np.array_equal(voxels(one / name), voxels(other / name))
        assert np.array_equal(nibabel.load(one / name).affine, nibabel.load(other / name).affine)


def test_whatever_looks_like_a_case_and_is_passed_over_is_named(predict, case, tmp_path):
    (case.parent / "P7").symlink_to(tmp_path / "unmounted")
    (case.parent / "notes.txt").symlink_to(tmp_path / "unmounted")
    for name in (f"{OTHER}/{OTHER}_t1.mhd", "extra/P9_mprage.nii.gz", f"{CASE}/brain_mask.nii.gz"):
        (case.parent / name).parent.mkdir(exist_ok=True)
        (case.parent / name).touch()
    message = predict(case.parent, fails=True)
    assert all(
        part in message for part in ("P7 is a link", f"{OTHER}_t1.mhd is not", "P9_mprage", "1 written", "2 failed")
    )
    assert "notes" not in message and "brain_mask" not in message
