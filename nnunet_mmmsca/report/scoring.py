"""Scores every validation case of every model from the masks."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import SimpleITK as sitk

from nnunet_mmmsca.brats.cases import find_masks
from nnunet_mmmsca.brats.editions import Edition
from nnunet_mmmsca.brats.labels import REGIONS
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.evaluation.overlap import Overlap, region_mask
from nnunet_mmmsca.parallel import map_cases
from nnunet_mmmsca.report.models import Model, Prediction


@dataclass(frozen=True)
class Reference:
    """A mask in the dataset's labels or, if `edition` is set, as downloaded."""

    path: Path
    edition: Edition | None = None


def score_models(models: Sequence[Model], folds: Sequence[int], *, reference: Path | None) -> pd.DataFrame:
    """One row per model, case and region."""
    cases = [(fold, case) for fold in folds for case in sorted(models[0].folds[fold])]
    references = _find_references(models[0], cases, reference)
    rows = map_cases(lambda each: _score_case(models, *each, references[each[1]]), cases, title="Scoring")
    order = {model.name: index for index, model in enumerate(models)}
    return pd.DataFrame(sorted((row for case in rows for row in case), key=lambda row: order[str(row["model"])]))


def _find_references(baseline: Model, cases: Sequence[tuple[int, str]], given: Path | None) -> dict[str, Reference]:
    names, ending = [case for _, case in cases], baseline.dataset["file_ending"]
    folders = [given, given / "labelsTr", given / "gt_segmentations"] if given else _usual_folders(baseline, *cases[0])
    for folder in folders:
        if (folder / (names[0] + ending)).is_file():
            return {name: Reference(folder / (name + ending)) for name in names}
    if not given:
        raise MMSCAError(f"The reference masks are no longer in {folders[0]}. Say where they are with --reference.")
    masks = find_masks(given)
    if missing := [name for name in names if name not in masks]:
        raise MMSCAError(f"{given} has no mask for {len(missing)} of the {len(names)} cases, such as {missing[0]}.")
    return {name: Reference(masks[name][1], masks[name][0]) for name in names}


def _usual_folders(model: Model, fold: int, case: str) -> list[Path]:
    """Where the masks were, where they are if the whole study has moved, and where nnU-Net would look now."""
    recorded = model.folds[fold][case].reference
    roots = [model.folder.parent.parent.parent / "nnUNet_preprocessed", os.environ.get("nnUNet_preprocessed")]  # noqa: SIM112
    moved = [Path(root, model.plans["dataset_name"], "gt_segmentations") for root in roots if root]
    return [recorded.parent, *moved] if recorded else moved


def _score_case(models: Sequence[Model], fold: int, case: str, reference: Reference) -> list[dict[str, object]]:
    image = _read(reference.path)
    labels = sitk.GetArrayViewFromImage(image)
    regions = models[0].regions
    if edition := reference.edition:
        regions = {name: tuple(v for v, part in edition.labels.items() if part in REGIONS[name]) for name in REGIONS}
    masks = {name: region_mask(labels, values) for name, values in regions.items()}
    ignored = models[0].dataset["labels"].get("ignore")
    annotated = np.True_ if ignored is None else labels != ignored
    rows: list[dict[str, object]] = []
    for model in models:
        prediction = model.folds[fold][case]
        predicted = _read_on_grid(prediction.path, image, reference.path)
        overlaps = {
            name: Overlap.of(masks[name], region_mask(predicted, values) & annotated)
            for name, values in model.regions.items()
        }
        _require_same_reference(model, prediction, overlaps, reference.path)
        rows += [
            {"model": model.name, "fold": fold, "case": case, "region": name, "dice": overlap.dice}
            for name, overlap in overlaps.items()
        ]
    return rows


def _require_same_reference(model: Model, prediction: Prediction, overlaps: dict[str, Overlap], path: Path) -> None:
    """nnU-Net recorded the size of each reference region, which exposes other masks and other label schemes."""
    sizes = {
        frozenset(map(int, re.findall(r"\d+", key))): size for key, size in (prediction.reference_voxels or {}).items()
    }
    for name, values in model.regions.items():
        parts = [frozenset(values)] if frozenset(values) in sizes else [frozenset([value]) for value in values]
        if (
            all(part in sizes for part in parts)
            and (size := sum(map(sizes.__getitem__, parts))) != overlaps[name].reference
        ):
            raise MMSCAError(
                f"{path} is not the reference that {model.name} was validated against: "
                f"its {name} has {overlaps[name].reference} voxels, not {size}."
            )


def _read(path: Path) -> sitk.Image:
    """SimpleITK reads every format that nnU-Net writes."""
    try:
        return sitk.ReadImage(path)
    except RuntimeError as error:
        raise MMSCAError(f"{path} cannot be read." if path.exists() else f"{path} is missing.") from error


def _read_on_grid(path: Path, reference: sitk.Image, reference_path: Path) -> np.ndarray:
    image = _read(path)
    if image.GetSize() != reference.GetSize() or not np.allclose(
        image.GetDirection(), reference.GetDirection(), atol=1e-3
    ):
        raise MMSCAError(f"{path} is not on the grid of {reference_path}.")
    return sitk.GetArrayFromImage(image)
