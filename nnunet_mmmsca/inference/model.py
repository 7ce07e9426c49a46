"""A trained model, loaded safely, and nnU-Net's own steps before and after its network."""

from __future__ import annotations

import copy
import hashlib
import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn

from nnunet_mmmsca import discovery
from nnunet_mmmsca.brats.dataset_json import declared_channels, declared_values
from nnunet_mmmsca.brats.editions import Edition, Tissue, editions_mentioned
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.brats.sources import is_archive, unpack
from nnunet_mmmsca.brats.volumes import LPS, RAS, Scan, Volume
from nnunet_mmmsca.errors import MMSCAError, format_names
from nnunet_mmmsca.nnunet.folders import FINAL_CHECKPOINT, LATEST_CHECKPOINT, VERSION_1, Fold, FoldName, ModelFolder
from nnunet_mmmsca.nnunet.loading import (
    read_checkpoint,
    require_known_network,
    require_known_steps,
    require_valid_geometry,
)
from nnunet_mmmsca.postprocessing.thresholds import THRESHOLDS_KEY, Thresholds
from nnunet_mmmsca.training.lookup import UnknownTrainerError, find_trainer, planned_network
from nnunet_mmmsca.training.trainers import MMSCATrainer_robust
from nnunet_mmmsca.utils.files import JsonObject, PathLike

log = logging.getLogger(__name__)

_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, AssertionError, RuntimeError)


@dataclass(frozen=True)
class Preprocessing:
    plans: PlansManager
    configuration: ConfigurationManager
    dataset: JsonObject

    @cached_property
    def channels(self) -> tuple[str, ...]:
        """The channel names, or numbers if the names are not unique, as with four that are all called MRI."""
        names = declared_channels(self.dataset)
        return names if len(set(names)) == len(names) else tuple(f"channel {index}" for index in range(len(names)))

    @property
    def reorients(self) -> bool:
        """Whether nnU-Net's reader turned the training scans to RAS."""
        return self.plans.plans.get("image_reader_writer", "").endswith("WithReorient")

    def oriented(self, scan: Scan, *, as_stock: bool = False) -> list[Volume]:
        """Return the channels oriented as in training, zeros if absent. A non-reorienting reader saw BraTS in LPS."""
        grid = next(iter(scan.values()))
        blank = replace(grid, voxels=np.broadcast_to(np.float32(0), grid.voxels.shape))
        without_reorienting = grid.affine if as_stock else LPS
        affine = RAS if self.reorients else without_reorienting
        return [scan.get(name, blank).oriented_like(affine) for name in self.channels]

    def run(self, volumes: Sequence[Volume], labels: Volume | None = None) -> tuple[np.ndarray, np.ndarray, JsonObject]:
        """Run nnU-Net's preprocessing, and return the image, the labels and its properties."""
        zooms = volumes[0].image_of(volumes[0].voxels, in_mm=True).header.get_zooms()
        return self.configuration.preprocessor_class(verbose=False).run_case_npy(
            np.array([volume.voxels.T for volume in volumes], np.float32, order="C"),
            labels and np.array([labels.oriented_like(volumes[0].affine).voxels.T], np.int16, order="C"),
            {"spacing": [float(size) for size in zooms[::-1]]},
            self.plans,
            self.configuration,
            self.dataset,
        )

    def save(self, scan: Scan, labels: np.ndarray | None, stem: Path) -> None:
        """Preprocess and save a training case. `labels` have the dataset's values; None means all background."""
        grid = next(iter(scan.values()))
        mask = replace(grid, voxels=np.zeros(grid.voxels.shape, np.uint8) if labels is None else labels)
        image, target, properties = self.run(self.oriented(scan), mask)
        image, target = image.astype(np.float32, copy=False), target.astype(np.int16)
        (blocks, chunks), (target_blocks, target_chunks) = (
            comp_blosc2_params(each.shape, tuple(self.configuration.patch_size), each.itemsize)
            for each in (image, target)
        )
        nnUNetDatasetBlosc2.save_case(
            image, target, properties, str(stem), chunks, blocks, target_chunks, target_blocks
        )


@dataclass(frozen=True)
class NetworkInput:
    """A scan, preprocessed for one model's network."""

    data: Tensor
    properties: JsonObject
    oriented: Volume  # The grid that nnU-Net was given.
    affine: np.ndarray  # The scan's own orientation.


