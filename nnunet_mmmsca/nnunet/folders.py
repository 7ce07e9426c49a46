"""nnU-Net's results folders. Only this module knows their names, their files, and when a fold is finished.

This module needs no torch, so that `mmsca status` answers at once.
"""

from __future__ import annotations

import math
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from nnunet_mmmsca.errors import MMSCAError, format_names
from nnunet_mmmsca.nnunet.config import RunConfig, Schedule
from nnunet_mmmsca.utils.cache import file_digest
from nnunet_mmmsca.utils.files import JsonObject, read_json, read_json_if_complete, write_json

NNUNET_FOLDERS = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
FINAL_CHECKPOINT, LATEST_CHECKPOINT, BEST_CHECKPOINT = (
    f"checkpoint_{kind}.pth" for kind in ("final", "latest", "best")
)
LOGGED_MEASURES = {
    "train_loss": "training_loss",
    "val_loss": "validation_loss",
    "Pseudo dice": "dice",
    "Pseudo precision": "precision",
    "Pseudo recall": "recall",
    "Epoch time:": "seconds",
}
_LINE = re.compile(rf"^([\d-]+ [\d:.]+): ({'|'.join(LOGGED_MEASURES)}|Epoch) (.*)$", re.MULTILINE)
_NUMBER = re.compile(r"(?<![\w.])-?\d+\.?\d*(?:e[-+]?\d+)?")  # Not the 32 of "np.float32(0.5)".
_MODEL_PATTERNS = ("*__*", "Dataset*/*__*", "nnUNet_results/Dataset*/*__*")
_RECIPE_KEYS = ("network", "optimizer", "initial_lr", "loss", "batch_size", "patches_per_update", "augmentations")
VERSION_1 = "is a model of nnU-Net v1, whose weights nnU-Net v2 cannot load. Run it with v1's nnUNet_predict."
_ENSEMBLE = "ensemble___"

type FoldName = int | str  # A number, or "all".
type SubsetScore = tuple[str, str, str, float]  # The case, its sequences, a region and the Dice.


