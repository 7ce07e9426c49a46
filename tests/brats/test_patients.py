"""A patient's visits stay together, however they are named, and two patients are never merged."""

import itertools
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_mmmsca.brats.cases import find_labelled, find_scans
from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.brats.names import patient_of
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.patients import PatientIndex
from nnunet_mmmsca.brats.sources import read_source
from nnunet_mmmsca.errors import MMSCAError

from downloads import SUFFIXES, write_as
from results_folders import write_model

LABELS = ("--edition", "2021")


def write_visits(root, pattern, visits=(1, 2)):
    for patient in range(1, 4):
        for number, visit in enumerate(visits):
            write_as(root, pattern.format("{}", p=patient, v=visit) + ".nii.gz", seed=10 * patient + number)
    return root


def validated_together(dataset):
    return sorted(split["val"] for split in json.loads((dataset / "splits_final.json").read_text()))


def expected(name, visits=(1, 2)):
    return [[name.format(p=patient, v=visit) for visit in visits] for patient in range(1, 4)]


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("sub-0{p}/ses-{v}/anat/sub-0{p}_ses-{v}_{}", "sub-0{p}_ses-{v}"),
        ("P{p}/visit{v}/P{p}_visit{v}_{}", "P{p}_visit{v}"),
        ("10001{p}/10001{p}_time{v}_{}", "10001{p}_time{v}"),
        ("UPENN-GBM-0000{p}_{v}1/UPENN-GBM-0000{p}_{v}1_{}", "UPENN-GBM-0000{p}_{v}1"),
        ("Patient-00{p}/week-00{v}/{}", "Patient-00{p}_week-00{v}"),
        ("P{p}/2020-01-0{v}/NIFTI/{}", "P{p}_2020-01-0{v}"),
        ("P{p}/visit{v}_{}", "P{p}_visit{v}"),
        ("timepoint{v}/P{p}/{}", "P{p}_timepoint{v}"),
    ],
)
def test_names_and_folders_that_show_the_patient_keep_the_visits_together(convert, tmp_path, pattern, name):
    assert validated_together(convert(write_visits(tmp_path / "in", pattern), *LABELS)) == expected(name)


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("P{p}_{v}/P{p}_{v}_{}", "P{p}_{v}"),
        ("P{p}{v}_{}", "P{p}{v}"),
        ("P{p}/{v}/{}", "P{p}_{v}"),
        ("P{p}/{v}{p}x_{}", "{v}{p}x"),
    ],
)
def test_names_that_only_suggest_repeats_are_asked_about(convert, tmp_path, pattern, name):
    source = write_visits(tmp_path / "in", pattern, "ab")
    assert "--similar-names same-patient" in convert(source, *LABELS, fails=True)
    assert validated_together(convert(source, *LABELS, "--similar-names", "same-patient")) == expected(name, "ab")
    assert len(validated_together(convert(source, *LABELS, "--similar-names", "different-patients"))) == 5


@pytest.mark.parametrize(
    "names",
    [
        [f"case_{n:03d}" for n in range(6)],
        [f"{grade}_{n}" for grade in ("HGG", "LGG") for n in range(6)],
        [f"study2020_baseline_{n:03d}" for n in range(6)],
        [f"glioma_scan_{n}" for n in range(6)],
        [f"site{site}_{n}" for site in (1, 2) for n in range(21)],
    ],
)
def test_a_cohorts_common_prefix_is_no_patient(tmp_path, names):
    for name in names:
        for suffix in (*SUFFIXES, "seg"):
            (tmp_path / f"{name}_{suffix}.nii.gz").touch()
    cases = {
        case.name: case for case in find_labelled([read_source(tmp_path)], ConversionOptions(editions=["2021"])).cases
    }
    assert len(PatientIndex.of_cases(cases, {}, {}, similar_names=None).patients) == len(names)


@given(
    st.from_regex(r"[A-Z]{1,4}-?[0-9]{1,5}", fullmatch=True),
    st.sampled_from(["_visit2", "-TP3", "_ses-preop", " week 12", "_FU016d", "_baseline", "_20200131", "_time1_reg"]),
)
def test_a_visit_is_of_the_patient_before_it(patient, visit):
    assert patient_of(patient + visit) == patient_of(patient) == patient


def test_a_folder_for_each_series_makes_one_case_of_each_patient(convert, tmp_path):
    series = ("1_T1/NIFTI/T1", "2_T1GD/NIFTI/T1GD", "3_T2/NIFTI/T2", "4_FLAIR/NIFTI/FLAIR", "5_MASK/NIFTI/seg")
    for number in (1, 2):
        write_as(tmp_path / "in", f"EGD-000{number}/{{}}.nii.gz", seed=number, suffixes=series)
    assert validated_together(convert(tmp_path / "in", *LABELS)) == [["EGD-0001"], ["EGD-0002"]]


def table(root, header, patients):
    rows = [f"{header},t1,t1ce,t2,flair,seg"]
    for number, cells in enumerate(patients):
        write_as(root, f"{number}/{{}}.nii.gz", seed=number)
        rows.append(",".join([cells.format("abcdef"[number]), *(f"{number}/{s}.nii.gz" for s in (*SUFFIXES, "seg"))]))
    (root / "cases.csv").write_text("\n".join(rows))
    return root / "cases.csv"


@pytest.mark.parametrize(
    ("header", "patients"),
    [
        ("patient", ["X", "", "Y", "", "Z", ""]),
        ("patient", ["001", "1", "02", "2.0", "p 3", "P 03"]),
        *((header, "XXYYZZ") for header in ("MRN", "PatientName", "subject", "Subject ID", "Hospital No.")),
    ],
)
def test_columns_that_show_the_patient_keep_the_visits_together(convert, tmp_path, header, patients):
    file = table(tmp_path, f"case,{header}", ["{}," + patient for patient in patients])
    assert validated_together(convert(file, *LABELS)) == [["a", "b"], ["c", "d"], ["e", "f"]]


