"""Which label scheme a mask is in."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_mmmsca.brats.editions import DECATHLON, EDITIONS, Edition, edition_named, edition_of
from nnunet_mmmsca.brats.labels import (
    BRATS_REGIONS,
    POST_TREATMENT_REGIONS,
    REGIONS,
    Regions,
    Tissue,
    declared_regions,
    tissue_named,
)
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json

_IGNORED = len(Tissue)
_BESIDE_DATASET = ("imagesTr", "imagesTs", "labelsTr", "labelsTs", "gt_segmentations", "postprocessed")
_LEVELS_TO_DATASET = dict.fromkeys(_BESIDE_DATASET, 1) | {"validation": 2}
_INNERMOST = {"RC": Tissue.CAVITY, "WT": Tissue.OEDEMA, "TC": Tissue.NECROSIS, "ET": Tissue.ENHANCING}


@dataclass(frozen=True)
class Scheme:
    """`labels` turns stored values into `Tissue` values or, for a dataset other than BraTS, leaves them as they are."""

    name: str
    labels: Mapping[int, int]
    regions: Regions = field(default_factory=BRATS_REGIONS.copy)
    ignored: int | None = None  # After translation.
    # The stored value that each output paints (regions_class_order), () for a softmax, or None without a dataset.json.
    painted: tuple[int, ...] | None = None

    @classmethod
    def of_tissues(cls, name: str, labels: Mapping[int, int]) -> Scheme:
        return cls(name, labels, POST_TREATMENT_REGIONS if Tissue.CAVITY in labels.values() else BRATS_REGIONS)

    @classmethod
    def of_edition(cls, edition: Edition) -> Scheme:
        return cls.of_tissues(f"BraTS {edition.name}", edition.labels)

    @classmethod
    def of_dataset(cls, dataset: Mapping[str, Any]) -> Scheme:
        declared, name = dataset["labels"], "its dataset.json"
        if all(key.isdecimal() for key in declared):  # The Decathlon's form: {"1": "edema"}.
            declared = {label: int(value) for value, label in declared.items()}
        regions, ignored = declared_regions(declared), declared.get("ignore")
        values = sorted({0, *(int(value) for entry in declared.values() for value in np.ravel(entry))})
        painted = tuple(dataset.get("regions_class_order") or ())
        if not regions.keys() >= REGIONS.keys():
            return cls(name, {value: value for value in values}, regions, ignored, painted)
        labels = dict.fromkeys(values, int(Tissue.BACKGROUND))
        for region, tissue in _INNERMOST.items():
            labels |= dict.fromkeys(regions.get(region, ()), int(tissue))
        if ignored is None:
            return replace(cls.of_tissues(name, labels), painted=painted)
        return replace(cls.of_tissues(name, labels | {ignored: _IGNORED}), ignored=_IGNORED, painted=painted)

    @property
    def is_brats(self) -> bool:
        return self.regions in (BRATS_REGIONS, POST_TREATMENT_REGIONS)

    @property
    def is_only_brats(self) -> bool:
        """False if a `dataset.json` declares another tissue too, such as a cyst, which would become background."""
        others = self.painted is not None and any(value and not tissue for value, tissue in self.labels.items())
        return self.is_brats and not others

    @property
    def has_cavity(self) -> bool:
        return self.regions == POST_TREATMENT_REGIONS

    def per_tissue(self, outputs: np.ndarray) -> np.ndarray:
        """The probability of each `Tissue`, from those of a network's outputs."""
        tissues = np.zeros_like(outputs, np.float32, shape=(len(Tissue), *outputs.shape[1:]))
        if not self.painted:
            for value, output in enumerate(outputs):
                tissues[self.labels[value]] += output
            return tissues
        # nnU-Net paints each region over those before it, so a voxel keeps a label if no later region claims it.
        unclaimed = np.ones_like(tissues[0])
        for value, output in zip(self.painted[::-1], outputs[::-1], strict=True):
            tissues[self.labels[value]] += unclaimed * output
            unclaimed *= 1 - output
        tissues[Tissue.BACKGROUND] += unclaimed
        return tissues


def mapped_scheme(text: str) -> Scheme:
    """From a text such as `1=necrosis,2=oedema,4=enhancing`."""
    labels: dict[int, int] = {}
    for entry in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,5})\s*[=:]\s*(.+)", entry)
        tissue = tissue_named(match[2]) if match else None
        if match is None or tissue is None or int(match[1]) in labels or (int(match[1]) == 0 and tissue):
            raise MMSCAError(
                f"Cannot use {entry!r} in the label map {text!r}. Name each value once, as in 1=necrosis,2=oedema,"
                "4=enhancing. The other tissues are cavity and background, and 0 is always background."
            )
        labels[int(match[1])] = int(tissue)
    return Scheme.of_tissues("the label map", {0: 0} | labels)


def named_scheme(name: str) -> Scheme:
    """The value of `--reference-labels` or `--prediction-labels`."""
    if name.lower() == "nnunet":
        return Scheme("nnU-Net's BraTS scheme", {value: value for value in range(Tissue.CAVITY)})
    if edition := edition_named(name):
        return Scheme.of_edition(edition)
    if Path(name).is_file():
        return read_scheme(Path(name))
    if "=" in name:
        return mapped_scheme(name)
    raise MMSCAError(f"A label scheme is an edition such as 2021, nnunet, a label map or a dataset.json, not {name!r}.")


def dataset_folder(masks: Path) -> Path | None:
    """Where nnU-Net keeps the `dataset.json` of a folder of masks or images, if there is one."""
    masks = masks.resolve()
    folders = [masks, *masks.parents][: 1 + _LEVELS_TO_DATASET.get(masks.name, 0)]
    return next((folder for folder in folders if (folder / "dataset.json").is_file()), None)


def folder_scheme(folder: Path, masks: Mapping[str, Path]) -> Scheme | None:
    """The scheme of masks that are named after their case alone, which says nothing of who numbered the labels."""
    if described := dataset_folder(folder):
        return read_scheme(described / "dataset.json")
    if folder.name == "labelsTr" and all(edition_of(case) is DECATHLON for case in masks):
        return Scheme.of_edition(DECATHLON)
    return None


def scheme_by_label_4(masks: Mapping[str, Path]) -> Scheme | None:
    """For scoring only. Later tasks, such as the paediatric one, also have a label 4, but other names."""
    if any(case.lower().startswith("brats-") for case in masks) or not _highest_label_is_4(masks.values()):
        return None
    return Scheme("BraTS 2017–2021, which the first mask with enhancing tumour suggests,", EDITIONS[0].labels)


def _highest_label_is_4(masks: Iterable[Path]) -> bool:
    """The first mask with enhancing tumour decides, and any later one that contradicts it is an error."""
    for path in masks:
        voxels = Volume.read(path).voxels
        if (highest := voxels.max()) >= 3:
            return highest == 4 and not (voxels == 3).any()
    return False


def read_scheme(file: Path) -> Scheme:
    dataset = read_json(file)
    try:
        return Scheme.of_dataset(dataset)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise MMSCAError(f"{file} does not declare labels as nnU-Net v2 does, as names with their values.") from error