@dataclass(frozen=True)
class ModelFolder:
    """A `Trainer__plans__configuration` folder, which need not exist yet."""

    path: Path

    @classmethod
    def named(cls, results: Path, trainer: str, plans: str, configuration: str) -> ModelFolder:
        return cls(results / f"{trainer}__{plans}__{configuration}")

    @classmethod
    def of_ensemble(cls, results: Path, models: Sequence[ModelFolder], folds: Sequence[int]) -> ModelFolder:
        """Name an ensemble of cross-validations as nnU-Net does, within the length that a file name may have."""
        names = "___".join(model.name for model in models)
        return cls(results / "ensembles" / f"{_ENSEMBLE}{names}___{'_'.join(map(str, folds))}"[:255])

    @classmethod
    def open(cls, path: Path) -> ModelFolder:
        """Return the model at `path`, or raise an error that names those that the user may have meant."""
        if cls(path).exists:
            return cls(path)
        if (path / "plans.pkl").exists():
            raise MMSCAError(f"{path} {VERSION_1}")
        nearest = next(each for each in (path, *path.parents) if each.exists())
        problem = "is not an nnU-Net model" if nearest == path else "does not exist"
        if nearby := [str(each) for pattern in _MODEL_PATTERNS for each in nearest.glob(pattern) if cls(each).exists]:
            raise MMSCAError(f"{path} {problem}. There are: {format_names(nearby, limit=10)}")
        raise MMSCAError(
            f"{path} {problem}. Name the Trainer__plans__configuration folder, which holds dataset.json, plans.json "
            "and fold_0."
        )

    @classmethod
    def all_in(cls, results: Path) -> list[ModelFolder]:
        return [cls(path) for path in sorted(results.glob("*__*__*"))]

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def trainer(self) -> str:
        return self.name.partition("__")[0]

    @property
    def plans_name(self) -> str:
        return self.name.partition("__")[2].rpartition("__")[0]

    @property
    def configuration_name(self) -> str:
        return self.name.rpartition("__")[2]

    @property
    def is_ensemble(self) -> bool:
        return self.name.startswith(_ENSEMBLE)

    @property
    def exists(self) -> bool:
        """Whether it has the plans and the dataset.json, which nnU-Net copies here when a fold starts."""
        return self.plans_file.is_file() and self.dataset_file.is_file()

    @property
    def plans_file(self) -> Path:
        return self.path / "plans.json"

    @property
    def dataset_file(self) -> Path:
        return self.path / "dataset.json"

    @cached_property
    def plans(self) -> JsonObject:
        return read_json(self.plans_file)

    @cached_property
    def dataset(self) -> JsonObject:
        return read_json(self.dataset_file)

    def setting(self, key: str) -> Any:
        """Return a value of the configuration that names the folder, or None if the folder was renamed."""
        return next(self._values(key), None)

    def overrides(self, key: str) -> bool:
        """Return whether the configuration has another value than one that it inherits from, as with a preset."""
        return any(value != self.setting(key) for value in self._values(key))

    def _values(self, key: str) -> Iterator[Any]:
        name = None if self.is_ensemble else self.configuration_name
        configurations = dict(self.plans["configurations"])
        while configuration := configurations.pop(name, None):
            if key in configuration:
                yield configuration[key]
            name = configuration.get("inherits_from")

    def without(self, *settings: str) -> ModelFolder:
        """Return the folder whose name lacks these settings of `RunConfig`, and is otherwise this one's."""
        return ModelFolder(self.path.with_name(RunConfig.strip_suffix(self.name, *settings)))

    def fold(self, name: FoldName) -> Fold:
        return Fold(self.path / f"fold_{name}")

    def folds(self) -> list[Fold]:
        """Return the folds that have been started."""
        return [Fold(path) for path in sorted(self.path.glob("fold_*")) if path.is_dir()]

    def dataset_folders(self, variable: str) -> list[Path]:
        """Return the dataset's possible folders in `nnUNet_raw` or `nnUNet_preprocessed`: by the results, or as set."""
        roots = [self.path.parent.parent.parent / variable, os.environ.get(variable)]
        return [Path(root, self.plans["dataset_name"]) for root in roots if root]


