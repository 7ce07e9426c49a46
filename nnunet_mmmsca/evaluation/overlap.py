"""Overlap of two label maps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Overlap:
    """Voxel counts for one region."""

    reference: int
    predicted: int
    both: int

    @classmethod
    def of(cls, reference: np.ndarray, prediction: np.ndarray) -> Overlap:
        return cls(*(int(np.count_nonzero(mask)) for mask in (reference, prediction, reference & prediction)))

    @property
    def dice(self) -> float:
        """As in BraTS, 1 when the region is rightly predicted to be absent."""
        total = self.reference + self.predicted
        return 2 * self.both / total if total else 1.0


def region_mask(labels: np.ndarray, values: Sequence[int]) -> np.ndarray:
    mask = np.zeros_like(labels, bool)
    for value in values:  # For a few values this is several times as fast as np.isin.
        mask |= labels == int(value)
    return mask
