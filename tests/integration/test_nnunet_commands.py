"""nnU-Net's own commands with our trainers."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.inference.segmenter import Segmenter
from nnunet_mmmsca.nnunet.config import Schedule
from nnunet_mmmsca.nnunet.folders import ModelFolder
from nnunet_mmmsca.postprocessing.thresholds import Thresholds

from helpers import DATASET, add_configuration, rewrite, run, voxels

CONFIGURATION = "3d_fullres_tiny_2epochs"
CASE = "BraTS2021_Phantom_000"
BRIEF = {"num_epochs": 2, "num_iterations_per_epoch": 2, "num_val_iterations_per_epoch": 1}
PREDICT = ("-f", 0, "-device", "cpu", "-npp", 0, "-nps", 0, "--disable_tta")


def model(root, trainer, configuration=CONFIGURATION):
    return root / "nnUNet_results" / DATASET / f"{trainer}__nnUNetPlans__{configuration}"


def train(root, trainer, configuration, *flags, **options):
    return run("nnUNetv2_train", 1, configuration, 0, "-tr", trainer, "-device", "cpu", *flags, root=root, **options)


def dice(first, second):
    first, second = voxels(first) > 0, voxels(second) > 0
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.mark.slow
def test_train_from_pretrained_weights_then_continue_then_validate(study):
    add_configuration(study, "brief", inherits_from=CONFIGURATION, **BRIEF)
    fold = model(study, "MMSCATrainer", "brief") / "fold_0"
    source = model(study, "MMSCATrainer") / "fold_0" / "checkpoint_final.pth"
    train(study, "MMSCATrainer", "brief", "-pretrained_weights", source)
    weights = [torch.load(path, weights_only=False)["network_weights"] for path in (source, fold / source.name)]
    assert torch.cosine_similarity(*(each["encoder.stems.block.conv.weight"].flatten() for each in weights), 0) > 0.95

    (fold / "checkpoint_final.pth").rename(fold / "checkpoint_latest.pth")
    add_configuration(study, "brief", inherits_from=CONFIGURATION, **BRIEF | {"num_epochs": 3})
    output = train(study, "MMSCATrainer", "brief", "--c")
    assert "Epoch 2" in output and "Epoch 1" not in output

    shutil.rmtree(fold / "validation")
    assert "Epoch" not in train(study, "MMSCATrainer", "brief", "--val", "--npz")
    assert len(list((fold / "validation").glob("*.npz"))) == 3


@pytest.mark.slow
def test_predict_export_import_and_ensemble_with_the_baseline(study, tmp_path):
    raw, scans, elsewhere = study / "nnUNet_raw" / DATASET, tmp_path / "scans", tmp_path / "elsewhere"
    scans.mkdir()
    for path in (raw / "imagesTr").glob(f"{CASE}_*"):
        shutil.copy(path, scans)
    which = ("-d", 1, "-c", CONFIGURATION, "-tr", "MMSCATrainer")
    run("nnUNetv2_export_model_to_zip", *which, "-f", 0, "-o", tmp_path / "model.zip", root=study)
    run("nnUNetv2_install_pretrained_model_from_zip", tmp_path / "model.zip", root=elsewhere)
    predict = ("-i", scans, "--save_probabilities", *PREDICT)
    run("nnUNetv2_predict", *which, *predict, "-o", tmp_path / "ours", root=elsewhere)
    baseline = ("-m", model(study, "StockTrainer"), "-npp", 1, "-nps", 1)
    run("nnUNetv2_predict_from_modelfolder", *predict, *baseline, "-o", tmp_path / "stock")
    run("nnUNetv2_ensemble", "-i", tmp_path / "ours", tmp_path / "stock", "-o", tmp_path / "both", "-np", 1)
    for folder in ("ours", "stock", "both"):
        assert dice(tmp_path / folder / f"{CASE}.nii.gz", raw / "labelsTr" / f"{CASE}.nii.gz") > 0.5


@pytest.mark.slow
def test_find_best_configuration_weighs_our_model_against_the_baseline(study, mmsca):
    trainers = ("StockTrainer", "MMSCATrainer")
    run("nnUNetv2_find_best_configuration", 1, "-c", CONFIGURATION, "-tr", *trainers, "-f", 0, "-np", 1, root=study)
    information = json.loads((study / "nnUNet_results" / DATASET / "inference_information.json").read_text())
    assert sum("MMSCATrainer" in name for name in information["all_results"]) == 2


@pytest.mark.slow
def test_a_2d_dataset_of_classes_with_three_channels_and_an_ignore_label(finished_study, tmp_path):
    raw = shutil.copytree(finished_study / "nnUNet_raw" / DATASET, tmp_path / "nnUNet_raw" / DATASET)
    for path in (raw / "imagesTr").glob("*_0003.nii.gz"):
        path.unlink()
    for path in (raw / "labelsTr").iterdir():
        rewrite(path, lambda labels: np.where(np.arange(labels.shape[2]) % 2, labels, 4).astype(np.uint8))
    dataset = {
        "channel_names": {"0": "a", "1": "b", "2": "c"},
        "labels": {"background": 0, "x": 1, "y": 2, "z": 3, "ignore": 4},
        "numTraining": 15,
        "file_ending": ".nii.gz",
    }
    (raw / "dataset.json").write_text(json.dumps(dataset))
    run("nnUNetv2_plan_and_preprocess", "-d", 1, "-c", "2d", "-np", 1, "-npfp", 1, root=tmp_path, nnUNet_n_proc_DA="1")
    add_configuration(tmp_path, "brief", inherits_from="2d", batch_size=4, **BRIEF)
    train(tmp_path, "MMSCATrainer", "brief")
    checkpoint = torch.load(
        model(tmp_path, "MMSCATrainer", "brief") / "fold_0/checkpoint_final.pth", weights_only=False
    )
    assert np.isfinite(checkpoint["logging"]["train_losses"]).all()
    assert checkpoint["network_weights"]["encoder.stems.block.conv.weight"].shape == (33, 1, 3, 3)


@pytest.mark.parametrize("epochs", [0, "5", 2.5])
def test_a_bad_schedule_in_the_plans_is_named(epochs):
    with pytest.raises(MMSCAError, match="num_epochs"):
        Schedule.from_plans({"num_epochs": epochs})


def test_thresholds_survive_zip_export(study, tmp_path, case):
    model = next((study / "nnUNet_results" / DATASET).glob("MMSCATrainer__nnUNetPlans*"))
    Thresholds(50, 100, 0.7).store(ModelFolder(model))
    which = ("-d", 1, "-c", model.name.split("__")[2], "-tr", "MMSCATrainer", "-f", 0)
    run("nnUNetv2_export_model_to_zip", *which, "-o", tmp_path / "model.zip", root=study)
    zipfile.ZipFile(tmp_path / "model.zip").extractall(tmp_path / "elsewhere")
    assert Segmenter(tmp_path / "elsewhere" / DATASET / model.name).thresholds == Thresholds(50, 100, 0.7)


@pytest.mark.slow
def test_a_rival_trains_and_predicts_with_the_stock_commands_and_with_ours(study, tmp_path):
    add_configuration(
        study, "brief", inherits_from="3d_fullres_tiny_2epochs", num_epochs=1, num_iterations_per_epoch=60
    )
    run("nnUNetv2_train", 1, "brief", 0, "-tr", "TransBTSTrainer", "-device", "cpu", root=study)
    model = study / "nnUNet_results" / DATASET / "TransBTSTrainer__nnUNetPlans__brief"
    validated = json.loads((model / "fold_0/validation/summary.json").read_text())["metric_per_case"][0][
        "prediction_file"
    ]
    (tmp_path / "scans").mkdir()
    for path in (study / "nnUNet_raw" / DATASET / "imagesTr").glob(Path(validated).name.replace(".nii.gz", "_*")):
        shutil.copy(path, tmp_path / "scans")
    ours, stock = Segmenter(model).segment(tmp_path / "scans").tissues, voxels(validated)
    assert (ours != stock).sum() < 0.05 * (stock > 0).sum()
