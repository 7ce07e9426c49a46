"""Adding configurations to nnU-Net's plans, for a study or for people who call `nnUNetv2_train` themselves."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nnunetv2.paths import nnUNet_preprocessed
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.nnunet.config import RunConfig, Schedule, derive_configuration, scaled_name
from nnunet_mmmsca.nnunet.loading import require_valid_geometry
from nnunet_mmmsca.utils.files import JsonObject, read_json, write_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Experiment:
    """A configuration in a file of plans."""

    file: Path
    plans: PlansManager
    name: str

    @classmethod
    def read(cls, file: Path, name: str) -> Experiment:
        plans = PlansManager(read_json(file))
        if name not in plans.available_configurations:
            raise MMSCAError(
                f"The plans have no configuration {name!r}, only {', '.join(plans.available_configurations)}."
            )
        require_valid_geometry(plans.get_configuration(name))
        return cls(file, plans, name)

    @classmethod
    def find(cls, dataset_id: int, plans: str, name: str) -> Experiment:
        if not nnUNet_preprocessed.get():
            raise MMSCAError("nnUNet_preprocessed is not set.")
        pattern = f"Dataset{dataset_id:03d}_*/{plans}.json"
        if not (files := list(Path(nnUNet_preprocessed).glob(pattern))):
            raise MMSCAError(
                f"{nnUNet_preprocessed} has no {pattern}. Run nnUNetv2_plan_and_preprocess -d {dataset_id} first."
            )
        if len(files) > 1:
            raise MMSCAError(f"{nnUNet_preprocessed} must hold one {pattern}, and holds {len(files)}.")
        return cls.read(files[0], name)

    @property
    def configuration(self) -> ConfigurationManager:
        return self.plans.get_configuration(self.name)

    @cached_property
    def dataset(self) -> JsonObject:
        return read_json(self.file.with_name("dataset.json"))

    @property
    def splits_file(self) -> Path:
        return self.file.with_name("splits_final.json")

    @property
    def is_preprocessed(self) -> bool:
        return (self.file.parent / self.configuration.data_identifier).is_dir()

    def scaled(self, *, preset: str | None, epochs: int | None) -> Experiment:
        child = derive_configuration(self.name, self.configuration.configuration, preset=preset, epochs=epochs)
        Schedule.from_plans(child | ({} if epochs is None else {"num_epochs": epochs}))
        return self._with(scaled_name(self.name, preset=preset, epochs=epochs), child)

    def with_entries(self, word: str, entries: JsonObject) -> Experiment:
        """Return a child configuration whose name ends in `word`, and so has results folders of its own."""
        return self._with(f"{self.name}_{word}", {"inherits_from": self.name} | entries)

    def with_config(self, config: RunConfig) -> Experiment:
        """Return a child configuration with these settings, and add it to the plans."""
        wanted, planned = config.patches_per_update, self.configuration.batch_size
        if wanted and wanted % planned:
            raise MMSCAError(
                f"A batch is reached by accumulating the plan's batches of {planned}, so it cannot be {wanted}."
            )
        return self._with(self.name + config.suffix, {"inherits_from": self.name} | config.to_plans())

    def _with(self, name: str, child: JsonObject) -> Experiment:
        """Add a configuration to the plans. An existing one is kept, because models may have been trained with it."""
        plans = read_json(self.file)
        if name not in plans["configurations"]:
            plans["configurations"][name] = child
            write_json(self.file, plans)
        return Experiment(self.file, PlansManager(plans), name)


def configure(
    dataset_id: int,
    config: RunConfig,
    *,
    plans: str = "nnUNetPlans",
    configuration: str = "3d_fullres",
    preset: str | None = None,
    epochs: int | None = None,
) -> str:
    """Add a configuration with these settings to the plans in `$nnUNet_preprocessed`, and return its name.

    Example:
        configure(1, RunConfig(optimizer="adamw", initial_lr=1e-3, seed=1), epochs=200)
    """
    added = Experiment.find(dataset_id, plans, configuration).scaled(preset=preset, epochs=epochs).with_config(config)
    if added.is_preprocessed:
        log.info("Its data already exists. Do not preprocess it: nnU-Net would first delete the shared data.")
    else:
        log.warning("Before training, run: %s", preprocess_command(added.plans.dataset_name, plans, added.name))
    return added.name


def preprocess_command(dataset_name: str, plans: str, configuration: str) -> str:
    dataset_id = int(dataset_name.removeprefix("Dataset").partition("_")[0])
    return f"nnUNetv2_preprocess -d {dataset_id} -plans_name {plans} -c {configuration}"
