"""The plans and `dataset.json` of five public models, with random weights, beside nnUNetv2_predict."""

import json
import shutil

import numpy as np
import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mmmsca.brats.phantoms import write_phantom
from nnunet_mmmsca.training.lookup import planned_network

from downloads import as_nnunet
from helpers import REAL_DATA, edit, run, voxels

pytestmark = [pytest.mark.real_cases, pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the real plans")]


@pytest.mark.parametrize(
    ("name", "order", "labels"),
    [  # The channels, and BraTS 2024's label for each value that nnU-Net writes.
        ("winner2023_gli", "t1ce t1 flair t2", [0, 2, 1, 3]),
        ("winner2024_gli_real", "t1ce t1 flair t2", [0, 2, 1, 3, 4]),
        ("goat2026_resencM", "t1 t1ce t2 flair", [0, 1, 2, 3]),
        ("imfuse_mam", "t2 t1ce t1 flair", [0, 2, 1, 3]),
        ("task01_resencL", "flair t1 t1ce t2", [0, 2, 1, 3]),
    ],
)
def test_the_mask_is_nnunets_in_the_right_labels(mmsca, tmp_path, name, order, labels):
    model = shutil.copytree(REAL_DATA / "models" / name, tmp_path / "model", copy_function=shutil.copyfile)
    model.chmod(0o755)
    edit(
        model / "plans.json", lambda p: p["configurations"]["3d_fullres"].update(patch_size=[64] * 3, spacing=[4.0] * 3)
    )
    plans, dataset = (json.loads((model / f"{file}.json").read_text()) for file in ("plans", "dataset"))
    manager = PlansManager(plans)
    weights = planned_network(nnUNetTrainer, manager, manager.get_configuration("3d_fullres"), dataset).state_dict()
    entries = {
        "network_weights": weights,
        "init_args": {"configuration": "3d_fullres"},
        "trainer_name": "nnUNetTrainer",
    }
    (model / "fold_0").mkdir()
    torch.save(entries | {"inference_allowed_mirroring_axes": None}, model / "fold_0/checkpoint_final.pth")
    case = write_phantom(tmp_path / "scans", "BraTS2021_00100", seed=0, shape=(60, 60, 40))
    numbered, shared = as_nnunet(case, tmp_path / "numbered", order.split()), ("-m", model, "-f", 0, "-device", "cpu")
    run("nnUNetv2_predict_from_modelfolder", "-i", numbered, "-o", tmp_path / "theirs", *shared, "-npp", 1, "-nps", 1)
    mmsca("predict", case, "-o", tmp_path / "ours", *shared, "--tiles", "--edition", 2024)
    ours, theirs = (voxels(tmp_path / side / f"{case.name}.nii.gz") for side in ("ours", "theirs"))
    assert len(np.unique(ours)) > 2 and (np.array(labels)[theirs] != ours).mean() < 1e-4
