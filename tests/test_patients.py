"""A patient's visits stay together, however they are named, and two patients are never merged."""

import json

import pytest
from downloads import SUFFIXES, write_as
from hypothesis import given
from hypothesis import strategies as st
from results_folders import write_model

from nnunet_mmmsca.brats.cases import find_labelled
from nnunet_mmmsca.brats.names import patient_of
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.patients import PatientIndex
from nnunet_mmmsca.brats.sources import read_source
from nnunet_mmmsca.errors import MMSCAError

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
