"""One fold of one model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_mmmsca.files import read_json, read_whole_json
from nnunet_mmmsca.scoring.subsets import read_subsets
from nnunet_mmmsca.study.states import Phase, State
from nnunet_mmmsca.study.variants import Variant
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.settings import SET_ASIDE_FILE


@dataclass(frozen=True)
class Cost:
    """In forward passes of one patch."""

    epochs: int
    per_epoch: int
    per_case: int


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

    def state(self, phase: Phase, *, job: str = "", cause: str = "") -> State:
        return State(phase, self.cost.epochs, job, cause, validates=self._is_scored)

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
    def workspace(self) -> Workspace:
        return Workspace(self.model.parents[2])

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
        wanted = [
            self.folder / "validation" / f"{case}.npz" for case in self.validation_cases if self.save_probabilities
        ]
        return self._is_scored and not (is_validated(self.folder) and all(file.exists() for file in wanted))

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


def is_validated(fold: Path) -> bool:
    """nnU-Net writes its summary last, but in place, so a kill can cut it short."""
    return read_whole_json(fold / "validation" / "summary.json") is not None


def still_to_do(runs: Sequence[Run]) -> list[Run]:
    """The unfinished runs and their pre-trainings. Those that must wait for one come last."""
    pending = [run for run in runs if not run.finished]
    waits = {run: first for run in pending if (first := run.pretraining) and not (run.trained or first.finished)}
    return [*dict.fromkeys(waits.values()), *(run for run in pending if run not in waits), *waits]