@dataclass(frozen=True)
class TrainedModel(Preprocessing):
    folder: ModelFolder
    trainer: type[nnUNetTrainer]
    labels: LabelManager
    scheme: LabelScheme
    is_brats: bool  # Whether all its labels are BraTS's tissues. If not, scans and labels are taken as they are.
    mirror_axes: tuple[int, ...]
    thresholds: Thresholds | None
    folds: list[FoldName]
    networks: list[nn.Module]  # One for each fold.
    digest: str  # A hash of the plans and the weights.

    @classmethod
    def load(
        cls, folder: Path, *, folds: Sequence[FoldName] | None, checkpoint: str = FINAL_CHECKPOINT
    ) -> TrainedModel:
        if folder.is_file() and is_archive(folder):
            with tempfile.TemporaryDirectory(prefix="mmsca-model-", ignore_cleanup_errors=True) as scratch:
                unpacked = _unpack_model(folder, Path(scratch, folder.stem))
                return replace(cls.load(unpacked, folds=folds, checkpoint=checkpoint), folder=ModelFolder(folder))
        chosen = _chosen_folds(model := ModelFolder.open(folder), folds, checkpoint)
        checkpoints = [read_checkpoint(fold.checkpoint(checkpoint)) for fold in chosen]
        try:
            return cls._of(model, [fold.name for fold in chosen], checkpoints)
        except MMSCAError as error:
            raise MMSCAError(f"Cannot use {folder}: {str(error).removesuffix('.')}.") from error
        except _MALFORMED as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            raise MMSCAError(f"The plans, dataset.json and checkpoints in {folder} do not fit ({cause}).") from error

    @classmethod
    def _of(cls, folder: ModelFolder, folds: list[FoldName], checkpoints: list[JsonObject]) -> TrainedModel:
        first, dataset = checkpoints[0], folder.dataset
        plans = PlansManager(dict(folder.plans))
        configuration = plans.get_configuration(first["init_args"]["configuration"])
        require_known_network(configuration)
        require_known_steps(plans, configuration)
        require_valid_geometry(configuration)
        scheme, trainer = LabelScheme.of_dataset(dataset), _installed_trainer(first["trainer_name"])
        if configuration.previous_stage_name:
            raise MMSCAError("it is the second stage of a cascade, which only nnUNetv2_predict runs")
        if not (is_brats := scheme.is_only_brats):
            scheme = LabelScheme.of_own_values(dataset)
        # nnU-Net's label manager keeps values in quotes as text, and needs an order even where we do not use it.
        unquoted = {name: list(v) if len(v) > 1 else v[0] for name, v in declared_values(dataset["labels"]).items()}
        described = dataset | {"labels": unquoted, "regions_class_order": scheme.regions_class_order or None}
        labels = plans.get_label_manager(described)
        network = planned_network(trainer or nnUNetTrainer, plans, configuration, described).eval()
        if trainer is None:
            _require_planned_weights(first, network)
            trainer = nnUNetTrainer
        networks = [network, *(copy.deepcopy(network) for _ in checkpoints[1:])]
        mirror_axes = tuple(first.get("inference_allowed_mirroring_axes") or ())
        shared = {key: value for key, value in plans.plans.items() if key not in (THRESHOLDS_KEY, "configurations")}
        # Format 1 stores this digest, of a Python literal and the weights, in an unfinished adaptation.
        digest_input = shared, configuration.configuration, dataset, first["trainer_name"], mirror_axes
        digest = hashlib.sha256(str(digest_input).encode())
        for fold_network, checkpoint in zip(networks, checkpoints, strict=True):
            fold_network.load_state_dict(checkpoint["network_weights"])
            for tensor in (*fold_network.parameters(), *fold_network.buffers()):
                digest.update(tensor.detach().contiguous().numpy().data)
        # With tissues beyond BraTS's, they were learnt on the tumour alone, but would apply to every label.
        thresholds = (
            Thresholds.stored(plans.plans, dataset) if is_brats == LabelScheme.of_dataset(dataset).is_brats else None
        )
        return cls(
            plans, configuration, dataset, folder, trainer, labels, scheme, is_brats, mirror_axes, thresholds, folds,
            networks, digest.hexdigest(),
        )  # fmt: skip

    @property
    def is_robust(self) -> bool:
        """Whether it was trained to segment with any of its sequences missing."""
        return issubclass(self.trainer, MMSCATrainer_robust)

    @property
    def editions(self) -> list[Edition]:
        """The editions that it was trained on, if this package converted them."""
        return editions_mentioned(self.dataset.get("description"))

    @property
    def tissues(self) -> set[int]:
        return {tissue for tissue in self.scheme.labels.values() if tissue in list(Tissue)}

    @property
    def takes_skull(self) -> bool:
        """Whether it was trained on a task whose scans may have their skull."""
        return Tissue.CYST in self.tissues or any(edition.may_have_skull for edition in self.editions)

    def segment(self, outputs: np.ndarray) -> np.ndarray:
        """Return the `Tissue` values or, for other labels than BraTS's, the mask that nnU-Net makes of `outputs`."""
        if self.is_brats:
            return self.scheme.segment(outputs)
        values = self.labels.convert_probabilities_to_segmentation(outputs)
        return np.asarray(values, np.min_scalar_type(max(self.scheme.labels)))

    def prepare(self, scan: Scan, *, as_stock: bool) -> NetworkInput:
        volumes = self.oriented(scan, as_stock=as_stock or not self.is_brats)
        data, _, properties = self.run(volumes)
        stored = next(iter(scan.values())).affine
        return NetworkInput(torch.as_tensor(data, dtype=torch.float32).contiguous(), properties, volumes[0], stored)

    def probabilities(self, logits: Tensor, prepared: NetworkInput) -> np.ndarray:
        """Return each output's probabilities, on the scan's own grid."""
        _, outputs = convert_predicted_logits_to_segmentation_with_correct_shape(
            logits, self.plans, self.configuration, self.labels, prepared.properties, True, torch.get_num_threads()
        )
        return np.moveaxis(replace(prepared.oriented, voxels=outputs.T).oriented_like(prepared.affine).voxels, -1, 0)


