"""Which runs a study has, what is left to do for each, and how much work that is. A run is one fold of one model."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_mmmsca.brats.dataset_json import declared_channels
from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.nnunet.config import RunConfig, Schedule, named_schedule
from nnunet_mmmsca.nnunet.folders import Fold, FoldName, ModelFolder
from nnunet_mmmsca.nnunet.plans import Experiment
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.status import Phase, State
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.devices import autocast, in_fastest_layout
from nnunet_mmmsca.training.engine.layers import use_faster_layers
from nnunet_mmmsca.training.engine.trainer import EngineTrainer
from nnunet_mmmsca.training.lookup import find_trainer, planned_network
from nnunet_mmmsca.training.names import PRETRAINER
from nnunet_mmmsca.training.pretraining import Pretrainer, pretraining_epochs, require_pretrainable
from nnunet_mmmsca.training.resumable import ResumableTrainer
from nnunet_mmmsca.utils.files import read_json

PASSES_PER_STEP = 3  # A backward pass costs about two forward passes.


@dataclass(frozen=True)
class Cost:
    """The cost of a run, in forward passes of one patch."""

    epochs: int
    per_epoch: int
    per_case: int


@dataclass(frozen=True)
class Run:
    """One fold of one model, with the work that a study needs from it.

    Attributes:
        validation_cases: The cases to validate on. Without any, the fold is only trained.
        subsets: Whether those cases are also scored with every subset of the sequences.
        candidate: Whether it competes in a grid. It is then validated only once it has won its fold.
        pretraining: The run whose weights it starts from, without the heads.
        weights: A file of weights to start from, with the heads.
    """

    workspace: Workspace
    fold: Fold
    cost: Cost
    config: RunConfig = field(default_factory=RunConfig)
    validation_cases: tuple[str, ...] = ()
    save_probabilities: bool = False
    subsets: bool = False
    candidate: bool = False
    pretraining: Run | None = None
    weights: Path | None = None

    def __str__(self) -> str:
        return f"{self.model.trainer}{self.config.suffix.replace('_', ' ')} fold {self.fold.name}"

    def in_fold(self, name: FoldName) -> Run:
        return replace(
            self, fold=self.model.fold(name), pretraining=self.pretraining and self.pretraining.in_fold(name)
        )

    def state(self, phase: Phase, *, job: str = "", cause: str = "") -> State:
        return State(phase, self.cost.epochs, job, cause, validates=self._is_scored)

    @property
    def name(self) -> str:
        return self.fold.run_name

    @property
    def model(self) -> ModelFolder:
        return self.fold.model

    @property
    def needs_validation(self) -> bool:
        wanted = [self.fold.probabilities_file(case) for case in self.validation_cases if self.save_probabilities]
        return self._is_scored and not (self.fold.is_finished and all(file.exists() for file in wanted))

    @property
    def needs_subsets(self) -> bool:
        return self._is_scored and self.subsets and (self.needs_validation or self.fold.subset_scores() is None)

    @property
    def _is_scored(self) -> bool:
        return bool(self.validation_cases) and not self.candidate

    @property
    def is_done(self) -> bool:
        if self._is_scored:
            return not (self.needs_validation or self.needs_subsets)
        return self.fold.is_trained or (self.candidate and self.fold.set_aside_loss() == math.inf)

    @property
    def cases_to_score(self) -> int:
        return len(self.validation_cases) * sum((self.needs_validation, self.needs_subsets))

    @property
    def work(self) -> int:
        """The forward passes that are left."""
        training = 0 if self.fold.is_trained else self.cost.epochs * self.cost.per_epoch
        return training + self.cases_to_score * self.cost.per_case


def pending_runs(runs: Sequence[Run]) -> list[Run]:
    """Return the runs that are not done, and their pre-trainings. Those that must wait for one come last."""
    pending = [run for run in runs if not run.is_done]
    waiting = {
        run: pretraining
        for run in pending
        if (pretraining := run.pretraining) and not (run.fold.is_trained or pretraining.is_done)
    }
    return [*dict.fromkeys(waiting.values()), *(run for run in pending if run not in waiting), *waiting]


def list_runs(workspace: Workspace, experiment: Experiment, options: StudyOptions) -> list[Run]:
    """List the runs fold by fold, so that an unfinished study can already be compared."""
    splits, models = read_json(experiment.splits_file), []
    folds = options.folds_of(len(splits))
    has_brats_labels = LabelScheme.of_dataset(experiment.dataset).is_only_brats
    if options.subsets and not (has_brats_labels and declared_channels(experiment.dataset) == CHANNELS):
        raise MMSCAError(f"--subsets needs BraTS's labels, and its sequences in the order {', '.join(CHANNELS)}.")
    for trainer in options.trainers:
        configs = _configs_for(trainer, experiment, options)
        models += [
            replace(
                plan_run(workspace, experiment, trainer, config),
                candidate=options.is_grid and len(configs) > 1,
                pretraining=_pretraining(workspace, experiment, trainer, config.seed) if config.pretrained else None,
                save_probabilities=options.ensemble,
                subsets=options.subsets,
            )
            for config in configs
        ]
    return [replace(run.in_fold(fold), validation_cases=tuple(splits[fold]["val"])) for fold in folds for run in models]


def plan_run(workspace: Workspace, experiment: Experiment, trainer: str, config: RunConfig) -> Run:
    """Add the run's configuration to the plans, and return a run of `fold_all`."""
    configured = experiment.with_config(config)
    model = ModelFolder.named(workspace.results, trainer, configured.plans.plans_name, configured.name)
    return Run(workspace, model.fold("all"), _cost_of(configured, trainer_class(trainer)), config)


