"""What a study is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nnunet_mmmsca.brats.labels import LabelMode
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.study.presets import PRESETS

DEVICES = ("cuda", "cpu", "mps")


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    """The first trainer is the baseline. Without a `device`, a study uses a CUDA GPU if there is one."""

    trainers: Sequence[str] = ("StockTrainer", "MMSCATrainer")
    folds: Sequence[int] | None = None  # All that the splits have.
    planner: str = "ExperimentPlanner"
    configuration: str = "3d_fullres"
    preset: str | None = None
    epochs: int | None = None
    labels: LabelMode = "regions"
    conversion: ConversionOptions = field(default_factory=ConversionOptions)
    ensemble: bool = False
    device: str | None = None

    def __post_init__(self) -> None:
        if not self.trainers or len(set(self.trainers)) < len(self.trainers):
            raise MMSCAError(f"Name each trainer once, not {list(self.trainers)}.")
        if self.folds is not None and not self.conversion.splits:
            self.folds_of(5)
        if self.preset not in (None, *PRESETS):
            raise MMSCAError(f"The presets are {', '.join(PRESETS)}, not {self.preset!r}.")
        if self.device not in (None, *DEVICES):
            raise MMSCAError(f"The devices are {', '.join(DEVICES)}, not {self.device!r}.")
        if self.epochs is not None and self.epochs < 1:
            raise MMSCAError(f"A training needs at least 1 epoch, not {self.epochs}.")
        if self.ensemble and len(self.trainers) < 2:
            raise MMSCAError("An ensemble needs at least two trainers.")

    def folds_of(self, count: int) -> list[int]:
        """The folds to run, of the `count` that there are."""
        folds = list(range(count) if self.folds is None else self.folds)
        if not folds or sorted(folds) != sorted(set(folds) & set(range(count))):
            raise MMSCAError(f"Folds are 0 to {count - 1}, each named once, not {folds}.")
        return folds
