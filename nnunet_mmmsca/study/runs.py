"""One fold of one model."""

from dataclasses import dataclass
from pathlib import Path

from nnunet_mmmsca.files import read_json
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.prepare import Experiment
from nnunet_mmmsca.study.workspace import Workspace


@dataclass(frozen=True)
class Run:
    trainer: str
    fold: int
    model: Path
    validation_cases: tuple[str, ...]
    save_probabilities: bool

    def __str__(self) -> str:
        return f"{self.trainer} fold {self.fold}"

    @property
    def folder(self) -> Path:
        return self.model / f"fold_{self.fold}"

    @property
    def trained(self) -> bool:
        return (self.folder / "checkpoint_final.pth").exists()

    @property
    def finished(self) -> bool:
        wanted = [f"{case}.npz" for case in self.validation_cases if self.save_probabilities]
        return all((self.folder / "validation" / name).exists() for name in ["summary.json", *wanted])


def list_runs(workspace: Workspace, experiment: Experiment, options: StudyOptions) -> list[Run]:
    """Fold by fold, so that an unfinished study can already be compared."""
    splits = read_json(workspace.preprocessed / "splits_final.json")
    return [
        Run(
            trainer,
            fold,
            model=workspace.results / f"{trainer}__{experiment.plans.plans_name}__{experiment.name}",
            validation_cases=tuple(splits[fold]["val"]),
            save_probabilities=options.ensemble,
        )
        for fold in options.folds_of(len(splits))
        for trainer in options.trainers
    ]