def test_a_subject_and_a_visit_name_a_case(convert, tmp_path):
    file = table(tmp_path, "subject,visit", ["X,1", ",2", "Y,1", ",2"])
    assert validated_together(convert(file, *LABELS)) == [["X_1", "X_2"], ["Y_1", "Y_2"]]


def test_a_blank_patient_among_repeated_ones_is_asked_about(convert, tmp_path):
    file = table(tmp_path, "case,patient", ["{},X", "{},X", "{},Y", "{},", "{},NA"])
    assert "--similar-names" in convert(file, *LABELS, fails=True)
    assert validated_together(convert(file, *LABELS, "--similar-names", "same-patient")) == [
        ["a", "b"],
        ["c", "d"],
        ["e"],
    ]


def test_only_groups_with_a_new_case_are_asked_about(tmp_path):
    found = find_labelled([read_source(write_visits(tmp_path, "P{p}_{v}_{}"))], ConversionOptions(editions=["2021"]))
    cases = {case.name: case for case in found.cases}
    assert len(PatientIndex.of_cases(cases, {}, {}, similar_names=None, settled=cases).patients) == 6
    with pytest.raises(MMSCAError, match=r"\(1 such groups\): P3_1, P3_2"):
        PatientIndex.of_cases(cases, {}, {}, similar_names=None, settled=cases.keys() - {"P3_2"})


def test_a_report_counts_patients_and_finds_leaks_by_the_same_names(mmsca, tmp_path):
    folds = {0: ["sub-01_ses-1", "sub-02_ses-1"], 1: ["sub-01_ses-2"]}
    model = write_model(tmp_path, "nnUNetTrainer", folds=folds)
    splits = [{"train": folds[1 - fold], "val": folds[fold]} for fold in folds]
    next(tmp_path.glob("nnUNet_preprocessed/*")).joinpath("splits_final.json").write_text(json.dumps(splits))
    mmsca("compare", model, "-o", tmp_path / "report")
    text = (tmp_path / "report/report.md").read_text()
    assert "3 scans of 2 patients" in text and "The folds leak patients" in text


def found_in(root, patterns, suffixes=SUFFIXES):
    """Only the names matter. Each pattern is a visit of three patients."""
    for number, (pattern, patient) in enumerate(itertools.product(patterns, (1, 2, 3))):
        for suffix in suffixes:
            path = root / (pattern.format(suffix, p=patient, name=("", "Smith", "Jones", "Li")[patient]) + ".nii.gz")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{number} {suffix}")
    found = find_scans([read_source(root)], channels=CHANNELS, numbering=None)
    assert not found.problems
    return {case.name: case for case in found.cases}


@pytest.mark.parametrize(
    "patterns",
    [
        ("P{p}_baseline_{}", "P{p}_recurrence_{}"),
        ("{name}/2019-01-01/{}", "{name}/2020-02-02/{}"),
        ("P{p}_01-02-2019_{}", "P{p}_03-04-2020_{}"),
        ("P{p}_a_brain_{}", "P{p}_b_brain_{}"),
        ("P{p}v1_{}", "P{p}v2_{}"),
        ("P{p}_{}", "P{p}_2_{}"),
        ("P{p}/MR10{p}/NIFTI/MR10{p}_{}", "P{p}/MR20{p}/NIFTI/MR20{p}_{}"),
        ("2019/P{p}/{}", "2020/P{p}/{}"),
        ("pre_P{p}_{}", "post_P{p}_{}"),
        ("P{p}/ses-1/anat/ses-1_{}", "P{p}/ses-2/anat/ses-2_{}"),
        ("sub-0{p}_run-1_{}", "sub-0{p}_run-2_{}"),
    ],
)
def test_visits_are_joined_or_asked_about_but_never_parted_in_silence(tmp_path, patterns):
    cases = found_in(tmp_path, patterns)
    joined = PatientIndex.of_cases(cases, {}, {}, similar_names="same-patient").patients
    owners = [{int(cases[name].files[0].read_text().split()[0]) % 3 for name in names} for names in joined]
    assert sorted(map(len, joined)) == [2, 2, 2] and all(len(each) == 1 for each in owners)
    with suppress(MMSCAError):
        assert PatientIndex.of_cases(cases, {}, {}, similar_names=None).patients == joined


@pytest.mark.parametrize("pattern", ["P{p}/MRI/{}", "P{p}/brain_{}"])
def test_a_case_without_a_name_of_its_own_gets_its_patients(tmp_path, pattern):
    assert list(found_in(tmp_path, [pattern])) == ["P1", "P2", "P3"]


@pytest.mark.parametrize(
    ("plain", "contrast"),
    [("T1w", "ce-gad_T1w"), ("ce-UNENHANCED_T1w", "ce-GADOLINIUM_T1w"), ("acq-pre_T1w", "acq-mpragegd_T1w")],
)
def test_bids_entities_tell_the_two_t1s_apart(tmp_path, plain, contrast):
    suffixes = (plain, contrast, "T2w", "FLAIR", "desc-brain_T2w")
    images = found_in(tmp_path, ["sub-0{p}/anat/sub-0{p}_{}"], suffixes)["sub-01"].images
    assert [path.read_text().split()[1] for path in images.values()] == list(suffixes[:4])


def test_a_row_without_its_record_number_is_linked_by_its_name(convert, tmp_path):
    file = table(tmp_path, "case,MRN,PatientName", ["{},1.1,X", "{},,X", "{},1.01,Y"])
    assert validated_together(convert(file, *LABELS)) == [["a", "b"], ["c"]]
