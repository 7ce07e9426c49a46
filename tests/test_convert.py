import gzip
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import DATASET, REAL_DATA, ROOT, environment, rewrite, snapshot, voxels
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.dataset_conversion.Dataset137_BraTS21 import copy_BraTS_segmentation_and_convert_labels_to_nnUNet
from nnunetv2.utilities.crossval_split import generate_crossval_split

from nnunet_mmmsca.brats.phantoms import write_phantom, write_phantoms
from nnunet_mmmsca.brats.splits import group_by_patient, make_splits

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
        ("seg", os.remove, "is missing"),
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
    (case.parent / "BraTS-PED-00001-000-t1n.nii.gz").touch()
    assert "BraTS-PED-00001-000" in mmsca("convert", case.parent, "-d", 1, fails=True)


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


def test_one_scan_under_two_names_stays_in_one_fold(mmsca, raw, tmp_path):
    write_phantoms(tmp_path / "2021", count=6)
    write_phantom(tmp_path / "2023", "BraTS-GLI-00009-000", seed=4)
    mmsca("convert", tmp_path / "2021", tmp_path / "2023", "-d", 1)
    folds = [split["val"] for split in json.loads((raw / DATASET / "splits_final.json").read_text())]
    assert [("BraTS-GLI-00009-000" in fold) for fold in folds] == [("BraTS2021_Phantom_004" in fold) for fold in folds]


@given(st.lists(st.integers(1, 3), min_size=5, max_size=30))
def test_no_patient_is_on_both_sides_of_a_split(scan_counts):
    cases = [f"BraTS-GLI-{patient:05d}-{scan:03d}" for patient, n in enumerate(scan_counts) for scan in range(n)]
    splits = make_splits(group_by_patient({case: case for case in cases}))
    assert sorted(case for split in splits for case in split["val"]) == cases
    for split in splits:
        assert sorted(split["train"] + split["val"]) == cases
        assert not {case[:-4] for case in split["train"]} & {case[:-4] for case in split["val"]}


@given(st.sets(st.text("aB_01", min_size=1), min_size=5, max_size=30))
def test_with_one_scan_each_the_folds_are_nnunets(cases):
    assert make_splits(group_by_patient({case: case for case in cases})) == generate_crossval_split(sorted(cases))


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
