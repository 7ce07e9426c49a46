"""Results folders with chosen predictions, scored and laid out by nnU-Net's own code."""

import json

import nibabel
import numpy as np
from nnunetv2.evaluation.evaluate_predictions import compute_metrics, save_summary_json
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.utilities.json_export import recursive_fix_for_json_export

REGION_LABELS = {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]}
CASES = [f"BraTS2021_{number:05d}" for number in range(4)]


def mask(oedema=40, necrosis=10, enhancing=20):
    """In nnU-Net's labels. Each tissue fills the start of a slice of its own."""
    labels = np.zeros((4, 10, 10), np.uint8)
    for value, count in enumerate((oedema, necrosis, enhancing), start=1):
        labels[value].flat[:count] = value
    return labels


def save(path, labels, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(labels, np.eye(4) if affine is None else affine), path)


def write_model(root, trainer, predicted=None, *, folds=None, reference=None, labels=REGION_LABELS, epochs=1000):
    model = root / "nnUNet_results/Dataset137_BraTS2021" / f"{trainer}__nnUNetPlans__3d_fullres"
    references = root / "nnUNet_preprocessed/Dataset137_BraTS2021/gt_segmentations"
    scored = [tuple(v) if isinstance(v, list) else v for k, v in labels.items() if k not in ("background", "ignore")]
    for fold, cases in (folds or {0: CASES[:2], 1: CASES[2:]}).items():
        validation, entries = model / f"fold_{fold}" / "validation", []
        for case in cases:
            files = references / f"{case}.nii.gz", validation / f"{case}.nii.gz"
            save(files[0], mask() if reference is None else reference)
            save(files[1], mask() if predicted is None else predicted)
            entries.append(compute_metrics(*map(str, files), SimpleITKIO(), scored, labels.get("ignore")))
            recursive_fix_for_json_export(entries[-1])
        save_summary_json({"mean": {}, "metric_per_case": entries}, str(validation / "summary.json"))
        debug = {"num_epochs": str(epochs), "num_iterations_per_epoch": "250", "num_val_iterations_per_epoch": "50"}
        (validation.parent / "debug.json").write_text(json.dumps(debug))
    plans = {
        "dataset_name": "Dataset137_BraTS2021",
        "original_median_spacing_after_transp": [1.0, 1.0, 1.0],
        "configurations": {"3d_fullres": {"patch_size": [128] * 3, "spacing": [1.0] * 3}},
    }
    (model / "plans.json").write_text(json.dumps(plans))
    dataset = {"labels": labels, "file_ending": ".nii.gz", "channel_names": dict.fromkeys("0123", "MR")}
    if any(isinstance(values, list) for values in labels.values()):
        dataset["regions_class_order"] = [1, 2, 3]
    (model / "dataset.json").write_text(json.dumps(dataset))
    return model
