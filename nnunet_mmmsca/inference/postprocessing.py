"""Removing small or uncertain pieces, relabelling a tiny enhancing region, and keeping the thresholds with a model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cc3d
import numpy as np

from nnunet_mmmsca.brats.editions import GLIOMA, METASTASES, Edition
from nnunet_mmmsca.brats.labels import Tissue
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json, write_json

PLANS_KEY = "mmsca_postprocessing"  # Of a model's files, zip export copies the plans but none that we could add.
LARGEST_UNCERTAIN_MM3 = 5000
CONFIDENT = 0.8  # A piece with at least this mean probability is removed only for its size.


@dataclass(frozen=True)
class Thresholds:
    """Below these, a separate piece of tumour is removed, and all enhancing tumour becomes necrosis."""

    component_mm3: float = 0
    enhancing_mm3: float = 0
    probability: float = 0  # A piece's mean, if it is under LARGEST_UNCERTAIN_MM3.

    def __post_init__(self) -> None:
        if not all(type(value) in (int, float) and 0 <= value < math.inf for value in asdict(self).values()):
            raise MMSCAError(f"Thresholds are numbers of at least 0, not {asdict(self)}.")

    def __str__(self) -> str:
        uncertain = f"pieces under {LARGEST_UNCERTAIN_MM3} mm³"
        steps = {
            "pieces of tumour under {:g} mm³ are removed, except the largest": self.component_mm3,
            uncertain + " with a mean probability under {:g} are removed": self.probability,
            "enhancing tumour under {:g} mm³ becomes necrosis": self.enhancing_mm3,
        }
        return "; ".join(step.format(value) for step, value in steps.items() if value) or "masks stay as they are"

    @classmethod
    def stored(cls, plans: Mapping[str, Any], dataset: Mapping[str, Any]) -> Thresholds | None:
        """A model's, within the limits for the tumours that it was trained on."""
        edition = METASTASES if METASTASES.name in str(dataset.get("description")) else GLIOMA
        return cls(**plans[PLANS_KEY]).limited(edition) if PLANS_KEY in plans else None

    @classmethod
    def mildest(cls, each: Sequence[Thresholds]) -> Thresholds:
        return cls(*(min((vars(one)[name] for one in each), default=0) for name in vars(cls())))

    def limited(self, *editions: Edition | None) -> Thresholds:
        """So that no piece is lost that counts as a lesion in any of these. A metastasis may be tiny and faint."""
        volume = min(edition.removable_mm3 for edition in editions if edition)
        return self.mildest([self, Thresholds(volume, volume, 0 if METASTASES in editions else CONFIDENT)])

    def store(self, model: Path) -> None:
        plans = read_json(model / "plans.json")
        if plans.get(PLANS_KEY) != asdict(self):
            write_json(model / "plans.json", plans | {PLANS_KEY: asdict(self)})

    def apply(self, tissues: np.ndarray, *, voxel_mm3: float, tumour: np.ndarray | None = None) -> np.ndarray:
        """`tumour` is the probability of the whole tumour."""
        if self.component_mm3 or self.probability:
            pieces = Pieces(tissues, tumour)
            tissues = pieces.without(pieces.below(self, voxel_mm3=voxel_mm3))
        return relabel_enhancing(tissues, voxels=self.enhancing_mm3 / voxel_mm3)


class Pieces:
    """The 26-connected components of the whole tumour. Arrays by piece start with the background."""

    def __init__(self, tissues: np.ndarray, tumour: np.ndarray | None = None) -> None:
        self._tissues, inside = tissues, (tissues != 0) & (tissues != Tissue.CAVITY.value)
        self.numbers = cc3d.connected_components(np.ascontiguousarray(inside), connectivity=26)
        numbers = self.numbers[inside]
        self._sizes = np.bincount(numbers, minlength=1)
        totals = self._sizes if tumour is None else np.bincount(numbers, tumour[inside], minlength=1)
        self.probabilities = totals / self._sizes.clip(min=1)

    def below(self, thresholds: Thresholds, *, voxel_mm3: float) -> np.ndarray:
        """Whether each is removed. The largest never is."""
        volumes = self._sizes * voxel_mm3
        uncertain = (volumes < LARGEST_UNCERTAIN_MM3) & (self.probabilities < thresholds.probability)
        return (volumes > 0) & (volumes < volumes.max()) & ((volumes < thresholds.component_mm3) | uncertain)

    def without(self, removed: np.ndarray) -> np.ndarray:
        return self._tissues * ~removed[self.numbers] if removed.any() else self._tissues


def whole_tumour(per_tissue: np.ndarray) -> np.ndarray:
    """Its probability, from that of each `Tissue`."""
    return per_tissue[Tissue.OEDEMA] + per_tissue[Tissue.NECROSIS] + per_tissue[Tissue.ENHANCING]


def relabel_enhancing(tissues: np.ndarray, *, voxels: float) -> np.ndarray:
    enhancing = tissues == Tissue.ENHANCING.value
    return (
        np.where(enhancing, np.uint8(Tissue.NECROSIS), tissues) if 0 < np.count_nonzero(enhancing) < voxels else tissues
    )
