"""Which label scheme a mask is in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_mmmsca.brats.editions import EDITIONS, Edition, edition_of
from nnunet_mmmsca.brats.labels import BRATS_REGIONS, REGIONS, Regions, Tissue, declared_regions
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json

_IGNORED = len(Tissue)
_LEVELS_TO_DATASET = {"labelsTr": 1, "labelsTs": 1, "gt_segmentations": 1, "postprocessed": 1, "validation": 2}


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
    def of_edition(cls, edition: Edition) -> Scheme:
        return cls(f"BraTS {edition.name}", edition.labels)

    @classmethod
    def of_dataset(cls, dataset: Mapping[str, Any]) -> Scheme:
        declared, name = dataset["labels"], "its dataset.json"
        regions, ignored = declared_regions(declared), declared.get("ignore")
        values = sorted({0, *(int(value) for entry in declared.values() for value in np.ravel(entry))})
        painted = tuple(dataset.get("regions_class_order") or ())
        if regions.keys() != REGIONS.keys():
            return cls(name, {value: value for value in values}, regions, ignored, painted)
        labels = dict.fromkeys(values, int(Tissue.BACKGROUND))
        for region, tissue in (("WT", Tissue.OEDEMA), ("TC", Tissue.NECROSIS), ("ET", Tissue.ENHANCING)):
            labels |= dict.fromkeys(regions[region], int(tissue))
        if ignored is None:
            return cls(name, labels, painted=painted)
        return cls(name, labels | {ignored: _IGNORED}, ignored=_IGNORED, painted=painted)

    @property
    def is_brats(self) -> bool:
        return self.regions == BRATS_REGIONS


def named_scheme(name: str, *, flag: str) -> Scheme:
    """The value of `--reference-labels` or `--prediction-labels`."""
    if name.lower() == "nnunet":
        return Scheme("nnU-Net's BraTS scheme", {int(tissue): tissue for tissue in Tissue})
    for edition in EDITIONS:
        if name.upper() in (edition.name, edition.name[:4]):
            return Scheme.of_edition(edition)
    if Path(name).is_file():
        return _read_scheme(Path(name))
    raise MMSCAError(f"{flag} is a BraTS year such as 2021 or 2023, nnunet, or a dataset.json, not {name!r}.")


def dataset_folder(masks: Path) -> Path | None:
    """Where nnU-Net keeps the `dataset.json` of a folder of masks, if there is one."""
    masks = masks.resolve()
    folders = [masks, *masks.parents][: 1 + _LEVELS_TO_DATASET.get(masks.name, 0)]
    return next((folder for folder in folders if (folder / "dataset.json").is_file()), None)


def folder_scheme(folder: Path, masks: Mapping[str, Path], *, flag: str) -> Scheme:
    """The scheme of masks that are named after their case alone, which says nothing of who numbered the labels."""
    if described := dataset_folder(folder):
        return _read_scheme(described / "dataset.json")
    until_2021 = EDITIONS[0]
    older_names = all((edition_of(case) or until_2021).labels == until_2021.labels for case in masks)
    if older_names and _highest_label_is_4(masks.values()):
        return Scheme(f"BraTS 2017–2021 (if that is not their scheme, give {flag})", until_2021.labels)
    raise MMSCAError(
        f"Cannot tell what the labels in {folder} mean: there is no dataset.json, and BraTS and nnU-Net use 1 and 2 "
        f"the other way round. Give {flag} with a BraTS year (1 necrosis, 2 oedema), nnunet (1 oedema, 2 necrosis), "
        "or the path of a dataset.json."
    )


def _highest_label_is_4(masks: Iterable[Path]) -> bool:
    """The first mask with enhancing tumour decides, and any later one that contradicts it is an error."""
    for path in masks:
        voxels = Volume.read(path).voxels
        if (highest := voxels.max()) >= 3:
            return highest == 4 and not (voxels == 3).any()
    return False


def _read_scheme(file: Path) -> Scheme:
    dataset = read_json(file)
    try:
        return Scheme.of_dataset(dataset)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise MMSCAError(f"{file} does not declare labels as nnU-Net v2 does, as names with their values.") from error
