"""The options of a study, and their validation."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunet_mmmsca.brats.editions import rule_named
from nnunet_mmmsca.brats.options import ConversionOptions, LabelMode
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.nnunet.config import PRESETS, RunConfig
from nnunet_mmmsca.training.names import expand_sets
from nnunet_mmmsca.utils.files import as_list, as_paths

DEVICES = ("cuda", "cpu", "mps")
PAPER_GRID = {"optimizers": ("sgd", "adam", "adamw"), "rates": (1e-4, 1e-3, 1e-2), "batches": (8, 16, 32)}
GRID_SET_ASIDE = 0.1


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    """A study's options. The first trainer is the baseline. Without a `device`, a CUDA GPU is used if there is one.

    Several `optimizers`, `rates` or `batches` make a grid. `trainers` may name the sets `ablation` and `rivals`,
    and a class in a file as `my_trainers.py:MyTrainer`. Each field is the flag of `mmsca study` with the like name.

    Example:
        StudyOptions(trainers=["StockTrainer", "MMSCATrainer_fast"], seeds=[1, 2], preset="small")
    """

    trainers: Sequence[str] = ("StockTrainer", "MMSCATrainer")
    folds: Sequence[int] | None = None  # None means every fold in the splits.
    planner: str = "ExperimentPlanner"
    plans: str | None = None  # For a study in place. By default, the planner's.
    configuration: str = "3d_fullres"
    preset: str | None = None
    epochs: int | None = None
    labels: LabelMode = "regions"
    conversion: ConversionOptions = field(default_factory=ConversionOptions)
    optimizers: Sequence[str] = ()
    rates: Sequence[float] = ()
    batches: Sequence[int] = ()
    seeds: Sequence[int] = ()
    label_fractions: Sequence[float] = ()
    pretrain: bool = False  # Each model is also trained from pre-trained weights.
    subsets: bool = False
    test: Sequence[Path] = ()
    test_editions: Sequence[str] = ()
    test_label_maps: Sequence[str] = ()
    ensemble: bool = False
    device: str | None = None
    rule: str | None = None  # The year or edition whose scoring rule applies, in place of the data's own.
    names: Sequence[str] = ()  # What the report calls each trainer.
    trainer_files: Mapping[str, Path] = field(default_factory=dict)  # Filled from `trainers`.

    def __post_init__(self) -> None:
        given = [each.rpartition(":") for each in as_list(self.trainers)]
        if not given or len({name for *_, name in given}) < len(given):
            raise MMSCAError(f"Name each trainer once, not {list(self.trainers)}.")
        files = {name: Path(file).absolute() for file, _, name in given if file}
        object.__setattr__(self, "trainer_files", {**self.trainer_files, **files})
        object.__setattr__(self, "trainers", expand_sets([name for *_, name in given]))
        object.__setattr__(self, "test", tuple(as_paths(self.test)))
        if len(set(self.run_configs)) < len(self.run_configs):
            raise MMSCAError("Name each optimiser, rate, batch, label fraction and seed once.")
        if len(self.seeds) > 1 and (self.is_grid or self.ensemble):
            raise MMSCAError("Several seeds go with neither a grid nor an ensemble. Run those with one seed.")
        if (self.pretrain or len(self.label_fractions) > 1) and self.ensemble:
            raise MMSCAError("An ensemble goes with neither pre-training nor several label fractions.")
        if (self.pretrain or self.label_fractions) and self.is_grid:
            raise MMSCAError("A grid goes with neither pre-training nor label fractions. Give them its winner.")
        if self.names and not len(set(self.names)) == len(self.names) == len(self.trainers):
            raise MMSCAError(f"--names needs a different name for each of {', '.join(self.trainers)}.")
        if self.rule:
            rule_named(self.rule)
        if self.preset not in (None, *PRESETS):
            raise MMSCAError(f"The presets are {', '.join(PRESETS)}, not {self.preset!r}.")
        if self.device not in (None, *DEVICES):
            raise MMSCAError(f"The devices are {', '.join(DEVICES)}, not {self.device!r}.")
        if self.epochs is not None and self.epochs < 1:
            raise MMSCAError(f"A training needs at least 1 epoch, not {self.epochs}.")
        if self.ensemble and len(self.trainers) < 2:
            raise MMSCAError("An ensemble needs at least two trainers.")

    def require_fit_for_dataset(self) -> None:
        if self.conversion != ConversionOptions() or self.labels != "regions":
            raise MMSCAError("With -d the dataset keeps its own labels and splits. Leave out the flags for conversion.")
        if self.test:
            raise MMSCAError("--test goes with downloads. With -d, use mmsca predict and mmsca evaluate.")

    @property
    def is_grid(self) -> bool:
        return max(map(len, (self.optimizers, self.rates, self.batches))) > 1

    @property
    def run_configs(self) -> list[RunConfig]:
        """Every combination of the settings. A grid's runs share a seed, so that they differ in nothing else."""
        choices: dict[str, Sequence[Any]] = {
            "optimizer": self.optimizers,
            "initial_lr": self.rates,
            "patches_per_update": self.batches,
            "set_aside": [GRID_SET_ASIDE] if self.is_grid else [],
            "label_fraction": self.label_fractions,
            "pretrained": [False, True] if self.pretrain else [],
            "seed": self.seeds or ([0] if self.is_grid else []),
        }
        given = {name: values for name, values in choices.items() if values}
        return [RunConfig(**dict(zip(given, values, strict=True))) for values in itertools.product(*given.values())]

    def folds_of(self, count: int) -> list[int]:
        """Return the folds to run, out of the `count` folds in the splits."""
        folds = list(range(count) if self.folds is None else self.folds)
        if not folds or sorted(folds) != sorted(set(folds) & set(range(count))):
            raise MMSCAError(f"Folds are 0 to {count - 1}, each named once, not {folds}.")
        return folds