def trainer_class(name: str) -> type[nnUNetTrainer]:
    """Find a run's trainer, which may also be the one that pre-trains."""
    return Pretrainer if name == PRETRAINER else find_trainer(name)


def _pretraining(workspace: Workspace, experiment: Experiment, trainer: str, seed: int | None) -> Run:
    shorter = experiment.scaled(preset=None, epochs=pretraining_epochs(experiment.configuration))
    return plan_run(workspace, shorter, PRETRAINER, RunConfig(seed=seed, pretrains=require_pretrainable(trainer)))


def _configs_for(name: str, experiment: Experiment, options: StudyOptions) -> list[RunConfig]:
    """Return the settings that this trainer can follow. One that is not on the engine keeps its own recipe."""
    trainer, configs = find_trainer(name), options.run_configs
    shares = [experiment.configuration.configuration.get("label_fraction", 1), *options.label_fractions]
    if not issubclass(trainer, ResumableTrainer) and min(shares) < 1:
        raise MMSCAError(f"{name} would train on all the labels. For nnU-Net with a share of them, use StockTrainer.")
    if issubclass(trainer, EngineTrainer):
        return configs
    return [RunConfig()] if options.is_grid else list(dict.fromkeys(config.without_recipe() for config in configs))


def _cost_of(experiment: Experiment, trainer: type[nnUNetTrainer]) -> Cost:
    configuration = experiment.configuration
    schedule = Schedule.from_plans(named_schedule(trainer.__name__) | configuration.configuration).for_trainer(trainer)
    patch = configuration.patch_size
    shape = [max(round(a), b) for a, b in zip(configuration.median_image_size_in_voxels, patch, strict=True)]
    tiles = math.prod(map(len, compute_steps_for_sliding_window(shape, patch, 0.5)))
    slices = experiment.plans.original_median_shape_after_transp[0] if len(patch) == 2 else 1
    batches = PASSES_PER_STEP * schedule.num_iterations_per_epoch + schedule.num_val_iterations_per_epoch
    return Cost(schedule.num_epochs, batches * configuration.batch_size, slices * tiles * 2 ** len(patch))


def seconds_per_pass(trainer: str, experiment: Experiment, *, device: str) -> float:
    """Time a training step of this trainer's network on one patch. Loading is not included."""
    configuration, channels = experiment.configuration, len(experiment.dataset["channel_names"])
    network = planned_network(find_trainer(trainer), experiment.plans, configuration, experiment.dataset).to(device)
    patch = torch.randn(1, channels, *configuration.patch_size, device=device)
    on_engine = issubclass(find_trainer(trainer), EngineTrainer)
    if on_engine:
        use_faster_layers(network, patch.device)
        patch = in_fastest_layout(patch, compiled=False)
    times: list[float] = []
    while len(times) < 3 and sum(times) < 10:  # The first step is slower, which matters only when steps are short.
        start = time.perf_counter()
        with autocast(patch.device) if on_engine else nullcontext():
            loss = network(patch).mean()
        loss.backward()
        loss.item()
        times.append(time.perf_counter() - start)
    return min(times) / PASSES_PER_STEP
