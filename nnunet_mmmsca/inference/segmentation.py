"""What the folds and models together make of one scan."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import nibabel
import numpy as np
import torch
from torch import Tensor

from nnunet_mmmsca.brats.editions import Edition
from nnunet_mmmsca.brats.labels import CAVITY, REGIONS, Regions
from nnunet_mmmsca.brats.marks import Mark, checksum
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.inference.model import Model, Prepared
from nnunet_mmmsca.inference.postprocessing import Thresholds, whole_tumour


@dataclass(frozen=True)
class Opinion:
    """One model's logits, for each of its folds."""

    model: Model
    prepared: Prepared
    folds: list[Tensor]

    def probabilities(self) -> np.ndarray:
        """As in nnU-Net, folds are averaged as logits."""
        mean = functools.reduce(torch.add, self.folds) / len(self.folds)
        if not mean.isfinite().all():
            raise MMSCAError(f"The outputs of {self.model.folder} are not finite.")
        return self.model.probabilities(mean, self.prepared)


@dataclass(frozen=True)
class Segmentation:
    """Each image is on the scan's own grid, and is computed when it is first asked for."""

    grid: Volume
    box: tuple[slice, ...]  # What the models saw of it. The rest is zero in every sequence.
    opinions: Sequence[Opinion]
    thresholds: Thresholds
    edition: Edition
    absent: tuple[str, ...]  # The sequences that the scan lacks.
    unprepared: tuple[str, ...] = ()  # What is wrong with it, if that was allowed.
    origin: tuple[str, str] = ("", "")  # For the mask's mark.

    @cached_property
    def mask(self) -> nibabel.Nifti1Image:
        """In the labels of `edition`."""
        image = self.grid.image_of(self._labels)
        self.mark.write(image.header)
        return image

    @cached_property
    def mark(self) -> Mark:
        return Mark(self.edition, *self.origin, checksum(self._labels), self.absent, self.unprepared)

    @cached_property
    def _labels(self) -> np.ndarray:
        return self._whole(np.array(self.edition.values, np.uint8)[self._cleaned])

    @cached_property
    def tissues(self) -> np.ndarray:
        """The mask as `Tissue` values."""
        return self._whole(self._cleaned)

    @cached_property
    def probabilities(self) -> nibabel.Nifti1Image:
        """One volume each for WT, TC, ET and, if a model has it, the cavity. They precede post-processing."""
        cavity = any(opinion.model.scheme.has_cavity for opinion in self.opinions)
        maps = [_of_regions(each, outputs, REGIONS | CAVITY if cavity else REGIONS) for each, outputs in self._outputs]
        return self.grid.image_of(self._whole(np.moveaxis(np.mean(maps, axis=0), 0, -1).clip(0, 1)))

    @cached_property
    def disagreement(self) -> nibabel.Nifti1Image:
        """The percentage of all folds whose own label differs from the ensemble's before post-processing."""
        differing = [
            opinion.model.scheme.paint(opinion.model.probabilities(logits, opinion.prepared)) != self._voted
            for opinion in self.opinions
            for logits in opinion.folds
        ]
        share = np.sum(differing, axis=0, dtype=np.float32) / len(differing)
        return self.grid.image_of(self._whole(np.rint(100 * share).astype(np.uint8)))

    @cached_property
    def _outputs(self) -> list[tuple[Model, np.ndarray]]:
        return [(opinion.model, opinion.probabilities()) for opinion in self.opinions]

    @cached_property
    def _voted(self) -> np.ndarray:
        """As in nnU-Net, models are averaged as probabilities. Those with different outputs meet in their tissues."""
        (first, outputs), *others = self._outputs
        if all(_meaning(model) == _meaning(first) for model, _ in others):
            return first.scheme.paint(sum((each for _, each in others), outputs) / len(self._outputs))
        per_tissue = functools.reduce(np.add, (model.scheme.per_tissue(each) for model, each in self._outputs))
        return per_tissue.argmax(axis=0).astype(np.uint8)

    @cached_property
    def _cleaned(self) -> np.ndarray:
        each = (whole_tumour(model.scheme.per_tissue(outputs)) for model, outputs in self._outputs)
        tumour = functools.reduce(np.add, each) / len(self._outputs) if self.thresholds.probability else None
        return self.thresholds.apply(self._voted, voxel_mm3=math.prod(self.grid.spacing), tumour=tumour)

    def _whole(self, cropped: np.ndarray) -> np.ndarray:
        whole = np.zeros((*self.grid.voxels.shape, *cropped.shape[3:]), cropped.dtype, order="F")
        whole[self.box] = cropped
        return whole


def _meaning(model: Model) -> list[object]:
    """The tissues of each output."""
    tissue_of = model.scheme.labels
    if not model.labels.has_regions:
        return [tissue_of[value] for value in model.labels.all_labels]
    return [{tissue_of[value] for value in np.ravel(region)} for region in model.labels.foreground_regions]


def _of_regions(model: Model, outputs: np.ndarray, regions: Regions) -> list[np.ndarray]:
    """A region's own output if there is one, and else the sum over its tissues."""
    meaning, per_tissue = _meaning(model), functools.cache(lambda: model.scheme.per_tissue(outputs))
    return [
        outputs[meaning.index(set(tissues))] if set(tissues) in meaning else per_tissue()[list(tissues)].sum(axis=0)
        for tissues in regions.values()
    ]
