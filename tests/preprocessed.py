"""A preprocessed dataset written by nnU-Net's own code, without the start-up time of its commands."""

import json

import numpy as np
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mmmsca.brats.phantoms import make_phantom

from helpers import DATASET, FOLDERS, architecture

REGIONS = {"labels": {"background": 0, "WT": [1, 2, 3], "TC": [2, 3], "ET": 3}, "regions_class_order": [1, 2, 3]}
CLASSES = {"labels": {"background": 0, "a": 1, "b": 2, "c": 3}}
SHAPES = [(26, 30, 28), (31, 27, 33), (12, 34, 20), (28, 28, 28), (25, 29, 27)]  # One is smaller than the patch.
THICK = {"kernel_sizes": [[1, 3, 3], [1, 3, 3], [3, 3, 3]], "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]]}
CONFIGURATIONS = {
    "3d": {"patch_size": [16, 20, 16], "architecture": architecture()},
    "2d": {"patch_size": [24, 20], "architecture": architecture(axes=2)},
    "thick": {"patch_size": [4, 24, 24], "architecture": architecture(**THICK)},
}


def with_ignore(dataset):
    return dataset | {"labels": dataset["labels"] | {"ignore": 4}}


def write_preprocessed(root, dataset=REGIONS, **settings):
    """Returns the plans and `dataset.json`. Every configuration gets `settings`."""
    folder = root / "nnUNet_preprocessed" / DATASET
    (folder / "data").mkdir(parents=True)
    dataset = dataset | {"channel_names": dict.fromkeys("0123", "MR"), "file_ending": ".nii.gz"}
    shared = {
        "data_identifier": "data",
        "batch_size": 2,
        "batch_dice": False,
        "use_mask_for_norm": [True, True, False, True],
        "normalization_schemes": ["ZScoreNormalization"] * 4,
        "num_epochs": 3,
        "num_iterations_per_epoch": 4,
        "num_val_iterations_per_epoch": 2,
    }
    configurations = {name: shared | entries | settings for name, entries in CONFIGURATIONS.items()}
    plans = {"dataset_name": DATASET, "plans_name": "nnUNetPlans", "configurations": configurations}
    manager = PlansManager(plans).get_label_manager(dataset)
    sampled = list(manager.foreground_regions if manager.has_regions else manager.foreground_labels)
    sampled += [[-1, *manager.all_labels]] * manager.has_ignore_label
    for seed, shape in enumerate(SHAPES):
        images, tissues = make_phantom(seed, shape)
        labels = np.where(images[0] > 0, tissues.astype(np.int8), np.int8(-1))[None]
        if manager.has_ignore_label:
            labels[:, :, ::5] = 4
        locations = {"class_locations": DefaultPreprocessor._sample_foreground_locations(labels, sampled)}
        exact_in_float16 = (images / 256).astype(np.float16).astype(np.float32)
        blocks = (1, 8, 8, 8)
        nnUNetDatasetBlosc2.save_case(exact_in_float16, labels, locations, str(folder / f"data/{seed}"), blocks, blocks)
    for name, content in {"nnUNetPlans": plans, "dataset": dataset, "dataset_fingerprint": {}}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return plans, dataset


def trainer_factory(root, monkeypatch):
    """Makes trainers as `nnUNetv2_train` does. Those of one factory share their dataset."""
    for name in FOLDERS:
        monkeypatch.setenv(name, str(root / name))
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    written = []

    def make(kind, configuration="3d", *, dataset=REGIONS, device="cpu", fold=0, **settings):
        written[:] = written or write_preprocessed(root, dataset)
        plans, described = json.loads(json.dumps(written))
        plans["configurations"][configuration] |= settings
        return kind(plans | {"continue_training": False}, configuration, fold, described, torch.device(device))

    return make
