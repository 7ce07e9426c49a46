"""What a value or a channel means is known from all the evidence, or the command refuses."""

import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from nnunet_mmmsca import Segmenter
from nnunet_mmmsca.brats.convert import was_made_from
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.phantoms import write_phantom
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.brats.sources import read_source

from downloads import SUFFIXES, as_nnunet, move
from helpers import REAL_DATA, edit, rewrite, voxels
from results_folders import REGION_LABELS, mask, save, write_model

CASE, NEW = "BraTS2021_00100", "BraTS-GLI-00001-000"
SWAP = np.uint8([0, 2, 1, 3])
NNUNET = {"labels": REGION_LABELS, "regions_class_order": [1, 2, 3]}
BRATS_REGIONS = {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [1, 3], "enhancing tumor": [3]}
CLASSES = {"background": 0, "edema": 1, "necrosis": 2, "enhancing": 3}


def quoted(labels):
    return {name: list(map(str, v)) if isinstance(v, list) else str(v) for name, v in labels.items()}


def describe(folder, dataset):
    (folder / "dataset.json").write_text(json.dumps(dataset))


@pytest.fixture
def evaluate(mmsca, tmp_path):
    """Against `mask()` as a download has it."""
    save(tmp_path / "download" / f"{NEW}-seg.nii.gz", SWAP[mask()])

    def call(prediction, *flags, reference="download", fails=False):
        output = mmsca("evaluate", tmp_path / reference, prediction, "-o", tmp_path / "s.csv", *flags, fails=fails)
        return output if fails else pd.read_csv(tmp_path / "s.csv").set_index("region")["dice"].to_dict()

    return call


@pytest.mark.parametrize("dataset", [{"labels": quoted(CLASSES)}, NNUNET | {"labels": quoted(REGION_LABELS)}])
def test_values_in_quotes_are_numbers(evaluate, tmp_path, dataset):
    save(tmp_path / "raw/labelsTr" / f"{NEW}.nii.gz", mask())
    save(tmp_path / "empty" / f"{NEW}.nii.gz", 0 * mask())
    describe(tmp_path / "raw", dataset)
    describe(tmp_path / "empty", dataset)
    assert set(evaluate(tmp_path / "raw/labelsTr").values()) == {1}
    assert set(evaluate(tmp_path / "empty", reference="raw/labelsTr").values()) == {0}


def rearranged(model, labels, outputs=(0, 1, 2), order=(1, 2, 3)):
    """The same network, with its WT, TC and ET as these `outputs` and under these `labels`."""
    names = ["background", *(list(labels)[1 + output] for output in outputs)]
    declared = {"labels": {name: labels[name] for name in names}, "regions_class_order": list(order)}
    edit(model / "dataset.json", lambda dataset: dataset.update(declared))
    checkpoint = torch.load(file := model / "fold_0/checkpoint_final.pth", weights_only=False)
    weights = checkpoint["network_weights"]
    weights |= {name: weight[list(outputs)] for name, weight in weights.items() if "seg_layers" in name}
    torch.save(checkpoint, file)
    return model


@pytest.mark.parametrize(
    ("labels", "outputs", "order"),
    [
        (BRATS_REGIONS, (0, 1, 2), (1, 2, 3)),
        (REGION_LABELS, (2, 1, 0), (3, 2, 1)),
        (quoted(BRATS_REGIONS), (1, 2, 0), "123"),
    ],
)
def test_a_model_paints_from_its_regions_whatever_their_order(model, copy_model, case, labels, outputs, order):
    other, expected = rearranged(copy_model(to="other"), labels, outputs, order), Segmenter(model, mirror=False)(case)
    assert {2, 4} <= set(np.unique(expected.dataobj))
    assert np.array_equal(Segmenter(other, mirror=False)(case).dataobj, expected.dataobj)
    together = np.asarray(Segmenter([other, model], mirror=False)(case).dataobj)
    assert (together != expected.dataobj).sum() < 0.05 * np.count_nonzero(expected.dataobj)


