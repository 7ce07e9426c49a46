import gzip
import json
import os
import shutil
import subprocess
import sys
import time

import nibabel
import numpy as np
import pandas as pd
import pytest
from nnunetv2.dataset_conversion.Dataset137_BraTS21 import copy_BraTS_segmentation_and_convert_labels_to_nnUNet
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_mmmsca.brats.phantoms import write_phantom

from downloads import move
from helpers import DATASET, REAL_DATA, ROOT, environment, rewrite, snapshot, start, voxels

OLD, NEW = (["_t1", "_t1ce", "_t2", "_flair", "_seg"], 4), (["-t1n", "-t1c", "-t2w", "-t2f", "-seg"], 3)
OFFICIAL = {
    "Brats17_TCIA_101_1": ("2017/HGG", *OLD),
    "Brats18_2013_0_1": ("2018/LGG", *OLD),
    "BraTS19_CBICA_AAB_1": ("2019/HGG", *OLD),
    "BraTS20_Training_001": ("2020", *OLD),
    "BraTS2021_00000": ("2021", *OLD),
    **{f"BraTS-{task}-00001-000": (task, *NEW) for task in ("GLI", "SSA", "MEN", "MET")},
}
CASE = "BraTS2021_00001"


@pytest.fixture
def raw(tmp_path, monkeypatch):
    monkeypatch.setenv("nnUNet_raw", str(tmp_path / "raw"))
    return tmp_path / "raw"


@pytest.fixture
def case(tmp_path):
    write_phantom(tmp_path / "source", "BraTS2021_00000", seed=0)
    return write_phantom(tmp_path / "source", CASE, seed=1)


def test_pooled_editions_keep_their_channels_and_what_each_region_means(mmsca, raw, tmp_path):
    folders = {
        name: write_phantom(tmp_path / "in" / where, name, seed=seed)
        for seed, (name, (where, *_)) in enumerate(OFFICIAL.items())
    }
    before = snapshot(tmp_path / "in")
    assert mmsca("convert", *(tmp_path / "in").iterdir(), "-d", 1).strip() == str(raw / DATASET)
    dataset = json.loads((raw / DATASET / "dataset.json").read_text())
    assert list(dataset["labels"]) == ["background", "whole tumor", "tumor core", "enhancing tumor"]
    assert dataset["numTraining"] == len(OFFICIAL)
    for name, (_, suffixes, enhancing) in OFFICIAL.items():
        *images, mask = (voxels(folders[name] / f"{name}{suffix}.nii.gz") for suffix in suffixes)
        for channel, image in enumerate(images):
            assert np.array_equal(voxels(raw / DATASET / "imagesTr" / f"{name}_000{channel}.nii.gz"), image)
        labels = voxels(raw / DATASET / "labelsTr" / f"{name}.nii.gz")
        assert set(np.unique(mask)) == {0, 1, 2, enhancing}
        meanings = {"whole tumor": [1, 2, enhancing], "tumor core": [1, enhancing], "enhancing tumor": [enhancing]}
        for region, values in meanings.items():
            assert np.array_equal(np.isin(labels, dataset["labels"][region]), np.isin(mask, values))
    assert snapshot(tmp_path / "in") == before
    assert json.loads((raw / DATASET / "sources.json").read_text())["Brats18_2013_0_1"]["grade"] == "LGG"


def test_a_2021_mask_equals_that_of_nnunets_own_converter(mmsca, raw, case, tmp_path):
    mmsca("convert", case, "-d", 1)
    theirs = tmp_path / "theirs.nii.gz"
    copy_BraTS_segmentation_and_convert_labels_to_nnUNet(str(case / f"{CASE}_seg.nii.gz"), str(theirs))
    assert np.array_equal(voxels(raw / DATASET / "labelsTr" / f"{CASE}.nii.gz"), voxels(theirs))


