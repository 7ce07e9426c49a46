"""Which runs a study has."""

from dataclasses import replace

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json
from nnunet_mmmsca.study.configure import Experiment
from nnunet_mmmsca.study.cost import cost_of
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.runs import Run
from nnunet_mmmsca.study.variants import Variant
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.engine.trainer import EngineTrainer
from nnunet_mmmsca.training.families import PRETRAINER
from nnunet_mmmsca.training.lookup import find_trainer
from nnunet_mmmsca.training.pretraining import pretraining_epochs, require_pretrainable
from nnunet_mmmsca.training.safe import SafeTrainer
from nnunet_mmmsca.training.schedule import planned_label_fraction
from nnunet_mmmsca.training.settings import Settings


def list_runs(workspace: Workspace, experiment: Experiment, options: StudyOptions) -> list[Run]:
    """Fold by fold, so that an unfinished study can already be compared."""
    splits = read_json(workspace.preprocessed / "splits_final.json")
    folds, models = options.folds_of(len(splits)), []
    for name in options.trainers:
        variants = _variants(name, options, planned_label_fraction(experiment.configuration.configuration))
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


def plan_run(workspace: Workspace, experiment: Experiment, trainer: str, variant: Variant) -> Run:
    """Of all cases. Its configuration is added to the plans."""
    varied = experiment.varied(variant)
    cost = cost_of(varied, None if trainer == PRETRAINER else find_trainer(trainer))
    return Run(workspace.model(trainer, varied.plans.plans_name, varied.name), "all", cost, variant)


def _pretraining(workspace: Workspace, experiment: Experiment, trainer: str, seed: int | None) -> Run:
    shorter = experiment.scaled(preset=None, epochs=pretraining_epochs(experiment.configuration))
    return plan_run(workspace, shorter, PRETRAINER, Variant(seed=seed, pretrains=require_pretrainable(trainer)))


def _variants(name: str, options: StudyOptions, planned_share: float) -> list[Variant]:
    trainer, variants = find_trainer(name), options.variants
    if not issubclass(trainer, SafeTrainer) and min([planned_share, *options.label_fractions]) < 1:
        raise MMSCAError(f"{name} would train on all the labels. For nnU-Net with a share of them, use StockTrainer.")
    if issubclass(trainer, EngineTrainer):
        return variants
    # It keeps its own recipe, under a name that claims no other.
    return [Variant()] if options.is_grid else list(dict.fromkeys(replace(v, settings=Settings()) for v in variants))
