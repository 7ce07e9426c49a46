"""A trained model, loaded safely, and nnU-Net's own steps before and after its network."""

from __future__ import annotations

import copy
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import Tensor, nn

from nnunet_mmmsca.brats.labels import declared_values
from nnunet_mmmsca.brats.schemes import Scheme
from nnunet_mmmsca.brats.volumes import Scan, Volume
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json
from nnunet_mmmsca.inference.postprocessing import PLANS_KEY, Thresholds
from nnunet_mmmsca.training import trust
from nnunet_mmmsca.training.folders import require_model
from nnunet_mmmsca.training.lookup import build_network, find_trainer
from nnunet_mmmsca.training.preprocessing import Preprocessing
from nnunet_mmmsca.training.robust import DroppingTrainer

log = logging.getLogger(__name__)

_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, AssertionError, RuntimeError)


@dataclass(frozen=True)
class Prepared:
    """A scan as one model's network takes it."""

    data: Tensor
    properties: dict[str, Any]
    turned: Volume  # The grid that nnU-Net was given,
    affine: np.ndarray  # and the scan's own orientation.


@dataclass(frozen=True)
class Model(Preprocessing):
    folder: Path
    trainer: Any
    labels: Any  # nnU-Net's label manager.
    scheme: Scheme
    mirror_axes: tuple[int, ...]
    thresholds: Thresholds | None
    folds: list[int | str]
    networks: list[nn.Module]  # One for each fold.
    digest: str  # Of the plans and the weights.

    @classmethod
    def load(cls, folder: Path, *, folds: Sequence[int | str] | None, checkpoint: str) -> Model:
        require_model(folder)
        files = _checkpoint_files(folder, folds, checkpoint)
        checkpoints = [trust.read_checkpoint(file) for file in files]
        try:
            return cls._of(folder, list(map(_fold_of, files)), checkpoints)
        except MMSCAError as error:
            raise MMSCAError(f"Cannot use {folder}: {str(error).removesuffix('.')}.") from error
        except _MALFORMED as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            raise MMSCAError(f"The plans, dataset.json and checkpoints in {folder} do not fit ({cause}).") from error

    @classmethod
    def _of(cls, folder: Path, folds: list[int | str], checkpoints: list[dict[str, Any]]) -> Model:
        first, dataset = checkpoints[0], read_json(folder / "dataset.json")
        plans = PlansManager(dict(read_json(folder / "plans.json")))
        configuration = plans.get_configuration(first["init_args"]["configuration"])
        trust.require_known_network(configuration)
        trust.require_known_steps(plans, configuration)
        trust.require_valid_geometry(configuration)
        scheme, trainer = Scheme.of_dataset(dataset), find_trainer(first["trainer_name"])
        if configuration.previous_stage_name:
            raise MMSCAError("it is the second stage of a cascade, which only nnUNetv2_predict runs")
        if not scheme.is_only_brats:
            raise MMSCAError(f"its labels {list(dataset['labels'])} are not BraTS's regions or tissues")
        # nnU-Net's label manager keeps values in quotes as text, and needs an order even where we do not use it.
        unquoted = {name: list(v) if len(v) > 1 else v[0] for name, v in declared_values(dataset["labels"]).items()}
        described = dataset | {"labels": unquoted, "regions_class_order": scheme.painted or None}
        labels = plans.get_label_manager(described)
        network = build_network(trainer, plans, configuration, described).eval()
        networks = [network, *(copy.deepcopy(network) for _ in checkpoints[1:])]
        mirror_axes = tuple(first.get("inference_allowed_mirroring_axes") or ())
        shared = {key: value for key, value in plans.plans.items() if key not in (PLANS_KEY, "configurations")}
        digest = hashlib.sha256(repr((shared, configuration, dataset, first["trainer_name"], mirror_axes)).encode())
        for each, checkpoint in zip(networks, checkpoints, strict=True):
            each.load_state_dict(checkpoint["network_weights"])
            for tensor in (*each.parameters(), *each.buffers()):
                digest.update(tensor.detach().contiguous().numpy().data)
        thresholds = Thresholds.stored(plans.plans, dataset)
        return cls(
            plans, configuration, dataset, folder, trainer, labels, scheme, mirror_axes, thresholds, folds, networks,
            digest.hexdigest(),
        )  # fmt: skip

    @property
    def is_robust(self) -> bool:
        """Whether it was trained to do without any of its sequences."""
        return issubclass(self.trainer, DroppingTrainer)

    def prepare(self, scan: Scan, *, as_stock: bool) -> Prepared:
        volumes = self.turned(scan, as_stock=as_stock)
        data, _, properties = self.run(volumes)
        stored = next(iter(scan.values())).affine
        return Prepared(torch.as_tensor(data, dtype=torch.float32).contiguous(), properties, volumes[0], stored)

    def probabilities(self, logits: Tensor, prepared: Prepared) -> np.ndarray:
        """Of each output, on the scan's own grid."""
        _, outputs = convert_predicted_logits_to_segmentation_with_correct_shape(
            logits, self.plans, self.configuration, self.labels, prepared.properties, True, torch.get_num_threads()
        )
        return np.moveaxis(replace(prepared.turned, voxels=outputs.T).oriented_like(prepared.affine).voxels, -1, 0)


def _fold_of(checkpoint: Path) -> int | str:
    fold = checkpoint.parent.name.removeprefix("fold_")
    return int(fold) if fold.isdecimal() else fold


def _checkpoint_files(folder: Path, folds: Sequence[int | str] | None, name: str) -> list[Path]:
    if not folds:
        begun = sorted(path.name.removeprefix("fold_") for path in folder.glob("fold_*") if path.is_dir())
        done = [fold for fold in begun if (folder / f"fold_{fold}" / name).is_file()]
        folds = [fold for fold in done if fold.isdecimal()] or [fold for fold in done if fold == "all"]
        if not folds:
            raise MMSCAError(
                f"{folder} has no fold with a {name}. For an unfinished one, give -chk checkpoint_latest.pth."
            )
        if unfinished := [fold for fold in begun if fold not in done]:
            log.warning("%s has no %s for fold %s, which is left out.", folder.name, name, ", ".join(unfinished))
    files = [folder / f"fold_{fold}" / name for fold in dict.fromkeys(map(str, folds))]
    if missing := [file for file in files if not file.is_file()]:
        raise MMSCAError(f"{missing[0]} does not exist.")
    return files
