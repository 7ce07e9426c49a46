"""Removing small components, relabelling a tiny enhancing region, and keeping the thresholds with a model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cc3d
import numpy as np

from nnunet_mmmsca.brats.labels import Tissue
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json, write_json

PLANS_KEY = "mmsca_postprocessing"  # Of a model's files, zip export copies the plans but none that we could add.


@dataclass(frozen=True)
class Thresholds:
    """Volumes below which a separate piece of tumour is removed, and all enhancing tumour becomes necrosis."""

    component_mm3: float = 0
    enhancing_mm3: float = 0

    def __post_init__(self) -> None:
        if not all(type(value) in (int, float) and 0 <= value < math.inf for value in asdict(self).values()):
            raise MMSCAError(f"Thresholds are volumes of at least 0, not {asdict(self)}.")

    def __str__(self) -> str:
        steps = {
            "pieces of tumour under {:g} mm³ are removed, except the largest": self.component_mm3,
            "enhancing tumour under {:g} mm³ becomes necrosis": self.enhancing_mm3,
        }
        return "; ".join(step.format(volume) for step, volume in steps.items() if volume) or "masks stay as they are"

    @classmethod
    def in_plans(cls, plans: Mapping[str, Any]) -> Thresholds | None:
        return cls(**plans[PLANS_KEY]) if PLANS_KEY in plans else None

    @classmethod
    def mildest(cls, each: Sequence[Thresholds]) -> Thresholds:
        return cls(*(min((vars(one)[name] for one in each), default=0) for name in vars(cls())))

    def store(self, model: Path) -> None:
        plans = read_json(model / "plans.json")
        if plans.get(PLANS_KEY) != asdict(self):
            write_json(model / "plans.json", plans | {PLANS_KEY: asdict(self)})

    def apply(self, tissues: np.ndarray, *, voxel_mm3: float) -> np.ndarray:
        cleaned = remove_components(tissues, voxels=self.component_mm3 / voxel_mm3)
        return relabel_enhancing(cleaned, voxels=self.enhancing_mm3 / voxel_mm3)


def remove_components(tissues: np.ndarray, *, voxels: float) -> np.ndarray:
    """Of the whole tumour, 26-connected. The largest always stays. Without a change, `tissues` itself is returned."""
    if not voxels:
        return tissues
    components = cc3d.connected_components((tissues != 0) & (tissues != Tissue.CAVITY.value), connectivity=26)
    sizes = np.bincount(components[components != 0], minlength=1)
    small = (sizes > 0) & (sizes < min(voxels, sizes.max()))
    return tissues * ~small[components] if small.any() else tissues


def relabel_enhancing(tissues: np.ndarray, *, voxels: float) -> np.ndarray:
    enhancing = tissues == Tissue.ENHANCING.value
    return (
        np.where(enhancing, np.uint8(Tissue.NECROSIS), tissues) if 0 < np.count_nonzero(enhancing) < voxels else tissues
    )