@dataclass(frozen=True)
class Fold:
    """A `fold_N` folder, which need not exist yet. Nothing is cached: every query reads the disk."""

    path: Path

    @classmethod
    def of_run(cls, results: Path, run_name: str) -> Fold:
        model, _, fold = run_name.rpartition("__")
        return cls(results / model / fold)

    @property
    def run_name(self) -> str:
        """The model and the fold as one file name."""
        return f"{self.model.name}__{self.path.name}"

    @property
    def name(self) -> FoldName:
        name = self.path.name.removeprefix("fold_")
        return int(name) if name.isdecimal() else name

    @property
    def model(self) -> ModelFolder:
        return ModelFolder(self.path.parent)

    def checkpoint(self, name: str = FINAL_CHECKPOINT) -> Path:
        return self.path / name

    def checkpoints(self) -> list[Path]:
        return sorted(self.path.glob("checkpoint_*.pth"))

    @property
    def has_only_safetensors(self) -> bool:
        return any(self.path.glob("checkpoint_*.safetensors")) and not self.checkpoints()

    @property
    def is_trained(self) -> bool:
        return self.checkpoint().exists()

    @property
    def is_finished(self) -> bool:
        """Whether its final validation is complete."""
        return self.summary() is not None

    @property
    def validation(self) -> Path:
        return self.path / "validation"

    @property
    def summary_file(self) -> Path:
        return self.validation / "summary.json"

    def summary(self) -> JsonObject | None:
        """Return the validation's scores, if the file is complete. nnU-Net writes it last, but not atomically."""
        return read_json_if_complete(self.summary_file)

    def validated_cases(self) -> set[str]:
        entries, ending = (self.summary() or {}).get("metric_per_case", ()), self.model.dataset["file_ending"]
        return {PureWindowsPath(entry["prediction_file"]).name.removesuffix(ending) for entry in entries}

    def training_case_counts(self) -> set[int]:
        """Return the sizes of the training sets that its logs report."""
        return {int(count) for text in self._logs() for count in re.findall(r"This split has (\d+) training", text)}

    def _logs(self) -> list[str]:
        return [log.read_text("utf-8", errors="replace") for log in self.path.glob("training_log_*.txt")]

    def probabilities_file(self, case: str) -> Path:
        return self.validation / f"{case}.npz"

    def reopen(self) -> None:
        """Make a finished fold unfinished, so that its training can go on."""
        for stale in (self.summary_file, *self.validation.glob("*.npz")):  # A validation may not replace these.
            stale.unlink(missing_ok=True)
        self.checkpoint().replace(self.checkpoint(LATEST_CHECKPOINT))

    def record(self) -> TrainerRecord | None:
        """Return what the trainer recorded in `debug.json` when it last started."""
        if not (debug := read_json_if_complete(self.path / "debug.json")):
            return None
        return TrainerRecord(
            Schedule(**{key: int(debug[key]) for key in vars(Schedule())}),
            label_fraction=float(debug.get("label_fraction", debug.get("_label_fraction", 1))),  # Or format 1's name.
            share_of_steps=float(debug.get("share_of_steps", 1)),
            hardware=debug.get("gpu_name") or debug.get("device", "").upper(),
            recipe={key: debug[key] for key in _RECIPE_KEYS if key in debug},
        )

    def epochs(self) -> dict[int, dict[str, float]]:
        """Return each logged epoch's measures. A restart replaces the epochs from the one at which it begins."""
        logs = [_LINE.findall(text) for text in self._logs()]
        epochs: dict[int, dict[str, float]] = {}
        current: dict[str, float] = {}
        for _, measure, text in (line for log in sorted(logs) for line in log):
            numbers = list(map(float, _NUMBER.findall(text)))
            if measure == "Epoch" and text.strip().isdecimal():
                while epochs and next(reversed(epochs)) >= int(text):
                    epochs.popitem()
                epochs[int(text)] = current = {}
            elif measure in LOGGED_MEASURES and numbers:
                current[LOGGED_MEASURES[measure]] = statistics.fmean(numbers)
        return {epoch: values for epoch, values in epochs.items() if "seconds" in values}

    def setups(self) -> list[dict[str, str]]:
        """Return the hardware and software of each machine that a study has trained it on."""
        return read_json_if_complete(self.path / "setups.json") or []

    def add_setup(self, *, hardware: str, software: str) -> None:
        if (setup := {"hardware": hardware, "software": software}) not in (known := self.setups()):
            write_json(self.path / "setups.json", [*known, setup])

    def set_aside_loss(self) -> float | None:
        """Return the final loss on the set-aside patients, if there were any. It is infinite after a divergence."""
        if (stored := read_json_if_complete(self.path / "set_aside.json")) is None:
            return None
        return loss if (loss := stored["loss"]) is not None and math.isfinite(loss) else math.inf

    def write_set_aside_loss(self, loss: float | None, cases: Sequence[str] = ()) -> None:
        write_json(self.path / "set_aside.json", {"loss": loss, "cases": cases})

    def subset_scores(self) -> list[SubsetScore] | None:
        """Return the Dice with each subset of the sequences, unless the fold has been validated again since."""
        stored = read_json_if_complete(self.path / "subsets.json") if self.summary_file.exists() else None
        return stored["rows"] if stored and stored["validation"] == file_digest(self.summary_file) else None

    def write_subset_scores(self, rows: Sequence[SubsetScore]) -> None:
        write_json(self.path / "subsets.json", {"validation": file_digest(self.summary_file), "rows": rows})


@dataclass(frozen=True)
class TrainerRecord:
    """The settings that a fold actually ran with, which differ from the plans if the trainer ignores those."""

    schedule: Schedule
    label_fraction: float
    share_of_steps: float  # Less than 1 if the trainer is meant to need only that much of a schedule.
    hardware: str
    recipe: dict[str, str]  # How nnU-Net printed the network, the optimiser, the loss and so on.
