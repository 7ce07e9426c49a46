"""The reference mask of each case, and what else is known about the case."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from nnunet_mmmsca.brats.editions import MASK_SUFFIX, PATIENTS_KEY, edition_named, edition_of, official_name
from nnunet_mmmsca.brats.labels import POST_TREATMENT_REGIONS
from nnunet_mmmsca.brats.masks import Mask, find_masks
from nnunet_mmmsca.brats.patients import PatientIndex
from nnunet_mmmsca.brats.records import SOURCES_FILE, grade_of
from nnunet_mmmsca.brats.schemes import Scheme
from nnunet_mmmsca.brats.sources import read_source
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json
from nnunet_mmmsca.report.models import Model, Prediction


def find_references(baseline: Model, cases: Mapping[str, Prediction], given: Path | None) -> dict[str, Mask]:
    """In `given`, or else where they were, or where they are if the dataset has moved."""
    (first, prediction), ending = next(iter(cases.items())), baseline.dataset["file_ending"]
    if given:
        folders = [given, given / "labelsTr", given / "gt_segmentations"]
    else:
        folders = [prediction.reference.parent] if prediction.reference else []
        folders += [folder / "gt_segmentations" for folder in baseline.sibling("nnUNet_preprocessed")]
    for folder in folders:
        if (folder / (first + ending)).is_file():
            scheme, sources = Scheme.of_dataset(baseline.dataset), recorded_sources(baseline)
            editions = {case: edition_named(sources.get(case, {}).get("edition") or "") for case in cases}
            return {case: Mask(folder / (case + ending), scheme, editions[case]) for case in cases}
    if not given:
        raise MMSCAError(f"The reference masks are no longer in {folders[0]}. Say where they are with --reference.")
    masks = find_masks(read_source(given), flag="--reference, as the download or the dataset's labelsTr")
    if missing := [case for case in cases if official_name(case) not in masks]:
        raise MMSCAError(f"{given} has no mask for {len(missing)} of the {len(cases)} cases, such as {missing[0]}.")
    found = {case: masks[official_name(case)] for case in cases}
    if Scheme.of_dataset(baseline.dataset).has_cavity:  # Editions without one are pooled with those that have it.
        return {case: replace(m, scheme=replace(m.scheme, regions=POST_TREATMENT_REGIONS)) for case, m in found.items()}
    return found


def require_same_references(
    model: Model, cases: Mapping[str, Prediction], found: Mapping[tuple[str, str], int], references: Mapping[str, Mask]
) -> None:
    """`found` has the voxels by case and region. nnU-Net recorded them too, which exposes other masks and labels."""
    regions = model.regions
    for case, prediction in cases.items():
        recorded = (prediction.reference_voxels or {}).items()
        sizes = {frozenset(map(int, re.findall(r"\d+", key))): size for key, size in recorded}
        for name, values in regions.items():
            parts = [frozenset(values)] if frozenset(values) in sizes else [frozenset([value]) for value in values]
            if (
                all(part in sizes for part in parts)
                and (size := sum(sizes[part] for part in parts)) != found[case, name]
            ):
                raise MMSCAError(
                    f"{references[case].path} is not the reference that {model.name} was validated against: "
                    f"its {name} has {found[case, name]} voxels, not {size}."
                )


def describe_cases(baseline: Model, references: Mapping[str, Mask]) -> pd.DataFrame:
    """The patient, and where known the edition and grade, by case."""
    sources, patients = recorded_sources(baseline), PatientIndex.of_names(references, recorded_patients(baseline))
    rows = {
        case: {
            "patient": patients[case],
            "edition": edition.name
            if (edition := mask.edition or edition_of(case)) and not baseline.dataset.get("synthetic")
            else None,
            "grade": sources.get(case, {}).get("grade") or grade_of(mask.path),
        }
        for case, mask in references.items()
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def raw_dataset(baseline: Model) -> Path | None:
    """If it is at hand, and we converted it."""
    return next((folder for folder in baseline.sibling("nnUNet_raw") if (folder / SOURCES_FILE).is_file()), None)


def recorded_sources(baseline: Model) -> dict[str, dict[str, Any]]:
    """Without the raw dataset, the model still knows which cases share a patient."""
    if raw := raw_dataset(baseline):
        return read_json(raw / SOURCES_FILE)
    return {case: {"patient": patient} for case, patient in baseline.dataset.get(PATIENTS_KEY, {}).items()}


def recorded_patients(baseline: Model) -> dict[str, str | None]:
    return {case: entry.get("patient") for case, entry in recorded_sources(baseline).items()}


def find_image(baseline: Model, case: str, reference: Mask) -> Path | None:
    """The scan to draw the masks on: FLAIR, or else the first channel."""
    names = baseline.dataset.get("channel_names", {})
    channel = next((int(number) for number, name in names.items() if name.lower() in ("flair", "t2f")), 0)
    name, beside = f"{case}_{channel:04d}{baseline.dataset['file_ending']}", reference.path
    paths = [folder / "imagesTr" / name for folder in (beside.parent.parent, *baseline.sibling("nnUNet_raw"))]
    if (edition := edition_of(case)) and edition.suffixes and MASK_SUFFIX in beside.name:
        paths.append(beside.with_name(beside.name.replace(MASK_SUFFIX, edition.suffixes[-1])))
    return next((path for path in paths if path.is_file()), None)