@pytest.mark.parametrize("values", list(itertools.permutations((1, 2, 3))))
@pytest.mark.parametrize("outputs", list(itertools.permutations(range(3))))
def test_any_numbering_and_order_of_regions_gives_the_tissues(values, outputs):
    regions = [("whole tumor", values), ("tumor core", values[1:]), ("enhancing tumor", values[2:])]
    labels = {"background": 0} | {regions[index][0]: list(regions[index][1]) for index in outputs}
    scheme = LabelScheme.of_dataset({"labels": labels, "regions_class_order": [1, 2, 3]})
    certain = np.float32([np.arange(4) > index for index in outputs])
    assert (
        scheme.segment(certain).tolist() == scheme.tissue_probabilities(certain).argmax(axis=0).tolist() == [0, 1, 2, 3]
    )


@pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the public models")
def test_the_public_models_of_regions_paint_oedema_necrosis_and_enhancing_tumour():
    datasets = [json.loads(file.read_text()) for file in REAL_DATA.glob("models/*/dataset.json")]
    schemes = [LabelScheme.of_dataset(dataset) for dataset in datasets if "regions_class_order" in dataset]
    assert [[scheme.labels[value] for value in scheme.regions_class_order[:3]] for scheme in schemes] == [[1, 2, 3]] * 3


def test_nnunets_own_masks_follow_its_painting_order_or_are_refused(evaluate, tmp_path):
    """It wrote 1 for oedema here, although the references of that dataset have 1 for necrosis."""
    save(tmp_path / "out" / f"{NEW}.nii.gz", mask())
    describe(tmp_path / "out", NNUNET | {"labels": BRATS_REGIONS})
    assert set(evaluate(tmp_path / "out").values()) == {1}
    describe(tmp_path / "out", {"labels": dict(reversed(REGION_LABELS.items())), "regions_class_order": [3, 2, 1]})
    assert "paints one region over another" in evaluate(tmp_path / "out", fails=True)


def test_a_split_decathlon_case_is_read_in_the_order_of_its_dataset_json_or_refused(predict, case, tmp_path):
    expected, order = voxels(predict(case, "--edition", "Decathlon") / f"{CASE}.nii.gz"), ("flair", *SUFFIXES[:3])
    scans = as_nnunet(case, tmp_path / "task/scans", order, name="BRATS_001")
    assert "dataset.json" in predict(scans, fails=True)
    for folder in (scans.parent, scans):
        describe(folder, {"channel_names": dict(enumerate(["FLAIR", "T1w", "t1gd", "T2w"]))})
        assert np.array_equal(voxels(predict(scans, to=folder.name + "_out") / "BRATS_001.nii.gz"), expected)
        (folder / "dataset.json").unlink()


def test_a_name_that_contradicts_the_dataset_json_is_refused_until_a_flag_chooses(evaluate, tmp_path):
    save(tmp_path / "out" / f"{NEW}-seg.nii.gz", mask())
    describe(tmp_path / "out", NNUNET)
    message = evaluate(tmp_path / "out", fails=True)
    assert all(part in message for part in ("1 oedema", "1 necrosis", "by its name", "--prediction-labels"))
    assert set(evaluate(tmp_path / "out", "--prediction-labels", "nnunet").values()) == {1}


def test_conversion_weighs_the_same_evidence(convert, tmp_path):
    folder = write_phantom(tmp_path / "in", NEW, seed=0)
    rewrite(seg := folder / f"{NEW}-seg.nii.gz", lambda labels: SWAP[labels])
    expected, flag = voxels(seg), ("--label-map", "1=oedema,2=necrosis,3=enhancing")
    assert "disagrees" in convert(folder.parent, *flag, fails=True)
    describe(folder.parent, NNUNET)
    assert "disagrees" in convert(folder.parent, "--skip-bad", fails=True)
    assert np.array_equal(voxels(convert(folder.parent, *flag) / f"labelsTr/{NEW}.nii.gz"), expected)
    move(seg, folder.parent / f"masks/{NEW}.nii.gz")
    assert np.array_equal(voxels(convert(folder.parent) / f"labelsTr/{NEW}.nii.gz"), expected)
    (folder.parent / "dataset.json").unlink()
    assert "--label-map" in convert(folder.parent, fails=True)
    assert np.array_equal(voxels(convert(folder.parent, *flag) / f"labelsTr/{NEW}.nii.gz"), expected)


