"""Cases in the labels of 2021, renamed and relabelled as each task and collection has them."""

import json
from dataclasses import dataclass

import nibabel
import numpy as np

from downloads import SUFFIXES
from helpers import voxels

LATE = ("t1n", "t1c", "t2w", "t2f", "seg")
ATLAS = "DeepBraTumIA-segmentation/atlas"


@dataclass(frozen=True)
class Task:
    """`path` has the case's name for {c} and each suffix for {s}. `values` are for necrosis, oedema and enhancing."""

    case: str
    path: str
    suffixes: tuple
    values: tuple = (1, 2, 4)
    extra: int = 0  # For half of the necrosis.
    rule: str = "2023-GLI"
    regions: str = "WT TC ET NCR ED"
    others: tuple = ()  # The suffixes of files that must be passed over.


TASKS = {
    "2025-MET": Task("BraTS-MET-{:05d}-000", "{c}/{c}-{s}", LATE, (1, 2, 3), 4, "2026-MET", "WT TC ET RC NCR ED"),
    "2024-PED": Task("BraTS-PED-{:05d}-000", "{c}/{c}-{s}", LATE, (2, 4, 1), 3, "2024-PED", "WT TC ET CC NCR ED"),
    "2024-MEN-RT": Task(
        "BraTS-MEN-RT-{:04d}-1", "{c}/{c}_{s}", ("", "t1c", "", "", "gtv"), (1, 0, 1), rule="2024-MEN-RT", regions="GTV"
    ),
    "GoAT": Task("BraTS-GoAT-{:05d}", "{c}/{c}-{s}", LATE, (1, 2, 3)),
    "UCSF-PDGM": Task(
        "UCSF-PDGM-{:04d}",
        "{c}_nifti/{c}_{s}",
        ("T1", "T1c", "T2", "FLAIR", "tumor_segmentation"),
        others=("brain_segmentation", "brain_parenchyma_segmentation", "T1_bias", "T1c_bias", "FLAIR_bias", "ADC"),
    ),
    "UPENN-GBM": Task("UPENN-GBM-{:05d}_11", "images_structural/{c}/{c}_{s}", ("T1", "T1GD", "T2", "FLAIR", "segm")),
    "TCGA": Task(
        "TCGA-02-{:04d}_1996.08.23",
        "Pre-operative/{c}/{c}_{s}",
        ("t1", "t1Gd", "t2", "flair", "GlistrBoost_ManuallyCorrected"),
        others=("GlistrBoost",),
    ),
    "FeTS2022": Task("FeTS2022_{:05d}", "{c}/{c}_{s}", (*SUFFIXES, "seg")),
    "LUMIERE": Task(
        "Patient-{0:03d}_week-000",
        "{p}/week-000/" + ATLAS + "/{s}",
        (*(f"skull_strip/{name}_skull_strip" for name in ("t1", "ct1", "t2", "flair")), "segmentation/seg_mask"),
        (2, 3, 1),
    ),
    "BIDS": Task(
        "sub-{:02d}_ses-1", "{p}/ses-1/anat/{c}_{s}", ("T1w", "ce-gad_T1w", "T2w", "FLAIR", "dseg"), (1, 2, 3)
    ),
    "MONAI": Task("BraTS2021_{:05d}", "data/{c}/{c}_{s}", (*SUFFIXES, "seg")),
}


def write_task(name, root, cases):
    """Return the source to give to a command, and each case's mask by its new name."""
    task, masks, listed = TASKS[name], {}, []
    for number, folder in enumerate(cases, start=1):
        case = task.case.format(number)
        originals = [folder / f"{folder.name}_{suffix}.nii.gz" for suffix in (*SUFFIXES, "seg")]
        affine, labels = nibabel.load(originals[0]).affine, voxels(originals[-1]).astype(int)
        masks[case] = np.array([0, *task.values[:2], 0, task.values[2]], np.uint8)[labels]
        if task.extra:
            masks[case][tuple(np.argwhere(labels == 1)[::2].T)] = task.extra
        arrays = dict(zip(task.suffixes, [*map(voxels, originals[:-1]), masks[case]], strict=True))
        arrays |= dict.fromkeys(task.others, np.ones(labels.shape, np.uint8))
        paths = {s: task.path.format(c=case, s=s, p=case.partition("_")[0]) + ".nii.gz" for s in arrays if s}
        mask = {"UPENN-GBM": f"images_segm/{case}_segm.nii.gz", "BIDS": f"derivatives/masks/{paths.get('dseg')}"}
        paths[task.suffixes[-1]] = mask.get(name, paths[task.suffixes[-1]])
        for suffix, path in paths.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(arrays[suffix], affine), root / path)
        *images, label = paths.values()
        listed.append({"image": images[::-1], "label": label, "fold": number % 2})
    if name == "BIDS":
        (root / "derivatives/masks/dseg.tsv").write_text("index\tname\n1\tNecrosis\n2\tEdema\n3\tEnhancing tumor\n")
    if name == "MONAI":
        (root := root / "folds.json").write_text(json.dumps({"training": listed}))
    return root, masks
