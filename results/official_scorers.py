"""Scores the same masks with `evaluate` and with the organisers' scorers, and prints the gaps and the times.

Usage: python results/official_scorers.py REFERENCES PREDICTIONS BRATS_2024_METRICS [EDITION...]

The masks have BraTS 2020's names and labels, and are relabelled for each task. BRATS_2024_METRICS is a clone of
rachitsaluja/BraTS-2024-Metrics. The packages brats-evaluation and medpy must be installed.
"""

import importlib
import io
import json
import math
import os
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pandas as pd

from nnunet_mmmsca.scoring.evaluate import evaluate

EDITIONS = {  # The scorer, the values for 2020's labels 0 to 4, and that for half of the necrosis.
    "2024-GLI": ("GLI", [0, 1, 2, 0, 3], 4),
    "2024-SSA": ("SSA", [0, 1, 2, 0, 3], 1),
    "2024-PED": ("PED", [0, 2, 4, 0, 1], 3),
    "2024-MET": ("MET", [0, 1, 2, 0, 3], 1),
    "2025-MEN": ("MEN", [0, 1, 2, 0, 3], 1),
    "2024-MEN-RT": ("MEN_RT", [0, 1, 0, 0, 1], 1),
    "2026-MET": ("mets", [0, 1, 2, 0, 3], 4),
    "2026-PED": ("ped", [0, 2, 4, 0, 1], 3),
    "2026-GoAT": ("GoAT", [0, 1, 2, 0, 3], 1),
}
COLUMNS = {  # Ours, with the names that the scorers of 2024 and 2026 give them.
    "dice": ("Legacy_Dice", "global_dsc"),
    "hd95": ("Legacy_HD95", "global_hd95"),
    "surface_dice": ("Legacy NSD @ 1.0", None),
    "surface_dice_05": ("Legacy NSD @ 0.5", "global_nsd"),
    "sensitivity": ("Sensitivity", None),
    "lesion_dice": ("LesionWise_Score_Dice", "lesionwise_dsc_mean"),
    "lesion_hd95": ("LesionWise_Score_HD95", "lesionwise_hd95_mean"),
    "lesion_surface_dice": ("LesionWise_Score_NSD @ 1.0", "lesionwise_nsd_mean"),
    "lesion_surface_dice_05": ("LesionWise_Score_NSD @ 0.5", None),
    "lesions_found": ("Num_TP", "all_instance_tp"),
    "lesions_missed": ("Num_FN", "all_instance_fn"),
    "lesions_false": ("Num_FP", "all_instance_fp"),
}
REGIONS = {"NETC": "NCR", "SNFH": "ED"}
MARGIN = 6  # Masks are cropped, which spares the official scorers most of their work.


def write_masks(references, predictions, edition):
    _, values, other = EDITIONS[edition]
    for file in sorted(predictions.glob("*.nii.gz")):
        images = nibabel.load(references / file.name.replace(".nii", "_seg.nii")), nibabel.load(file)
        masks = [np.asarray(image.dataobj).astype(np.uint8) for image in images]
        inside = np.nonzero(masks[0] | masks[1]) if np.any(masks) else [[0]] * 3
        box = tuple(slice(max(0, min(axis) - MARGIN), max(axis) + 1 + MARGIN) for axis in inside)
        for side, mask in zip(("reference", "prediction"), masks, strict=True):
            labels = np.array(values, np.uint8)[mask]
            labels[len(mask) // 2 :][mask[len(mask) // 2 :] == 1] = other
            Path(side).mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(labels[box], images[0].affine), f"{side}/case{file.name[-10:]}")


def scorer_of_2024(task):
    module = importlib.import_module(f"metrics_{task}")
    # For a whole region's HD95 and sensitivity, most of them pass lesion numbers where a mask belongs.
    sensitivity, distances = module.get_sensitivity_and_specificity, module.surface_distance.compute_surface_distances
    module.get_sensitivity_and_specificity = lambda **masks: sensitivity(**{k: v > 0 for k, v in masks.items()})
    module.surface_distance = SimpleNamespace(
        compute_surface_distances=lambda one, other, spacing: distances(one > 0, other > 0, spacing),
        compute_robust_hausdorff=module.surface_distance.compute_robust_hausdorff,
    )

    def score(name):
        table = module.get_LesionWiseResults(
            f"prediction/{name}", f"reference/{name}", f"BraTS-{task.replace('_', '-')}"
        )
        rows = (table[0] if isinstance(table, tuple) else table).set_index("Labels")
        return {(region, ours): row[theirs] for region, row in rows.iterrows() for ours, (theirs, _) in COLUMNS.items()}

    return score


def scorer_of_2026(task):
    import brats_evaluation as official
    from panoptica import Panoptica_Evaluator

    evaluator = Panoptica_Evaluator.load_from_config(str(official.config_path(task)))

    def score(name):
        result = official.evaluate_single_exam(f"prediction/{name}", f"reference/{name}", name, evaluator)
        Path("result.json").write_text(json.dumps({"metrics": [result]}, default=float))
        if task == "mets":
            official.parse_mets_results("result.json", 20, 0.1, "result.csv")
        else:
            official.parse_seg_results("result.json", "result.csv")
        row, regions = pd.read_csv("result.csv").iloc[0], result.keys() - {"subject_name"}
        scores = {
            (r.upper(), ours): row[f"{theirs}_{r}"] for r in regions for ours, (_, theirs) in COLUMNS.items() if theirs
        }
        return {key: 373 if value == math.inf else value for key, value in scores.items()}

    return score


def compare(edition):
    score = (scorer_of_2026 if edition.startswith("2026") else scorer_of_2024)(EDITIONS[edition][0])
    start = time.process_time()
    ours = evaluate(
        *map(Path, ("reference", "prediction", "ours.csv")), reference_labels=edition, prediction_labels=edition
    )
    middle, ours = time.process_time(), ours.set_index(["case", "region"])
    with redirect_stdout(io.StringIO()):
        theirs = {case: score(f"{case}.nii.gz") for case in ours.index.unique("case")}
    seconds, gaps = np.diff([start, middle, time.process_time()]) / len(theirs), []
    for case, scores in theirs.items():
        for (region, column), value in scores.items():
            if (key := (case, REGIONS.get(region, region))) in ours.index:
                pair = np.array([ours.loc[key, column], value], float)
                gaps.append(0 if np.isnan(pair).all() else np.nan_to_num(abs(pair[0] - pair[1]), nan=math.inf))
                if gaps[-1] > 1e-6:
                    print(f"{edition} {case} {region} {column}: {pair[0]} against {pair[1]}", file=sys.stderr)
    timing = f"{seconds[1]:.2f} | {seconds[0]:.2f} | {seconds[1] / seconds[0]:.1f}×"
    print(f"| {edition} | {len(gaps):,} | {max(gaps):.0e} | {timing} |", flush=True)


def main(references, predictions, clone, *editions):
    warnings.simplefilter("ignore")
    vars(np)["Inf"] = np.inf  # The scorers of 2024 were written for NumPy 1.
    references, predictions, clone = (Path(each).absolute() for each in (references, predictions, clone))
    sys.path.insert(0, str(clone))
    for name in [name for name in sys.modules if name.startswith("surface_distance")]:
        del sys.modules[name]  # The clone has its own copy.
    print("| Edition | Values | Largest gap | Official, core-seconds a case | Ours | Speed |")
    for edition in editions or EDITIONS:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)  # The scorers of 2024 write their own files here.
            write_masks(references, predictions, edition)
            compare(edition)


if __name__ == "__main__":
    main(*sys.argv[1:])
