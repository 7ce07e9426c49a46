"""`Segmenter`, which preprocesses scans and segments them with an ensemble of folds and models."""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import torch
from nibabel.spatialimages import SpatialImage

from nnunet_mmmsca.brats.cases import Case, FoundCases, case_of_files, find_scans
from nnunet_mmmsca.brats.checks import require_prepared
from nnunet_mmmsca.brats.editions import (
    CHANNELS,
    OWN_LABELS,
    Edition,
    edition_to_write,
    require_editions,
)
from nnunet_mmmsca.brats.scans import check_scan, read_scan
from nnunet_mmmsca.brats.sources import Source, read_source
from nnunet_mmmsca.brats.volumes import Scan, Volume, bounding_box
from nnunet_mmmsca.errors import MMSCAError, raise_if_any
from nnunet_mmmsca.inference.logits import DEFAULT_PASSES, FastPredictor, StockPredictor
from nnunet_mmmsca.inference.model import NetworkInput, TrainedModel
from nnunet_mmmsca.inference.segmentation import ModelLogits, Segmentation
from nnunet_mmmsca.nnunet.folders import FINAL_CHECKPOINT, FoldName
from nnunet_mmmsca.postprocessing.thresholds import Thresholds
from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.training.devices import choose_device
from nnunet_mmmsca.utils.cache import digest
from nnunet_mmmsca.utils.files import PathLike, as_paths

log = logging.getLogger(__name__)

ROBUST_ADVICE = "Only models of MMSCATrainer_robust can do without a sequence."
METHOD_VERSION = 3  # Raise this when the same model and settings would give another mask, so that reruns remake it.

Image = PathLike | SpatialImage | np.ndarray


@dataclass(frozen=True)
class PreprocessedCase:
    """A scan that has been preprocessed for every model."""

    grid: Volume
    box: tuple[slice, ...]
    prepared: list[NetworkInput]  # For each model.
    edition: Edition
    absent: tuple[str, ...]
    unprepared: tuple[str, ...]
    thresholds: Thresholds


