"""Files as other tools save them give the clean file's result, and a failure gives one clear message."""

import gzip
import os
import resource
import subprocess
import time

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient

from nnunet_mmmsca import Segmenter
from nnunet_mmmsca.brats.phantoms import write_phantom
from nnunet_mmmsca.brats.tables import read_paths
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.inference.predict import predict as predict_all
from nnunet_mmmsca.utils.files import scratch_folder

from downloads import SUFFIXES, uncompress
from helpers import SCRIPTS, edit, environment, start, voxels
from results_folders import write_model

CASE, OTHER = "BraTS2021_00100", "BraTS2021_00101"


def in_units(unit, per_mm):
    def change(path):
        image = nibabel.Nifti1Image(voxels(path), np.diag([per_mm] * 3 + [1]) @ nibabel.load(path).affine)
        image.header.set_xyzt_units(unit)
        nibabel.save(image, path)

    return change


def as_nifti_2(path):
    nibabel.save(nibabel.Nifti2Image(voxels(path), nibabel.load(path).affine), path)


def scaled_mask(path):
    if "seg" in path.name:
        nibabel.save(nibabel.Nifti1Image(voxels(path).astype(float), nibabel.load(path).affine, dtype=np.uint8), path)
        assert 1 not in voxels(path)


def nan_background(path):
    nibabel.save(nibabel.Nifti1Image(np.where(voxels(path), voxels(path), np.nan), nibabel.load(path).affine), path)


SAVED = {
    "metres": in_units("meter", 1e-3),
    "micrometres": in_units("micron", 1e3),
    "NIfTI-2": as_nifti_2,
    "a scaled mask": scaled_mask,
    "NaN": nan_background,
    "gzipped .nii": lambda path: path.rename(path.with_suffix("")),
    "plain .nii.gz": lambda path: uncompress(path).rename(path),
}


@pytest.mark.parametrize("change", SAVED.values(), ids=SAVED)
def test_a_case_gives_the_same_mask_dataset_and_scores_however_it_is_saved(mmsca, predict, convert, case, change):
    def results(name):
        out, dataset = predict(case, to=name), convert(case)
        mmsca("evaluate", case, out, "-o", out / "scores.csv")
        images, properties = NibabelIOWithReorient().read_images(sorted(map(str, dataset.glob("*Tr/*"))))
        tables = [pd.read_csv(out / file) for file in ("scores.csv", "volumes.csv")]
        return [voxels(out / f"{CASE}.nii.gz"), images, properties["spacing"]], tables

    arrays, tables = results("clean")
    for path in list(case.iterdir()):
        change(path)
    changed_arrays, changed_tables = results("changed")
    list(map(np.testing.assert_allclose, changed_arrays, arrays))
    list(map(pd.testing.assert_frame_equal, changed_tables, tables))


def test_a_mask_keeps_its_scans_units_and_impossible_ones_are_refused(predict, case):
    for path in case.iterdir():
        SAVED["metres"](path)
    scan, written = nibabel.load(path), nibabel.load(predict(case) / f"{CASE}.nii.gz")
    assert np.allclose(written.affine, scan.affine) and written.header.get_xyzt_units()[0] == "meter"
    for change, cause in ((in_units("mm", 1), "0.24 mm across"), (in_units("meter", 1e3), "voxels of 6 metres")):
        for path in case.iterdir():
            change(path)
        assert cause in predict(case, fails=True)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.text("aZ äéüßñøÉ–€", min_size=1, max_size=12).map(lambda name: f"P{name}1"),
    st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
    st.sampled_from(",;\t"),
)
def test_a_csv_is_read_as_excel_saves_it(tmp_path, name, encoding, separator):
    rows = [["case", "subject", *SUFFIXES], [name, "S1", *(f'"""{name}\\{suffix}.nii"""' for suffix in SUFFIXES)]]
    (file := tmp_path / "cases.csv").write_bytes("\r\n".join(map(separator.join, rows)).encode(encoding))
    (group,) = read_paths(file)
    assert (group.name, group.patient, group.files["T2"]) == (name, "S1", [tmp_path / name / "t2.nii"])


