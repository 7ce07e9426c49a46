"""One fold of one model."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_mmmsca.files import read_json
from nnunet_mmmsca.study.configure import Experiment
from nnunet_mmmsca.study.cost import Cost
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.variants import Variant
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.engine.trainer import EngineTrainer
from nnunet_mmmsca.training.lookup import find_trainer
from nnunet_mmmsca.training.settings import SET_ASIDE_FILE, Settings


@dataclass(frozen=True)
class Run:
    trainer: str
    variant: Variant
    fold: int
    model: Path
    cost: Cost
    validation_cases: tuple[str, ...]
    save_probabilities: bool
    candidate: bool  # Of a grid. It is validated only once it has won its fold.

    def __str__(self) -> str:
        return f"{self.trainer}{self.variant.suffix.replace('_', ' ')} fold {self.fold}"

    @property
    def folder(self) -> Path:
        return self.model / f"fold_{self.fold}"

    @property
    def trained(self) -> bool:
        return (self.folder / "checkpoint_final.pth").exists()

    @property
    def finished(self) -> bool:
        if self.candidate:
            return self.trained or ((self.folder / SET_ASIDE_FILE).exists() and self.set_aside_loss == math.inf)
        wanted = [f"{case}.npz" for case in self.validation_cases if self.save_probabilities]
        return all((self.folder / "validation" / name).exists() for name in ["summary.json", *wanted])

    @property
    def set_aside_loss(self) -> float:
        """Infinite if the training diverged."""
        loss = read_json(self.folder / SET_ASIDE_FILE)["loss"]
        return loss if loss is not None and math.isfinite(loss) else math.inf

    @property
    def work(self) -> int:
        training = 0 if self.trained else self.cost.epochs * self.cost.per_epoch
        return training + (0 if self.candidate else len(self.validation_cases) * self.cost.per_case)


def list_runs(workspace: Workspace, experiment: Experiment, options: StudyOptions) -> list[Run]:
    """Fold by fold, so that an unfinished study can already be compared."""
    splits = read_json(workspace.preprocessed / "splits_final.json")
    folds, models = options.folds_of(len(splits)), []
    for name in options.trainers:
        trainer = find_trainer(name)
        variants = options.variants
        if not issubclass(trainer, EngineTrainer):  # It keeps its own recipe, under a name that claims no other.
            variants = list(dict.fromkeys(replace(each, settings=Settings()) for each in variants))
            variants = [Variant()] if options.is_grid else variants
        for variant in variants:
            varied = experiment.varied(variant)
            folder = workspace.results / f"{name}__{varied.plans.plans_name}__{varied.name}"
            models.append((name, variant, folder, Cost.of(varied, trainer), options.is_grid and len(variants) > 1))
    return [
        Run(name, variant, fold, folder, cost, tuple(splits[fold]["val"]), options.ensemble, candidate)
        for fold in folds
        for name, variant, folder, cost, candidate in models
    ]