def test_classes_name_each_tissue(mmsca, raw, case):
    mmsca("convert", case, "-d", 7, "--labels", "classes", "--name", "Softmax")
    dataset = json.loads((raw / "Dataset007_Softmax" / "dataset.json").read_text())
    labels, mask = voxels(raw / "Dataset007_Softmax/labelsTr" / f"{CASE}.nii.gz"), voxels(case / f"{CASE}_seg.nii.gz")
    assert "regions_class_order" not in dataset
    for name, value in {"necrosis": 1, "edema": 2, "enhancing tumor": 4}.items():
        assert np.array_equal(labels == dataset["labels"][name], mask == value)


def test_uncompressed_linked_and_overlapping_sources_give_the_same_dataset(mmsca, raw, case, tmp_path):
    mmsca("convert", case, "-d", 1)
    rewrite(case / f"{CASE}_seg.nii.gz", lambda mask: mask.astype(np.float32))
    for path in list(case.iterdir()):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.rename(path.with_name("._" + path.name))
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "case").symlink_to(case)
    (tmp_path / "links" / "loop").symlink_to(tmp_path / "links")
    mmsca("convert", tmp_path / "links", case, "-d", 2)
    files = list((raw / DATASET).rglob("*.nii.gz"))
    assert len(files) == 5
    for path in files:
        assert np.array_equal(voxels(path), voxels(raw / "Dataset002_BraTS" / path.relative_to(raw / DATASET)))


@pytest.mark.parametrize(
    ("suffix", "spoil", "cause"),
    [
        ("t1ce", os.remove, "is missing"),
        ("t2", lambda path: rewrite(path, lambda image: np.roll(image, 2, 1)), "is shifted"),
        ("seg", lambda path: rewrite(path, lambda mask: np.roll(mask, 12, 0)), "outside the brain"),
        ("t2", lambda path: shutil.copy(path.with_name(f"{CASE}_t1.nii.gz"), path), "the same image"),
        ("t2", lambda path: path.write_bytes(path.read_bytes()[:-8] + bytes(8)), "cannot be read"),
        ("seg", lambda path: rewrite(path, lambda mask: np.minimum(mask, 3)), "unknown label 3"),
        ("seg", lambda path: rewrite(path, lambda mask: mask * 0.5), "unknown label 0.5"),
        ("seg", lambda path: rewrite(path, affine=np.eye(4)), "affines differ"),
        ("t2", lambda path: rewrite(path, lambda image: image[1:]), "has shape"),
        ("t2", lambda path: rewrite(path, lambda image: image * 0), "is blank"),
        ("t2", lambda path: rewrite(path, lambda image: image * np.nan), "NaN"),
        ("flair", lambda path: path.write_bytes(path.read_bytes()[:5000]), "cannot be read"),
        ("flair", lambda path: path.write_bytes(b""), "cannot be read"),
        ("t1", lambda path: shutil.copy(path, path.parents[1]), "more than one t1"),
    ],
)
def test_a_bad_case_is_named_and_nothing_is_written(mmsca, raw, case, suffix, spoil, cause):
    spoil(case / f"{CASE}_{suffix}.nii.gz")
    message = mmsca("convert", case.parent, "-d", 1, fails=True)
    assert cause in message and f"{CASE}_{suffix}.nii.gz" in message
    assert list(raw.glob("*")) == []


def test_an_edition_with_unknown_labels_is_refused(mmsca, raw, case):
    for path in list(case.iterdir()):
        path.rename(path.with_name(path.name.replace(CASE, "BraTS-PED-00001-000")))
    message = mmsca("convert", case.parent, "-d", 1, "--skip-bad", fails=True)
    assert "BraTS-PED-00001-000" in message and "--label-map" in message


def test_missing_and_empty_sources_are_refused(mmsca, raw, case, tmp_path):
    assert "does not exist" in mmsca("convert", case, tmp_path / "typo", "-d", 1, fails=True)
    (tmp_path / "empty").mkdir()
    assert "holds no BraTS case" in mmsca("convert", case, tmp_path / "empty", "-d", 1, fails=True)