class Segmenter:
    """An ensemble of the folds of one or more models, kept loaded to segment scans.

    Args:
        models: nnU-Net's `Trainer__plans__configuration` folders, or zip files of them.
        folds: By default, every finished fold.
        checkpoint: The name of the file in each fold.
        device: By default, `cuda` if there is one, and else `cpu`.
        mirror: Whether to average over mirrorings of the scan.
        tiles: Whether to use nnU-Net's own sliding window and precision.
        one_pass: Whether to take a brain whole if it is little larger than the patch. That can cost a Dice point.
        exhaustive: Whether every tile gets every fold and mirroring, in place of a share of them.
        passes: The size of that share. The default is 8 for BraTS, and else all. Fewer cost some accuracy.
        postprocess: Whether to apply the models' stored thresholds.
        allow_unprepared: Whether to accept a scan with its skull or with misaligned sequences.

    Example:
        segmenter = Segmenter("MMSCATrainer__nnUNetPlans__3d_fullres")
        segmenter("BraTS2021_00000").to_filename("mask.nii.gz")
        mask = segmenter(t1="a.nii.gz", t1ce="b.nii.gz", t2="c.nii.gz", flair=nibabel.load("d.nii.gz"))
        mask = segmenter(array, affine=affine)  # With `segmenter.channels` along the first axis.
    """

    def __init__(
        self,
        models: PathLike | Sequence[PathLike],
        *,
        folds: Sequence[FoldName] | FoldName | None = None,
        checkpoint: str = FINAL_CHECKPOINT,
        device: str | None = None,
        mirror: bool = True,
        tiles: bool = False,
        one_pass: bool = False,
        exhaustive: bool = False,
        passes: int | None = None,
        postprocess: bool = True,
        allow_unprepared: bool = False,
    ) -> None:
        folders = as_paths(models)
        folds = [folds] if isinstance(folds, int | str) else folds
        if not folders:
            raise MMSCAError("Name at least one model folder.")
        self.device = torch.device(choose_device(device))
        self.models = [TrainedModel.load(folder, folds=folds, checkpoint=checkpoint) for folder in folders]
        self.channels = tuple(dict.fromkeys(name for model in self.models for name in model.channels))
        self.is_brats = all(model.is_brats for model in self.models)
        if not self.is_brats and any(model.scheme != self.models[0].scheme for model in self.models):
            raise MMSCAError("Models whose labels are not BraTS's can be ensembled only if they have the same labels.")
        self.allow_missing = all(model.is_robust for model in self.models)
        self.thresholds = Thresholds.minimum([m.thresholds for m in self.models if m.thresholds and postprocess])
        if passes is not None and (passes < 1 or exhaustive or tiles):
            raise MMSCAError("--passes is at least 1, and goes with neither --exhaustive nor --tiles.")
        if passes is None and self.is_brats and not exhaustive:  # Only for BraTS is it known to cost no accuracy.
            passes = DEFAULT_PASSES
        settings = METHOD_VERSION, [model.digest for model in self.models], mirror, tiles, one_pass, self.thresholds
        self.digest = digest((settings, passes))
        self._tiles, self._allow_unprepared, self._lock = tiles, allow_unprepared, threading.Lock()
        run = partial(StockPredictor) if tiles else partial(FastPredictor, one_pass=one_pass, passes=passes)
        try:
            self._predictors = [run(model, device=self.device, mirror=mirror) for model in self.models]
        except RuntimeError as error:
            if not upstream.is_out_of_memory(error):
                raise
            raise MMSCAError(f"{self.device} has no room for the models. Free it, or use -device cpu.") from error

    def __call__(
        self,
        case: PathLike | np.ndarray | None = None,
        *,
        edition: str | None = None,
        affine: np.ndarray | None = None,
        **sequences: Image,
    ) -> nibabel.Nifti1Image:
        """Return the mask. The arguments are those of `segment`."""
        return self.segment(case, edition=edition, affine=affine, **sequences).mask

    def segment(
        self,
        case: PathLike | np.ndarray | None = None,
        *,
        edition: str | None = None,
        affine: np.ndarray | None = None,
        **sequences: Image,
    ) -> Segmentation:
        """Segment a case, and return its `mask` with the `probabilities` and the `disagreement` between folds.

        Args:
            case: A case's folder, or an array with `channels` along its first axis.
            edition: Whose labels the mask gets, in place of the input's.
            affine: For arrays: the 4 × 4 matrix from voxels to millimetres in RAS, as in nibabel.
            sequences: In place of `case`: `t1`, `t1ce`, `t2` and `flair`, each a path, a nibabel image or an array.
        """
        if (case is None) == (not sequences):
            raise MMSCAError("Give either a case's folder, or its sequences as t1=, t1ce=, t2= and flair=.")
        if isinstance(case, np.ndarray):
            if case.ndim != 4 or len(case) != len(self.channels):
                raise MMSCAError(
                    f"The array has shape {case.shape}, not {', '.join(self.channels)} along its first axis."
                )
            scan, named = self._read_images(dict(zip(self.channels, case, strict=True)), affine)
        else:
            scan, named = self._read_case(Path(case)) if case else self._read_images(self.by_channel(sequences), affine)
        return self.run(self.prepare(scan, self.edition_for(named, wanted=edition), named=named.editions))

    def find(self, sources: Sequence[Source]) -> FoundCases:
        """Find the cases in the sources. `_0000` is the models' first channel, unless their channel orders differ."""
        orders = {model.channels for model in self.models}
        numbering = orders.pop() if len(orders) == 1 else None
        found = find_scans(sources, channels=self.channels, numbering=numbering, allow_missing=self.allow_missing)
        return replace(found, cases=[replace(case, as_is=not self.is_brats) for case in found.cases])

    def by_channel[Given](self, sequences: Mapping[str, Given]) -> dict[str, Given]:
        known = {channel.lower(): channel for channel in (CHANNELS if self.is_brats else self.channels)}
        if unknown := sequences.keys() - known.keys():
            raise MMSCAError(f"The sequences are {', '.join(known)}, not {min(unknown)}.")
        if unnamed := [channel for channel in self.channels if channel not in known.values()]:
            raise MMSCAError(f"The model does not say which sequence {unnamed[0]} is. Name the files CASE_0000.nii.gz.")
        given = {channel: sequences[channel.lower()] for channel in self.channels if channel.lower() in sequences}
        if (missing := [name for name in self.channels if name not in given]) and not (self.allow_missing and given):
            advice = f" {ROBUST_ADVICE}" if self.is_brats and given else ""
            raise MMSCAError(f"The model also needs {' and '.join(missing).lower()}.{advice}")
        return given

    def edition_for(self, case: Case, *, wanted: str | None = None, may_drop: bool = False) -> Edition:
        """Return the edition whose labels a case's mask gets. `may_drop` allows one that lacks a model's region."""
        if not self.is_brats:
            options = require_editions(wanted) if wanted else (*case.editions, *self.models[0].editions)
            edition = next((each for each in options if each.own_regions == self.models[0].scheme.regions), OWN_LABELS)
            if wanted and edition is OWN_LABELS:
                raise MMSCAError(f"The model's labels are not those of {wanted}. Leave --edition out.")
            return edition
        trained_on = [edition for model in self.models for edition in model.editions]
        return edition_to_write(
            self.tissues, case.editions, wanted=wanted, trained_on=trained_on, case=case.name, may_drop=may_drop
        )

    @property
    def tissues(self) -> set[int]:
        return {tissue for model in self.models for tissue in model.tissues}

    def prepare(self, scan: Scan, edition: Edition, *, named: Sequence[Edition] = ()) -> PreprocessedCase:
        """Preprocess a scan, in any thread, even during `run`. `edition` is the mask's, `named` the file names'."""
        grid = next(iter(scan.values()))
        skull = all(model.takes_skull for model in self.models)
        unprepared = require_prepared(scan, allow=self._allow_unprepared, may_have_skull=skull) if self.is_brats else ()
        if unprepared:
            log.warning("The mask of %s is unreliable: %s.", grid.path, ", ".join(unprepared))
        box = bounding_box(np.logical_or.reduce([volume.voxels.T != 0 for volume in scan.values()]))[::-1]
        cropped = {name: replace(volume, voxels=volume.voxels[box]) for name, volume in scan.items()}
        if absent := tuple(channel for channel in self.channels if channel not in scan):
            caution = " Its enhancing tumour is unreliable." if "T1ce" in absent else ""
            log.warning("Segmenting %s without %s.%s", grid.path, ", ".join(absent), caution)
        prepared = [model.prepare(cropped, as_stock=self._tiles) for model in self.models]
        return PreprocessedCase(
            grid, box, prepared, edition, absent, unprepared, self.thresholds.capped(edition, *named)
        )

    def run(self, case: PreprocessedCase) -> Segmentation:
        def predict(index: int, fold: int | None = None) -> torch.Tensor:
            try:
                with self._lock:
                    return self._predictors[index](case.prepared[index].data, fold)
            except torch.OutOfMemoryError as error:
                raise MMSCAError(f"The device ran out of memory on {case.grid.path}. Try -device cpu.") from error

        logits = [
            ModelLogits(model, case.prepared[index], predict(index), partial(predict, index))
            for index, model in enumerate(self.models)
        ]
        return Segmentation(case.grid, case.box, logits, case.thresholds, case.edition, case.absent, case.unprepared)

    def _read_case(self, path: Path) -> tuple[Scan, Case]:
        found = self.find([read_source(path)])
        raise_if_any(list(found.problems.values()))
        if len(found.cases) > 1:
            raise MMSCAError(f"{path} holds {len(found.cases)} cases. Name one, or use mmsca predict.")
        return read_scan(found.cases[0]), found.cases[0]

    def _read_images(self, given: Mapping[str, Image], affine: np.ndarray | None) -> tuple[Scan, Case]:
        images = {name: _with_affine(image, affine) for name, image in given.items()}
        files = {n: image.get_filename() if isinstance(image, SpatialImage) else image for n, image in images.items()}
        paths = {name: Path(file or f"the {name} image") for name, file in files.items()}
        volumes = {
            name: Volume.of(image, paths[name]) if isinstance(image, SpatialImage) else Volume.read(paths[name])
            for name, image in images.items()
        }
        return check_scan(volumes, allow_missing=self.allow_missing, as_is=not self.is_brats), case_of_files(paths)


def _with_affine(image: Image, affine: np.ndarray | None) -> PathLike | SpatialImage:
    if isinstance(image, str | os.PathLike | SpatialImage):
        return image
    if affine is None or np.shape(affine) != (4, 4):
        raise MMSCAError("An array needs affine=, the 4 × 4 matrix that places its voxels in space.")
    return nibabel.Nifti1Image(np.asarray(image, np.float32), np.asarray(affine))