def test_a_stored_dataset_stays_current_although_its_sources_would_now_be_questioned(convert, tmp_path):
    folder = write_phantom(tmp_path / "in", NEW, seed=0)
    dataset = convert(folder)
    move(folder / f"{NEW}-seg.nii.gz", folder.parent / f"masks/{NEW}.nii.gz")
    assert was_made_from(dataset, [read_source(folder.parent)], ConversionOptions())


def test_a_flag_cannot_overrule_a_name_a_dataset_json_or_an_unedited_header(mmsca, evaluate, predict, case, tmp_path):
    save(tmp_path / "own" / f"{NEW}.nii.gz", mask())
    describe(tmp_path / "own", NNUNET)
    assert "by its name" in evaluate(tmp_path / "own", "--reference-labels", "nnunet", fails=True)
    assert "dataset.json" in evaluate(tmp_path / "own", "--prediction-labels", "2023", fails=True)
    arguments = ("evaluate", case, predict(case), "-o", tmp_path / "t.csv", "--prediction-labels")
    assert "by its header" in mmsca(*arguments, "nnunet", fails=True)
    mmsca(*arguments, "2020")


def test_models_of_different_datasets_are_compared_only_on_request(mmsca, tmp_path):
    regions, classes = write_model(tmp_path / "a", "Regions"), write_model(tmp_path / "b", "Classes", labels=CLASSES)
    arguments = ("compare", regions, classes, "-o", tmp_path / "report")
    assert "Classes on Dataset137_BraTS2021 with classes" in mmsca(*arguments, fails=True)
    mmsca(*arguments, "--allow-different-datasets")
    assert "trained on different datasets" in (tmp_path / "report/report.md").read_text()
    more = shutil.copytree(regions, regions.with_name("More__nnUNetPlans__3d_fullres"))
    for model, count in ((regions, 369), (more, 1251)):
        edit(model / "dataset.json", lambda dataset, count=count: dataset.update(numTraining=count))
    assert "of 1251 cases" in mmsca("compare", regions, more, "-o", tmp_path / "report", fails=True)


@pytest.mark.parametrize("folder", ["submission", f"train/{NEW}"])
def test_a_dataset_json_further_off_casts_doubt_on_a_name(evaluate, tmp_path, folder):
    save(tmp_path / "own" / folder / f"{NEW}-seg.nii.gz", mask())
    describe(tmp_path / "own", NNUNET)
    assert "disagrees" in evaluate(tmp_path / "own", fails=True)


def test_channels_follow_a_dataset_json_above_the_cases_or_are_refused_if_it_is_unclear(predict, case, tmp_path):
    scans = as_nnunet(case, tmp_path / "task/imagesTs" / CASE, SUFFIXES[::-1]).parent
    describe(scans.parent, {"channel_names": dict(enumerate(f"MRI_{name}" for name in SUFFIXES[::-1]))})
    assert "calls its channels MRI_flair" in predict(scans, fails=True)
    describe(scans.parent, {"channel_names": dict(enumerate(SUFFIXES[::-1]))})
    assert np.array_equal(*(voxels(predict(each, to=each.name) / f"{CASE}.nii.gz") for each in (scans, case)))


@pytest.mark.parametrize("content", [[{"image": "a"}], {"modality": "MRI"}])
def test_another_tools_dataset_json_is_no_evidence(convert, case, content):
    describe(case.parent, content)
    assert (convert(case.parent) / f"labelsTr/{CASE}.nii.gz").exists()