def test_an_unset_path_is_named(mmsca, case):
    assert "nnUNet_raw is not set" in mmsca("convert", case, "-d", 1, fails=True)


@pytest.mark.parametrize("variable", ["nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"])
def test_an_id_in_use_is_refused(mmsca, raw, case, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(tmp_path / "used"))
    (tmp_path / "used" / "Dataset001_Liver").mkdir(parents=True)
    assert "Dataset001_Liver" in mmsca("convert", case, "-d", 1, fails=True)
    assert list(tmp_path.rglob(DATASET)) == []


def test_the_script_converts(case, tmp_path):
    script = ROOT / "dataset_conversion" / "Dataset001_BraTS.py"
    subprocess.run([sys.executable, script, case.parent], env=environment(tmp_path), check=True)
    assert len(list((tmp_path / "nnUNet_raw" / DATASET / "imagesTr").iterdir())) == 8


def test_all_bad_cases_are_listed_at_once_and_skipped_only_on_request(convert, case):
    empty, cut, odd = case.with_name("BraTS2021_00002"), "BraTS2021_00003", "BraTS2021_00004"
    empty.mkdir()
    for name in ("t1", "t2"):
        (case / f"{CASE}_{name}.nii.gz").write_bytes(b"")
    (write_phantom(case.parent, cut, seed=3) / f"{cut}_flair.nii.gz").unlink()
    rewrite(write_phantom(case.parent, odd, seed=4) / f"{odd}_seg.nii.gz", lambda mask: mask * 7)
    message = convert(case.parent, fails=True)
    assert all(part in message for part in (f"{CASE}_t1.", f"{CASE}_t2.", empty.name, cut, odd, "--skip-bad"))
    dataset = convert(case.parent, "--skip-bad")
    assert {path.name[:15] for path in dataset.rglob("*.nii.gz")} == {"BraTS2021_00000"}
    assert len(json.loads((dataset / "conversion.json").read_text())["skipped"]) == 4


def test_a_training_case_needs_its_mask_and_any_other_is_named_and_left_out(convert, case):
    (case / f"{CASE}_seg.nii.gz").unlink()
    assert len(list((convert(case.parent) / "labelsTr").iterdir())) == 1 and CASE in convert.log
    assert "no case with a mask" in convert(case, fails=True)
    training = case.parent.rename(case.parent.with_name("BraTS2021_Training_Data"))
    assert f"is missing {CASE}_seg.nii.gz" in convert(training, fails=True)


@pytest.mark.parametrize(("suffix", "axis"), [("t2", 0), ("t1ce", 1), ("seg", 0)])
def test_voxels_that_are_flipped_under_an_unchanged_header_are_noticed(convert, case, suffix, axis):
    for path in case.iterdir():  # A real head is not symmetric, and its tumour lies to one side.
        rewrite(path, lambda array: np.roll(array, (3, 2), (0, 1)))
    rewrite(case / f"{CASE}_{suffix}.nii.gz", lambda array: np.flip(array, axis))
    message = convert(case, fails=True)
    assert f"{CASE}_{suffix}.nii.gz is" in message and ("flipped" in message or "shifted" in message)


def test_a_sequence_that_was_cut_off_is_no_fault(convert, case):
    rewrite(case / f"{CASE}_flair.nii.gz", lambda image: image * (np.arange(image.shape[2]) < 19))
    assert (convert(case) / "labelsTr" / f"{CASE}.nii.gz").exists()


