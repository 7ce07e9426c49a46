"""A model's post-processing: removing small or uncertain components, and relabelling a tiny enhancing region."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import cc3d
import numpy as np

from nnunet_mmmsca.brats.editions import GLIOMA, METASTASES, REGIONS, Edition, Tissue, editions_mentioned
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.nnunet.folders import ModelFolder
from nnunet_mmmsca.utils.files import JsonObject, read_json, write_json

THRESHOLDS_KEY = "mmsca_postprocessing"  # In the plans, because nnU-Net's zip export omits any file that we add.
LARGEST_UNCERTAIN_MM3 = 5000
CONFIDENT = 0.8  # A component with at least this mean probability is removed only for its size.


@dataclass(frozen=True)
class Thresholds:
    """The limits below which a separate tumour component is removed, or all enhancing tumour becomes necrosis."""

    component_mm3: float = 0
    enhancing_mm3: float = 0
    probability: float = 0  # A component's mean, if it is under LARGEST_UNCERTAIN_MM3.

    def __post_init__(self) -> None:
        if not all(type(value) in (int, float) and 0 <= value < math.inf for value in asdict(self).values()):
            raise MMSCAError(f"Thresholds are numbers of at least 0, not {asdict(self)}.")

    def __str__(self) -> str:
        uncertain = f"components under {LARGEST_UNCERTAIN_MM3} mm³"
        steps = {
            "components under {:g} mm³ are removed, except the largest": self.component_mm3,
            uncertain + " with a mean probability under {:g} are removed": self.probability,
            "enhancing tumour under {:g} mm³ becomes necrosis": self.enhancing_mm3,
        }
        return "; ".join(step.format(value) for step, value in steps.items() if value) or "masks stay as they are"

    @classmethod
    def stored(cls, plans: JsonObject, dataset: JsonObject) -> Thresholds | None:
        """Return a model's stored thresholds, if any, within the limits for the tumours that it was trained on."""
        editions = editions_mentioned(dataset.get("description"))
        return cls(**plans[THRESHOLDS_KEY]).capped(GLIOMA, *editions) if THRESHOLDS_KEY in plans else None

    @classmethod
    def minimum(cls, each: Sequence[Thresholds]) -> Thresholds:
        return cls(*(min((vars(one)[name] for one in each), default=0) for name in vars(cls())))

    def capped(self, *editions: Edition) -> Thresholds:
        """Cap the thresholds so that no lesion of any of these editions is lost. A metastasis may be tiny and faint."""
        volume = min(edition.removable_mm3 for edition in editions)
        faint = any(edition.tumour == METASTASES.tumour for edition in editions)
        return self.minimum([self, Thresholds(volume, volume, 0 if faint else CONFIDENT)])

    def store(self, model: ModelFolder) -> None:
        plans = read_json(model.plans_file)
        if plans.get(THRESHOLDS_KEY) != asdict(self):
            write_json(model.plans_file, plans | {THRESHOLDS_KEY: asdict(self)})

    def apply(
        self, tissues: np.ndarray, *, voxel_mm3: float, tumour: np.ndarray | None = None, is_brats: bool = True
    ) -> np.ndarray:
        """Return the post-processed tissues. `tumour` is the probability of the whole tumour."""
        if self.component_mm3 or self.probability:
            components = Components(tissues, tumour, is_brats=is_brats)
            tissues = components.without(components.to_remove(self, voxel_mm3=voxel_mm3))
        return relabel_enhancing(tissues, voxels=self.enhancing_mm3 / voxel_mm3) if is_brats else tissues


class Components:
    """The 26-connected components of the whole tumour or foreground. Arrays by component start with the background."""

    def __init__(self, tissues: np.ndarray, tumour: np.ndarray | None = None, *, is_brats: bool = True) -> None:
        self._tissues, inside = tissues, (tissues != 0) & (tissues != Tissue.CAVITY.value if is_brats else True)
        self.numbers = cc3d.connected_components(np.ascontiguousarray(inside), connectivity=26)
        numbers = self.numbers[inside]
        self._sizes = np.bincount(numbers, minlength=1)
        totals = self._sizes if tumour is None else np.bincount(numbers, tumour[inside], minlength=1)
        self.probabilities = totals / self._sizes.clip(min=1)

    def to_remove(self, thresholds: Thresholds, *, voxel_mm3: float) -> np.ndarray:
        """Return whether each component is to be removed. The largest never is."""
        volumes = self._sizes * voxel_mm3
        uncertain = (volumes < LARGEST_UNCERTAIN_MM3) & (self.probabilities < thresholds.probability)
        return (volumes > 0) & (volumes < volumes.max()) & ((volumes < thresholds.component_mm3) | uncertain)

    def without(self, removed: np.ndarray) -> np.ndarray:
        return self._tissues * ~removed[self.numbers] if removed.any() else self._tissues


def whole_tumour_probability(per_tissue: np.ndarray) -> np.ndarray:
    """Return the probability of the whole tumour, from that of each `Tissue`."""
    return functools.reduce(np.add, (per_tissue[tissue] for tissue in REGIONS["WT"]))


def relabel_enhancing(tissues: np.ndarray, *, voxels: float) -> np.ndarray:
    enhancing = tissues == Tissue.ENHANCING.value
    return (
        np.where(enhancing, np.uint8(Tissue.NECROSIS), tissues) if 0 < np.count_nonzero(enhancing) < voxels else tissues
    )
