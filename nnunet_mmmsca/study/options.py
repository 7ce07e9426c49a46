"""What a study is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnunet_mmmsca.brats.labels import LabelMode
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.study.presets import PRESETS

DEVICES = ("cuda", "cpu", "mps")


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    """The first trainer is the baseline. Without a `device`, a study uses a CUDA GPU if there is one."""

    trainers: Sequence[str] = ("StockTrainer", "MMSCATrainer")
    folds: Sequence[int] = (0, 1, 2, 3, 4)
    planner: str = "ExperimentPlanner"
    configuration: str = "3d_fullres"
    preset: str | None = None
    epochs: int | None = None
    labels: LabelMode = "regions"
    ensemble: bool = False
    device: str | None = None

    def __post_init__(self) -> None:
        if not self.trainers or len(set(self.trainers)) < len(self.trainers):
            raise MMSCAError(f"Name each trainer once, not {list(self.trainers)}.")
        if not self.folds or sorted(self.folds) != sorted(set(self.folds) & set(range(5))):
            raise MMSCAError(f"Folds are 0 to 4, each named once, not {list(self.folds)}.")
        if self.preset not in (None, *PRESETS):
            raise MMSCAError(f"The presets are {', '.join(PRESETS)}, not {self.preset!r}.")
        if self.device not in (None, *DEVICES):
            raise MMSCAError(f"The devices are {', '.join(DEVICES)}, not {self.device!r}.")
        if self.epochs is not None and self.epochs < 1:
            raise MMSCAError(f"A training needs at least 1 epoch, not {self.epochs}.")
        if self.ensemble and len(self.trainers) < 2:
            raise MMSCAError("An ensemble needs at least two trainers.")
