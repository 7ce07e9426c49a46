"""No patient is on both sides of a split."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.utilities.crossval_split import generate_crossval_split

from nnunet_mmmsca.brats.convert import was_made_from
from nnunet_mmmsca.brats.names import patient_of
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.phantoms import write_phantom
from nnunet_mmmsca.brats.sources import read_source
from nnunet_mmmsca.brats.splits import PAPER_SHARES, connected_groups, make_splits, split_by_share

from downloads import as_decathlon, reorient
from helpers import rewrite

SMALL = (20, 20, 14)


def write(folder, names, first_seed=0):
    return [write_phantom(folder, name, seed=seed, shape=SMALL) for seed, name in enumerate(names, first_seed)]


def read(dataset, name="splits_final.json"):
    return json.loads((dataset / name).read_text())


def cases_in(dataset, folder="labelsTr"):
    return sorted(path.name.removesuffix(".nii.gz") for path in (dataset / folder).iterdir())


def two_scans_each(patients):
    return [f"BraTS-GLI-{patient:05d}-00{scan}" for patient in range(patients) for scan in range(2)]


@given(st.lists(st.integers(1, 3), min_size=4, max_size=30))
def test_no_patient_is_on_two_sides(scan_counts):
    cases = [f"BraTS-GLI-{patient:05d}-{scan:03d}" for patient, n in enumerate(scan_counts) for scan in range(n)]
    patients = connected_groups({case: [patient_of(case)] for case in cases})
    splits = make_splits(patients)
    assert sorted(case for split in splits for case in split["val"]) == cases
    paper = {
        side: [case for names in group for case in names]
        for side, group in split_by_share(patients, PAPER_SHARES).items()
    }
    for split in (*splits, paper):
        assert sorted(case for side in split.values() for case in side) == cases
        assert sum(len({case[:-4] for case in side}) for side in split.values()) == len(scan_counts)


@given(st.sets(st.text("aB_01", min_size=1), min_size=5, max_size=30))
def test_with_one_scan_each_the_folds_are_nnunets(cases):
    assert make_splits(connected_groups({case: [case] for case in cases})) == generate_crossval_split(sorted(cases))


def test_a_scan_under_other_names_is_used_once_however_it_is_stored(convert, tmp_path):
    old = write(tmp_path / "in", [f"BraTS2021_0000{number}" for number in range(5)])
    (new,) = write(tmp_path / "in", ["BraTS-GLI-00777-000"], first_seed=3)
    for path in new.iterdir():
        reorient(path, "ASR")
    as_decathlon(old[1], tmp_path / "in", "BRATS_001")
    dataset = convert(tmp_path / "in")
    assert read(dataset, "conversion.json")["copies"] == {"BRATS_001": old[1].name, old[3].name: new.name}
    assert read(dataset) == generate_crossval_split(cases_in(dataset))
    assert read(dataset, "dataset.json")["numTraining"] == len(cases_in(dataset, "imagesTr")) / 4 == 5


@pytest.mark.parametrize("separator", [",", ";"])
def test_name_mapping_finds_a_scan_that_was_processed_anew_and_gives_its_grade(convert, tmp_path, separator):
    write(tmp_path / "2018", ["Brats18_TCIA01_1_1", "Brats18_TCIA01_2_1"])
    write(tmp_path / "2020", ["BraTS20_Training_001"], first_seed=2)
    text = "Grade,BraTS_2018_subject_ID,BraTS_2020_subject_ID\nLGG,Brats18_TCIA01_1_1,BraTS20_Training_001\n"
    (tmp_path / "2020/name_mapping.csv").write_text(text.replace(",", separator))
    dataset = convert(tmp_path / "2018", tmp_path / "2020")
    assert cases_in(dataset) == ["BraTS20_Training_001", "Brats18_TCIA01_2_1"]
    assert read(dataset, "sources.json")["BraTS20_Training_001"]["grade"] == "LGG"


def test_a_shared_sequence_a_later_prefix_or_a_patient_column_joins_two_cases(convert, tmp_path):
    folders = write(
        tmp_path / "in", ["BraTS2021_1", "BraTS2021_2", "Brats18_A_1", "BraTS19_A_1", "BraTS2021_3", "BraTS2021_4"]
    )
    shutil.copy(folders[0] / "BraTS2021_1_t2.nii.gz", folders[1] / "BraTS2021_2_t2.nii.gz")
    suffixes = ("t1", "t1ce", "t2", "flair", "seg")
    rows = [
        [f.name, "same" * (i > 3), *(f"{f.name}/{f.name}_{s}.nii.gz" for s in suffixes)] for i, f in enumerate(folders)
    ]
    (tmp_path / "in/cases.csv").write_text("\n".join(map(",".join, [["case", "patient", *suffixes], *rows])))
    dataset = convert(tmp_path / "in", tmp_path / "in/cases.csv")
    folds = [set(split["val"]) for split in read(dataset)]
    assert read(convert(dataset)) == read(dataset)
    assert len(folds) == 3 and all({folders[i].name, folders[i + 1].name} in folds for i in (0, 2, 4))


def test_a_scan_that_was_processed_anew_for_2021_stays_with_its_earlier_self(convert, tmp_path):
    write(tmp_path / "in", ["BraTS20_Training_001", "BraTS20_Training_002", "BraTS2021_00002"])
    (again,) = write(tmp_path / "in", ["BraTS2021_00001"])
    for path in again.iterdir():
        rewrite(path, lambda array: np.roll(array, 1, axis=1))
        if "seg" not in path.name:
            rewrite(path, lambda image: 3 * image.astype(np.float32) ** 0.9)
    folds = sorted(split["val"] for split in read(convert(tmp_path / "in")))
    assert folds == [["BraTS2021_00001", "BraTS20_Training_001"], ["BraTS2021_00002"], ["BraTS20_Training_002"]]


def test_a_test_fraction_and_the_papers_split_hold_out_whole_patients(convert, tmp_path):
    write(tmp_path / "in", two_scans_each(10))
    dataset = convert(tmp_path / "in", "--test-fraction", 0.3)
    held_out, rest = cases_in(dataset, "labelsTs"), cases_in(dataset)
    assert (
        len(held_out) == 6 == len(cases_in(dataset, "imagesTs")) / 4
        and read(dataset, "dataset.json")["numTraining"] == 14
    )
    assert not set(map(patient_of, held_out)) & set(map(patient_of, rest))
    assert all(sorted(split["train"] + split["val"]) == rest for split in read(dataset))
    assert cases_in(convert(dataset)) == rest
    (split,) = read(dataset := convert(tmp_path / "in", "--splits", "paper"))
    assert [len(set(map(patient_of, side))) for side in (*split.values(), cases_in(dataset, "labelsTs"))] == [7, 2, 1]
    assert "none to train on" in convert(tmp_path / "in", "--test-fraction", 0.99, fails=True)


def test_a_users_own_folds_are_kept_and_may_leak_only_on_request(convert, tmp_path):
    names = two_scans_each(3)
    write(tmp_path / "in", names)
    own = [{"train": names[:3], "val": names[3:]}, {"train": names[2:], "val": names[:2]}]
    (file := tmp_path / "own.json").write_text(json.dumps(own))
    assert "--allow-leaks" in convert(tmp_path / "in", "--splits", file, fails=True)
    assert read(convert(tmp_path / "in", "--splits", file, "--allow-leaks")) == own
    assert convert.log.count("leaks a patient") == 1 and f"on {names[3]} and trains on {names[2]}" in convert.log
    file.write_text(json.dumps([{"train": names, "val": ["BraTS-GLI-00009-000"]}]))
    assert "BraTS-GLI-00009-000" in convert(tmp_path / "in", "--splits", file, fails=True)
    file.write_text(json.dumps({"train": names}))
    assert "not like nnU-Net's" in convert(tmp_path / "in", "--splits", file, fails=True)


@pytest.mark.parametrize("column", ["patient", "participant_id", "Patient No.", "patient,participant_id"])
def test_a_dataset_is_stale_once_its_sources_join_patients_or_a_skipped_case_is_mended(convert, tmp_path, column):
    folders, suffixes = write(tmp_path, [f"BraTS2021_{n}" for n in range(4)]), ("t1", "t1ce", "t2", "flair", "seg")
    rows = [[f.name, *(f"{f.name}/{f.name}_{s}.nii.gz" for s in suffixes), f"P{i // 2}"] for i, f in enumerate(folders)]

    def table(last):
        (file := tmp_path / "cases.csv").write_text("\n".join(map(",".join, [["case", *suffixes, last], *rows])))
        return file

    sound = (spoilt := tmp_path / rows[3][1]).read_bytes()
    spoilt.write_bytes(b"")
    dataset = convert(table("who"), "--skip-bad")
    assert "not using ['who']" in convert.log

    def current(last):
        return was_made_from(dataset, [read_source(table(last))], ConversionOptions(skip_bad=True))

    assert current("who") and not current(column)
    spoilt.write_bytes(sound)
    assert not current("who")


def test_a_dataset_that_records_only_editions_grades_and_digests_is_still_current(convert, tmp_path):
    write(tmp_path / "in", ["BraTS-GLI-00001-000", "BraTS-GLI-00001-001"])
    ((dataset := convert(tmp_path / "in")) / "conversion.json").unlink()
    recorded = read(dataset, "sources.json")
    older = {name: {key: entry[key] for key in ("edition", "grade", "sha256")} for name, entry in recorded.items()}
    (dataset / "sources.json").write_text(json.dumps(older))
    assert was_made_from(dataset, [read_source(tmp_path / "in")], ConversionOptions())
