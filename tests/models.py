"""A model folder for the tests of prediction, without a study: written plans, and weights fitted to phantoms."""

import json

import numpy as np
import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mmmsca.brats.dataset_json import declare_labels
from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.brats.phantoms import make_phantom
from nnunet_mmmsca.brats.volumes import bounding_box
from nnunet_mmmsca.training.lookup import find_trainer, planned_network

from helpers import DATASET, architecture

PATCH, STEPS = 16, 150
CONFIGURATION = {
    "data_identifier": "data",
    "preprocessor_name": "DefaultPreprocessor",
    "batch_size": 2,
    "patch_size": [PATCH] * 3,
    "spacing": [6.0] * 3,
    "normalization_schemes": ["ZScoreNormalization"] * 4,
    "use_mask_for_norm": [True] * 4,
    "architecture": architecture(widths=(8, 16, 32)),
    **{f"resampling_fn_{step}": "resample_data_or_seg_to_shape" for step in ("data", "seg", "probabilities")},
    "resampling_fn_data_kwargs": {"is_seg": False, "order": 3},
    "resampling_fn_seg_kwargs": {"is_seg": True, "order": 1},
    "resampling_fn_probabilities_kwargs": {"is_seg": False, "order": 1},
}
PLANS = {
    "dataset_name": DATASET,
    "plans_name": "nnUNetPlans",
    "image_reader_writer": "NibabelIOWithReorient",
    "label_manager": "LabelManager",
    "transpose_forward": [0, 1, 2],
    "transpose_backward": [0, 1, 2],
    "foreground_intensity_properties_per_channel": {channel: {} for channel in "0123"},
    "configurations": {"3d_fullres": CONFIGURATION},
}
DATASET_JSON = {
    "channel_names": {str(number): name for number, name in enumerate(CHANNELS)},
    "file_ending": ".nii.gz",
    **declare_labels("regions"),
}


def write_fitted_model(results, trainer):
    """Fold 0 of a model that segments phantoms. The same seed gives the same weights."""
    model, plans = results / DATASET / f"{trainer}__nnUNetPlans__3d_fullres", PlansManager(PLANS)
    torch.manual_seed(0)
    network = planned_network(find_trainer(trainer), plans, plans.get_configuration("3d_fullres"), DATASET_JSON)
    _fit(network)
    checkpoint = {
        "network_weights": network.state_dict(),
        "init_args": {"configuration": "3d_fullres"},
        "trainer_name": trainer,
        "inference_allowed_mirroring_axes": (0, 1, 2),
    }
    (model / "fold_0").mkdir(parents=True)
    torch.save(checkpoint, model / "fold_0/checkpoint_final.pth")
    (model / "plans.json").write_text(json.dumps(PLANS))
    (model / "dataset.json").write_text(json.dumps(DATASET_JSON))
    return model


def _fit(network):
    cases, random = [_normalised(seed) for seed in range(8)], np.random.default_rng(0)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS)
    for _ in range(STEPS):
        images, regions = torch.stack([_patch(cases[random.integers(8)], random) for _ in range(2)]).split([4, 3], 1)
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(network(images), regions).backward()
        optimizer.step()
        schedule.step()


def _normalised(seed):
    """The four sequences as nnU-Net preprocesses them, and then WT, TC and ET."""
    images, tissues = make_phantom(seed, (40, 40, 26))
    brain = images[0] > 0
    channels = [(image - image[brain].mean()) / image[brain].std() * brain for image in images]
    case = np.array([*channels, *(tissues >= value for value in (1, 2, 3))], np.float32)
    return torch.from_numpy(case[(slice(None), *bounding_box(brain))]).permute(0, 3, 2, 1)


def _patch(case, random):
    starts = [random.integers(size - PATCH + 1) for size in case.shape[1:]]
    patch = case[(slice(None), *(slice(start, start + PATCH) for start in starts))]
    return patch.flip([axis for axis in (1, 2, 3) if random.random() < 0.5])