def test_a_huge_header_is_refused_before_its_voxels_are_allocated(convert, case):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000,) * 3)
    (case / f"{CASE}_t1.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    assert "at most 2^28 voxels" in convert(case, fails=True)


@pytest.mark.parametrize("labels", ["regions", "classes"])
@pytest.mark.parametrize("scan", ["100", "000"])
def test_2024s_cavity_has_its_own_output_and_is_no_part_of_the_tumour(mmsca, convert, tmp_path, labels, scan):
    for seed in range(3):
        for path in list(write_phantom(tmp_path / "made", f"BraTS-GLI-0000{seed}-100", seed=seed).iterdir()):
            move(path, tmp_path / "in" / path.name.replace("-100-", f"-{scan}-"))
    mask, name = voxels(tmp_path / f"in/BraTS-GLI-00002-{scan}-seg.nii.gz"), f"BraTS-GLI-00002-{scan}"
    dataset = convert(tmp_path / "in", "--labels", labels)
    described, converted = (
        json.loads((dataset / "dataset.json").read_text()),
        voxels(dataset / f"labelsTr/{name}.nii.gz"),
    )
    outputs = LabelManager(described["labels"], described.get("regions_class_order"))
    assert (mask == 4).any() and np.array_equal(converted == described["labels"]["resection cavity"], mask == 4)
    if labels == "regions":
        meanings = [np.unique(mask[np.isin(converted, region)]).tolist() for region in outputs.foreground_regions]
        assert meanings == [[1, 2, 3], [1, 3], [3], [4]]
    mmsca("evaluate", tmp_path / "in", dataset / "labelsTr", "-o", tmp_path / "scores.csv")
    sizes = pd.read_csv(tmp_path / "scores.csv").query("case == @name").set_index("region")["predicted_voxels"]
    assert (sizes["RC"], sizes["WT"]) == ((mask == 4).sum(), np.isin(mask, (1, 2, 3)).sum())


def test_a_source_that_contradicts_its_edition_is_refused_until_the_edition_is_given(convert, tmp_path):
    for seed, enhancing in enumerate((4, 4, 1)):  # The last is low-grade, and would pass by itself.
        mask = next(write_phantom(tmp_path / "in", f"BraTS-GLI-0000{seed}-000", seed=seed).glob("*seg*"))
        rewrite(mask, lambda labels, enhancing=enhancing: np.uint8([0, 1, 2, enhancing])[labels])
    message = convert(tmp_path / "in", "--skip-bad", fails=True)
    assert "unknown label 4" in message and "--edition" in message
    dataset = convert(tmp_path / "in", "--edition", "2021")
    assert np.unique(voxels(dataset / "labelsTr/BraTS-GLI-00000-000.nii.gz")).tolist() == [0, 1, 2, 3]


def test_a_terminated_conversion_leaves_nothing(tmp_path):
    case = write_phantom(tmp_path / "in", CASE, seed=0)
    (case / f"{CASE}_t2.nii.gz").unlink()
    os.mkfifo(case / f"{CASE}_t2.nii.gz")
    with start("mmsca", "convert", case, "-d", 1, root=tmp_path) as process:
        while not list(tmp_path.glob("nnUNet_raw/*/*/labelsTr")):  # It cannot get past the pipe.
            assert process.poll() is None
            time.sleep(0.02)
        process.terminate()
        while process.poll() is None:  # Lets go of a thread that waits to read.
            time.sleep(0.2)
            os.close(os.open(case / f"{CASE}_t2.nii.gz", os.O_RDWR))
        assert process.returncode == 143
    assert not list((tmp_path / "nnUNet_raw").iterdir())


@pytest.mark.skipif(not REAL_DATA.exists(), reason="needs real BraTS cases")
def test_real_cases_of_five_editions_convert_together(mmsca, raw):
    mmsca("convert", REAL_DATA / "brats-1mm", "-d", 1)
    masks = list((REAL_DATA / "brats-1mm").rglob("*seg.nii.gz"))
    assert len(masks) == 6
    for path in masks:
        name = path.parent.name
        back = np.array([0, 2, 1, 3 if name.startswith("BraTS-") else 4], np.uint8)
        assert np.array_equal(back[voxels(raw / DATASET / "labelsTr" / f"{name}.nii.gz")], voxels(path))
    assert json.loads((raw / DATASET / "dataset.json").read_text())["synthetic"] is False
