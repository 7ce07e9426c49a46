"""What label values mean, in our datasets and in other people's."""

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, Literal

LabelMode = Literal["regions", "classes"]
Regions = dict[str, tuple[int, ...]]


class Tissue(IntEnum):
    """The values in a converted dataset. As in nnU-Net's own converters, BraTS's 1 and 2 change places."""

    BACKGROUND = 0
    OEDEMA = 1
    NECROSIS = 2
    ENHANCING = 3
    CAVITY = 4  # Left by a resection. It is no part of the tumour.


REGIONS: Regions = {
    "WT": (Tissue.OEDEMA, Tissue.NECROSIS, Tissue.ENHANCING),
    "TC": (Tissue.NECROSIS, Tissue.ENHANCING),
    "ET": (Tissue.ENHANCING,),
}
TISSUES: Regions = {"NCR": (Tissue.NECROSIS,), "ED": (Tissue.OEDEMA,)}  # Scored for overlap only.
CAVITY: Regions = {"RC": (Tissue.CAVITY,)}
BRATS_REGIONS = REGIONS | TISSUES
POST_TREATMENT_REGIONS = REGIONS | CAVITY | TISSUES

_REGION_NAMES = {"WT": "whole tumor", "TC": "tumor core", "ET": "enhancing tumor"}
_TISSUE_NAMES = {Tissue.OEDEMA: "edema", Tissue.NECROSIS: "necrosis", Tissue.ENHANCING: "enhancing tumor"}

_CAVITY_PATTERN = r"cavity|^rc$"
_REGION_PATTERNS = {"WT": r"whole|^wt$", "TC": r"^(tumou?r)?core$|^tc$", "ET": r"^(gd)?enhanc|^et$"}
_TISSUE_PATTERNS = {
    Tissue.OEDEMA: r"edema|^ed$|^snfh$",
    Tissue.NECROSIS: r"necro|^nonenhanc|^(ncr|net|netc|ncrnet)$",
    Tissue.ENHANCING: _REGION_PATTERNS["ET"],
}


def declare_labels(mode: LabelMode, *, cavity: bool = False) -> dict[str, Any]:
    """The label entries of a `dataset.json`. nnU-Net paints regions in this order, the smallest last."""
    tissues = {name: int(tissue) for tissue, name in _TISSUE_NAMES.items()}
    extra = {"resection cavity": int(Tissue.CAVITY)} if cavity else {}
    if mode == "classes":
        return {"labels": {"background": 0} | tissues | extra}
    return {
        "labels": {"background": 0} | {name: REGIONS[region] for region, name in _REGION_NAMES.items()} | extra,
        "regions_class_order": tuple((tissues | extra).values()),
    }


def declared_values(labels: Mapping[str, Any]) -> Regions:
    """The `labels` of a `dataset.json` as whole numbers, in their order. nnU-Net also accepts them in quotes."""
    if all(key.isdecimal() for key in labels):  # The Decathlon's form: {"1": "edema"}.
        labels = {name: value for value, name in labels.items()}
    return {
        name: tuple(sorted(map(int, values))) if isinstance(values, list | tuple) else (int(values),)
        for name, values in labels.items()
    }


def declared_regions(labels: Mapping[str, Any]) -> Regions:
    """The values of WT, TC, ET and any RC under the `labels` of a `dataset.json`. Other datasets keep their own."""
    own = {name: values for name, values in declared_values(labels).items() if name not in ("background", "ignore")}
    cavity = {"RC": values} if (values := _values_named(_CAVITY_PATTERN, own)) else {}
    regions = {region: _values_named(pattern, own) for region, pattern in _REGION_PATTERNS.items()}
    if all(regions.values()):
        return regions | cavity
    tissues = {int(tissue): _values_named(pattern, own) for tissue, pattern in _TISSUE_PATTERNS.items()}
    if all(tissues.values()):
        return {
            region: tuple(sorted({value for part in parts for value in tissues[part]}))
            for region, parts in REGIONS.items()
        } | cavity
    return own


def tissue_named(name: str) -> Tissue | None:
    patterns = {Tissue.BACKGROUND: "^background$", **_TISSUE_PATTERNS, Tissue.CAVITY: _CAVITY_PATTERN}
    return next((tissue for tissue, pattern in patterns.items() if _is_named(pattern, name)), None)


def _values_named(pattern: str, labels: Regions) -> tuple[int, ...]:
    return tuple(sorted({value for name, values in labels.items() if _is_named(pattern, name) for value in values}))


def _is_named(pattern: str, name: str) -> bool:
    return bool(re.search(pattern, re.sub("[^a-z]", "", name.lower())))
