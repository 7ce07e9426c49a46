"""One fold of one model."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json
from nnunet_mmmsca.report.subsets import read_subsets
from nnunet_mmmsca.study.configure import Experiment
from nnunet_mmmsca.study.cost import Cost
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.variants import Variant
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.engine.trainer import EngineTrainer
from nnunet_mmmsca.training.families import PRETRAINER
from nnunet_mmmsca.training.lookup import find_trainer
from nnunet_mmmsca.training.pretraining import pretraining_epochs, require_pretrainable
from nnunet_mmmsca.training.safe import SafeTrainer
from nnunet_mmmsca.training.settings import SET_ASIDE_FILE, Settings


@dataclass(frozen=True)
class Run:
    model: Path
    fold: int | str
    cost: Cost
    variant: Variant = field(default_factory=Variant)
    validation_cases: tuple[str, ...] = ()  # Without any, it is only trained.
    save_probabilities: bool = False
    subsets: bool = False
    candidate: bool = False  # Of a grid. It is validated only once it has won its fold.
    pretraining: Run | None = None  # It starts from that run's weights, without the heads,
    weights: Path | None = None  # or from all of these.

    def __str__(self) -> str:
        return f"{self.trainer}{self.variant.suffix.replace('_', ' ')} fold {self.fold}"

    @property
    def name(self) -> str:
        return f"{self.model.name}__fold_{self.fold}"

    @property
    def trainer(self) -> str:
        return self.model.name.partition("__")[0]

    @property
    def network(self) -> str:
        """A trainer that builds it."""
        return self.variant.pretrains or self.trainer

    @property
    def folder(self) -> Path:
        return self.model / f"fold_{self.fold}"

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint_final.pth"

    @property
    def trained(self) -> bool:
        return self.checkpoint.exists()

    @property
    def needs_validation(self) -> bool:
        wanted = ["summary.json", *(f"{case}.npz" for case in self.validation_cases if self.save_probabilities)]
        return self._is_scored and not all((self.folder / "validation" / name).exists() for name in wanted)

    @property
    def needs_subsets(self) -> bool:
        return self._is_scored and self.subsets and (self.needs_validation or read_subsets(self.folder) is None)

    @property
    def _is_scored(self) -> bool:
        return bool(self.validation_cases) and not self.candidate

    @property
    def finished(self) -> bool:
        if self._is_scored:
            return not (self.needs_validation or self.needs_subsets)
        return self.trained or (self.candidate and (self.folder / SET_ASIDE_FILE).exists() and self._diverged)

    @property
    def _diverged(self) -> bool:
        return self.set_aside_loss == math.inf

    @property
    def set_aside_loss(self) -> float:
        """Infinite if the training diverged."""
        loss = read_json(self.folder / SET_ASIDE_FILE)["loss"]
        return loss if loss is not None and math.isfinite(loss) else math.inf

    @property
    def cases_to_score(self) -> int:
        return len(self.validation_cases) * (self.needs_validation + self.needs_subsets)

    @property
    def work(self) -> int:
        return (
            0 if self.trained else self.cost.epochs * self.cost.per_epoch
        ) + self.cases_to_score * self.cost.per_case


def list_runs(workspace: Workspace, experiment: Experiment, options: StudyOptions) -> list[Run]:
    """Fold by fold, so that an unfinished study can already be compared."""
    splits = read_json(workspace.preprocessed / "splits_final.json")
    folds, models = options.folds_of(len(splits)), []
    for name in options.trainers:
        variants = _variants(name, options)
        for variant in variants:
            run = plan_run(workspace, experiment, name, variant)
            before = _pretraining(workspace, experiment, name, variant.seed) if variant.pretrained else None
            models.append(replace(run, candidate=options.is_grid and len(variants) > 1, pretraining=before))
    return [
        replace(
            run,
            fold=fold,
            validation_cases=tuple(splits[fold]["val"]),
            save_probabilities=options.ensemble,
            subsets=options.subsets,
            pretraining=run.pretraining and replace(run.pretraining, fold=fold),
        )
        for fold in folds
        for run in models
    ]


def list_pretrainings(runs: list[Run]) -> list[Run]:
    """Those that a run still waits for."""
    return list(dict.fromkeys(run.pretraining for run in runs if run.pretraining and not run.finished))


def plan_run(workspace: Workspace, experiment: Experiment, trainer: str, variant: Variant) -> Run:
    """Of all cases. Its configuration is added to the plans."""
    varied = experiment.varied(variant)
    cost = Cost.of(varied, None if trainer == PRETRAINER else find_trainer(trainer))
    return Run(workspace.model(trainer, varied.plans.plans_name, varied.name), "all", cost, variant)


def _pretraining(workspace: Workspace, experiment: Experiment, trainer: str, seed: int | None) -> Run:
    shorter = experiment.scaled(preset=None, epochs=pretraining_epochs(experiment.configuration))
    return plan_run(workspace, shorter, PRETRAINER, Variant(seed=seed, pretrains=require_pretrainable(trainer)))


def _variants(name: str, options: StudyOptions) -> list[Variant]:
    trainer, variants = find_trainer(name), options.variants
    if not issubclass(trainer, SafeTrainer) and any(each.label_fraction < 1 for each in variants):
        raise MMSCAError(f"{name} would train on all the labels. For nnU-Net with a share of them, use StockTrainer.")
    if issubclass(trainer, EngineTrainer):
        return variants
    # It keeps its own recipe, under a name that claims no other.
    return [Variant()] if options.is_grid else list(dict.fromkeys(replace(v, settings=Settings()) for v in variants))