def test_no_case_stops_the_others_whatever_it_raises(model, case, tmp_path):
    write_phantom(case.parent, OTHER, seed=101)
    segmenter = Segmenter(model, mirror=False, device="cpu")

    def once(*_):
        hook.remove()
        return 1 / 0

    hook = segmenter.models[0].networks[0].register_forward_pre_hook(once)
    with pytest.raises(MMSCAError, match=f"{CASE} failed with ZeroDivisionError"):
        predict_all(segmenter, [case.parent], tmp_path / "out")
    assert pd.read_csv(tmp_path / "out/volumes.csv")["case"].tolist() == [OTHER]


def test_a_volume_that_does_not_fit_the_memory_is_named_and_not_skipped_as_bad(tmp_path):
    write_phantom(tmp_path / "in", OTHER, seed=0)
    header = nibabel.Nifti1Header()
    header.set_data_shape((640,) * 3)
    header.set_data_dtype(np.float64)
    header["vox_offset"] = 352
    content = gzip.compress(header.binaryblock + bytes(4)) + gzip.compress(bytes(8 * 640**2)) * 640
    for path in write_phantom(tmp_path / "in", CASE, seed=1).iterdir():
        path.write_bytes(content)
    done = subprocess.run(
        [SCRIPTS / "mmsca", "convert", tmp_path / "in", "-d", "1", "--skip-bad"],
        env=environment(tmp_path),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and f"{CASE} needs more memory" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("flags", [[], ["--tiles"]])
def test_infinite_logits_are_named(predict, model, case, flags):
    checkpoint = torch.load(file := model / "fold_0/checkpoint_final.pth", weights_only=False)
    checkpoint["network_weights"]["decoder.seg_layers.1.bias"] += torch.inf
    torch.save(checkpoint, file)
    assert "are not finite" in predict(case, *flags, fails=True)


def test_a_spacing_of_0_in_the_plans_is_named(predict, model, case):
    edit(model / "plans.json", lambda plans: plans["configurations"]["3d_fullres"].update(spacing=[0, 6, 6]))
    assert "spacing in the plans must be above 0" in predict(case, fails=True)


def test_a_renamed_folder_and_a_cut_summary_block_no_report(mmsca, tmp_path):
    model = write_model(tmp_path, "nnUNetTrainer")
    model = model.rename(model.with_name("3d_fullres"))
    (summary := model / "fold_1/validation/summary.json").write_bytes(summary.read_bytes()[:100])
    mmsca("compare", model, "-o", tmp_path / "report")
    assert set(pd.read_csv(tmp_path / "report/cases.csv")["fold"]) == {0}
    assert "leaves out folds 1, 2" in (tmp_path / "report/report.md").read_text()


def test_the_next_conversion_removes_what_a_killed_one_left_and_nothing_in_use(case, tmp_path):
    stuck = write_phantom(tmp_path / "stuck", OTHER, seed=0)
    (stuck / f"{OTHER}_t2.nii.gz").unlink()
    os.mkfifo(stuck / f"{OTHER}_t2.nii.gz")
    with start("mmsca", "convert", stuck, "-d", 1, root=tmp_path) as process:
        while not (left := list(tmp_path.glob("nnUNet_raw/.partial-*/*/labelsTr"))):
            assert process.poll() is None
            time.sleep(0.02)
        with scratch_folder(raw := tmp_path / "nnUNet_raw"):
            assert left[0].exists()
        process.kill()
    subprocess.run([SCRIPTS / "mmsca", "convert", case, "-d", "1"], env=environment(tmp_path), check=True)
    assert [path.name for path in raw.iterdir()] == ["Dataset001_BraTS"]