def load_network(model_dir: PathLike, fold: FoldName = 0, *, checkpoint: str = FINAL_CHECKPOINT) -> nn.Module:
    """Return one fold's network, on the CPU and in evaluation mode. It maps preprocessed patches to logits.

    Args:
        model_dir: nnU-Net's `Trainer__plans__configuration` folder.
        fold: A number, or "all".
        checkpoint: The name of the file in that fold.

    Example:
        logits = load_network("MMSCATrainer__nnUNetPlans__3d_fullres")(torch.zeros(1, 4, 128, 128, 128))
    """
    return TrainedModel.load(Path(model_dir), folds=[fold], checkpoint=checkpoint).networks[0]


def _unpack_model(archive: Path, target: Path) -> Path:
    unpack(archive, target, suffixes=(".json", ".pth", ".pkl"))
    if any(target.rglob("plans.pkl")):
        raise MMSCAError(f"{archive} {VERSION_1}")
    models = sorted(file.parent for file in target.rglob("plans.json") if ModelFolder(file.parent).exists)
    if len(models) != 1:
        names = format_names([model.name for model in models]) or "no folder with plans.json and dataset.json"
        raise MMSCAError(f"{archive} must hold one model, and holds {names}. Unpack it, and name the model's folder.")
    return models[0]


def _installed_trainer(name: str) -> type[nnUNetTrainer] | None:
    with suppress(UnknownTrainerError):
        return find_trainer(name)
    return None


def _require_planned_weights(checkpoint: JsonObject, planned: nn.Module) -> None:
    """Accept a checkpoint whose trainer is not installed only if it has exactly the planned network's weights."""
    name, weights = checkpoint["trainer_name"], (checkpoint["network_weights"], planned.state_dict())
    stored, expected = ({key: value.shape for key, value in each.items()} for each in weights)
    if stored != expected:
        raise MMSCAError(
            f"its trainer {name} is not installed, and its weights are not those of the planned network. Add the "
            f"folder of that trainer's file to {discovery.VARIABLE}"
        )
    log.warning("%s is not installed. Its weights fit the planned network exactly, so that is used.", name)


def _chosen_folds(model: ModelFolder, names: Sequence[FoldName] | None, checkpoint: str) -> list[Fold]:
    """Return the named folds, or else the numbered ones that have the checkpoint, or else `fold_all`."""
    if any(fold.has_only_safetensors for fold in model.folds()):
        raise MMSCAError(
            f"{model.path} has the .safetensors checkpoints of nnU-Net 2.9, which is not supported yet. "
            "Run it with that version's nnUNetv2_predict."
        )
    if names:
        folds = list(dict.fromkeys(map(model.fold, names)))
        if missing := [file for fold in folds if not (file := fold.checkpoint(checkpoint)).is_file()]:
            raise MMSCAError(f"{missing[0]} does not exist.")
        return folds
    ready = [fold for fold in model.folds() if fold.checkpoint(checkpoint).is_file()]
    folds = [fold for fold in ready if isinstance(fold.name, int)] or [fold for fold in ready if fold.name == "all"]
    if not folds:
        raise MMSCAError(
            f"{model.path} has no fold with a {checkpoint}. For an unfinished one, give -chk {LATEST_CHECKPOINT}."
        )
    if unfinished := [str(fold.name) for fold in model.folds() if fold not in ready]:
        log.warning("%s has no %s for fold %s, which is left out.", model.name, checkpoint, ", ".join(unfinished))
    return folds
