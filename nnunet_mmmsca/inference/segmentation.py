"""Ensembling the logits of folds and models into one scan's mask, probabilities and disagreement map."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import nibabel
import numpy as np
from torch import Tensor

from nnunet_mmmsca.brats.editions import TISSUES, Edition, Regions, regions_of, values_by_tissue
from nnunet_mmmsca.brats.mask_header import MaskHeader, voxel_checksum
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.inference.model import NetworkInput, TrainedModel
from nnunet_mmmsca.postprocessing.thresholds import Thresholds, whole_tumour_probability


@dataclass(frozen=True)
class ModelLogits:
    """One model's logits. As in nnU-Net, its folds are averaged as logits."""

    model: TrainedModel
    prepared: NetworkInput
    mean: Tensor
    predict_fold: Callable[[int], Tensor]  # Runs one fold by itself.

    def probabilities(self) -> np.ndarray:
        if not self.mean.isfinite().all():
            raise MMSCAError(f"The outputs of {self.model.folder.path} are not finite.")
        return self.model.probabilities(self.mean, self.prepared)


@dataclass(frozen=True)
class Segmentation:
    """The result for one scan. Each image is on the scan's own grid, and is computed on first use."""

    grid: Volume
    box: tuple[slice, ...]  # The crop that the models saw. The rest is zero in every sequence.
    logits: Sequence[ModelLogits]
    thresholds: Thresholds
    edition: Edition
    absent: tuple[str, ...]  # The sequences that the scan lacks.
    unprepared: tuple[str, ...] = ()  # The preparation that the scan lacks, if that was allowed.
    origin: tuple[str, str] = ("", "")  # For the mask's header.

    @cached_property
    def mask(self) -> nibabel.Nifti1Image:
        """The mask, in the label scheme of `edition`."""
        image = self.grid.image_of(self._labels)
        self.header.write(image.header)
        return image

    @cached_property
    def header(self) -> MaskHeader:
        return MaskHeader(self.edition, *self.origin, voxel_checksum(self._labels), self.absent, self.unprepared)

    @cached_property
    def _labels(self) -> np.ndarray:
        if not self._is_brats:
            return self.tissues
        return self._uncropped(np.array(values_by_tissue(self.edition.labels), np.uint8)[self._postprocessed])

    @property
    def _is_brats(self) -> bool:
        return self.logits[0].model.is_brats

    @cached_property
    def tissues(self) -> np.ndarray:
        """The mask as `Tissue` values, or as the model's own if those are not BraTS's."""
        return self._uncropped(self._postprocessed)

    @cached_property
    def probabilities(self) -> nibabel.Nifti1Image:
        """The probabilities before post-processing: of WT, TC, ET and any RC or CC, or else of the model's outputs."""
        regions = regions_of({tissue for each in self.logits for tissue in each.model.scheme.labels.values()})
        regions = {name: tissues for name, tissues in regions.items() if name not in TISSUES}
        maps = [
            _region_probabilities(model, outputs, regions) if model.is_brats else list(outputs)
            for model, outputs in self._outputs
        ]
        return self.grid.image_of(self._uncropped(np.moveaxis(np.mean(maps, axis=0), 0, -1).clip(0, 1)))

    @cached_property
    def disagreement(self) -> nibabel.Nifti1Image:
        """The percentage of all folds whose own label differs from the ensemble's. Each fold runs again for this."""
        differing = [
            each.model.segment(each.model.probabilities(each.predict_fold(fold), each.prepared)) != self._ensembled
            for each in self.logits
            for fold in range(len(each.model.networks))
        ]
        share = np.sum(differing, axis=0, dtype=np.float32) / len(differing)
        return self.grid.image_of(self._uncropped(np.rint(100 * share).astype(np.uint8)))

    @cached_property
    def _outputs(self) -> list[tuple[TrainedModel, np.ndarray]]:
        return [(each.model, each.probabilities()) for each in self.logits]

    @cached_property
    def _ensembled(self) -> np.ndarray:
        """The mask from the models' mean probabilities, as in nnU-Net, or per tissue if their outputs differ."""
        (first, outputs), *others = self._outputs
        if all(_output_tissues(model) == _output_tissues(first) for model, _ in others):
            return first.segment(sum((each for _, each in others), outputs) / len(self._outputs))
        per_tissue = functools.reduce(
            np.add, (model.scheme.tissue_probabilities(each) for model, each in self._outputs)
        )
        return per_tissue.argmax(axis=0).astype(np.uint8)

    @cached_property
    def _postprocessed(self) -> np.ndarray:
        per_model = (
            whole_tumour_probability(model.scheme.tissue_probabilities(outputs)) for model, outputs in self._outputs
        )
        needed = self.thresholds.probability and self._is_brats
        tumour = functools.reduce(np.add, per_model) / len(self._outputs) if needed else None
        voxel_mm3 = math.prod(self.grid.spacing)
        return self.thresholds.apply(self._ensembled, voxel_mm3=voxel_mm3, tumour=tumour, is_brats=self._is_brats)

    def _uncropped(self, cropped: np.ndarray) -> np.ndarray:
        full = np.zeros((*self.grid.voxels.shape, *cropped.shape[3:]), cropped.dtype, order="F")
        full[self.box] = cropped
        return full


def _output_tissues(model: TrainedModel) -> list[object]:
    """Return the tissues of each output."""
    tissue_of = model.scheme.labels
    if not model.labels.has_regions:
        return [tissue_of[value] for value in model.labels.all_labels]
    return [{tissue_of[value] for value in np.ravel(region)} for region in model.labels.foreground_regions]


def _region_probabilities(model: TrainedModel, outputs: np.ndarray, regions: Regions) -> list[np.ndarray]:
    """Return each region's probability: its own output if there is one, and else the sum over its tissues."""
    by_output, per_tissue = _output_tissues(model), functools.cache(lambda: model.scheme.tissue_probabilities(outputs))
    return [
        outputs[by_output.index(set(tissues))] if set(tissues) in by_output else per_tissue()[list(tissues)].sum(axis=0)
        for tissues in regions.values()
    ]
