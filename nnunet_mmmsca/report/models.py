"""What an nnU-Net results folder says about its cross-validation."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from nnunet_mmmsca.brats.labels import Regions, declared_regions
from nnunet_mmmsca.brats.schemes import Scheme
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json, read_whole_json
from nnunet_mmmsca.training.folders import require_model
from nnunet_mmmsca.training.schedule import Schedule


@dataclass(frozen=True)
class Prediction:
    """One validation case. An ensemble records only its `path`."""

    path: Path
    reference: Path | None = None  # Where the reference lay when the fold was validated,
    reference_voxels: dict[str, int] | None = None  # and its size for each label or region.


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path
    dataset: dict[str, Any]
    plans: dict[str, Any]
    folds: dict[int, dict[str, Prediction]]  # Finished folds only.

    @property
    def is_ensemble(self) -> bool:
        return self.folder.name.startswith("ensemble___")

    @property
    def regions(self) -> Regions:
        return declared_regions(self.dataset["labels"])

    @property
    def has_regions(self) -> bool:
        """Whether it was trained on overlapping regions, and not on classes."""
        return bool(Scheme.of_dataset(self.dataset).painted)

    @property
    def trained_on(self) -> str:
        count = f" of {self.dataset['numTraining']} cases" if "numTraining" in self.dataset else ""
        return f"{self.plans['dataset_name']}{count} with {'regions' if self.has_regions else 'classes'}"

    def setting(self, key: str) -> Any:
        """A value of the configuration that names the folder, or None if the folder was renamed."""
        name = None if self.is_ensemble else self.folder.name.rpartition("__")[2]
        configurations = dict(self.plans["configurations"])
        while configuration := configurations.pop(name, None):
            if key in configuration:
                return configuration[key]
            name = configuration.get("inherits_from")
        return None

    def predictions(self, folds: Sequence[int]) -> dict[str, Prediction]:
        return dict(sorted(item for fold in folds for item in self.folds[fold].items()))

    def records(self, folds: Sequence[int]) -> list[dict[str, str]]:
        """Each fold's `debug.json`, in which the trainer notes its attributes and hardware."""
        return [record for fold in folds if (record := read_whole_json(self.folder / f"fold_{fold}" / "debug.json"))]

    def schedules(self, folds: Sequence[int]) -> set[Schedule]:
        """What the folds really ran, which the plans do not say for trainers that ignore them."""
        return {Schedule(**{key: int(record[key]) for key in vars(Schedule())}) for record in self.records(folds)}

    @cached_property
    def label_fraction(self) -> float:
        """What the folds really had. Other people's trainers ignore the share in the plans."""
        return float(next((each.get("_label_fraction", 1) for each in self.records(list(self.folds))), 1))

    @cached_property
    def share_of_steps(self) -> float:
        """Less than 1 if its trainer is meant to need only that much of a schedule."""
        return float(next((each.get("share_of_steps", 1) for each in self.records(list(self.folds))), 1))

    def sibling(self, name: str) -> list[Path]:
        """Where the dataset's folder in `nnUNet_raw` or `nnUNet_preprocessed` may be: beside the results, or as set."""
        roots = [self.folder.parent.parent.parent / name, os.environ.get(name)]
        return [Path(root, self.plans["dataset_name"]) for root in roots if root]


def read_models(folders: Sequence[Path]) -> list[Model]:
    """The first is the baseline. Each model gets the shortest name that tells it from the others."""
    folders = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100 (a link keeps its own name)
    if not folders:
        raise MMSCAError("Name at least one results folder.")
    models = [_read_model(name, folder) for name, folder in zip(_names(folders), folders, strict=True)]
    for model in models:
        if model.label_fraction != (model.setting("label_fraction") or model.label_fraction):
            raise MMSCAError(f"{model.folder} trained on all the labels, whatever its plans say. Use StockTrainer.")
    if models[0].is_ensemble:
        raise MMSCAError(f"{models[0].folder} is an ensemble and records no folds. Name a trained model first.")
    return [_with_folds_of(models[0], model) if model.is_ensemble else model for model in models]


def require_like_training(models: Sequence[Model]) -> None:
    """Two conversions of the same cases may have different names. Other labels or cases would confound the result."""
    counts = {model.dataset["numTraining"] for model in models if "numTraining" in model.dataset}
    if len(counts) > 1 or len({model.has_regions for model in models}) > 1:
        each = "; ".join(f"{model.name} on {model.trained_on}" for model in models)
        raise MMSCAError(
            f"The models were trained on different datasets, which could explain any difference: {each}. "
            "Train them on one, or give --allow-different-datasets if that is what you compare."
        )


def _names(folders: Sequence[Path]) -> list[str]:
    names = {f: "Ensemble" if f.name.startswith("ensemble___") else _short_name(f.name) for f in folders}
    for depth in range(1, max(len(folder.parts) for folder in folders) + 1):
        uses = Counter(names.values())
        names = {f: name if uses[name] == 1 else Path(*f.parts[-depth:]).as_posix() for f, name in names.items()}
    repeats = [folders[:index].count(folder) for index, folder in enumerate(folders)]
    return [names[folder] + (f" ({n + 1})" if n else "") for folder, n in zip(folders, repeats, strict=True)]


def _short_name(folder: str) -> str:
    trainer, _, rest = folder.partition("__")
    share = re.search(r"_labels(0\.\d+)(_|$)", rest)
    notes = [f"{100 * float(share[1]):g}% of labels"] if share else []
    notes += ["pre-trained"] * bool(re.search(r"_pretrained(_seed\d+)?$", rest))
    return trainer + (f" ({', '.join(notes)})" if notes else "")


def _read_model(name: str, folder: Path) -> Model:
    require_model(folder)
    dataset = read_json(folder / "dataset.json")
    # nnU-Net writes a summary in place, so a kill can cut it short. fold_all validates on training cases.
    folds = {
        int(number): _read_fold(summary, content, dataset["file_ending"])
        for summary in folder.glob("fold_*/validation/summary.json")
        if (number := summary.parents[1].name.removeprefix("fold_")).isdecimal()
        and (content := read_whole_json(summary))
    }
    model = Model(name, folder, dataset, read_json(folder / "plans.json"), folds)
    if not folds and not model.is_ensemble:
        raise MMSCAError(f"{folder} has no finished fold: there is no whole fold_N/validation/summary.json.")
    return model


def _read_fold(summary: Path, content: dict[str, Any], ending: str) -> dict[str, Prediction]:
    predictions = {}
    for entry in content["metric_per_case"]:
        file = PureWindowsPath(entry["prediction_file"]).name  # Splits at either kind of slash.
        sizes = {key: int(metrics["n_ref"]) for key, metrics in entry["metrics"].items()}
        predictions[file.removesuffix(ending)] = Prediction(summary.parent / file, Path(entry["reference_file"]), sizes)
    return predictions


def _with_folds_of(baseline: Model, ensemble: Model) -> Model:
    """nnU-Net writes the cases of all folds of an ensemble into one folder."""
    ending = ensemble.dataset["file_ending"]
    folds = {
        fold: {case: Prediction(ensemble.folder / (case + ending)) for case in cases}
        for fold, cases in baseline.folds.items()
    }
    return replace(
        ensemble, folds={f: cases for f, cases in folds.items() if all(p.path.exists() for p in cases.values())}
    )


def shared_folds(models: Sequence[Model], wanted: Sequence[int] | None) -> list[int]:
    """The folds to compare. Every model must have validated each of them on the same cases."""
    folds = sorted(set(wanted) if wanted else set.intersection(*(set(model.folds) for model in models)))
    if not folds:
        finished = "; ".join(f"{model.name} has {sorted(model.folds)}" for model in models)
        raise MMSCAError(f"The models have no finished fold in common: {finished}.")
    baseline = models[0]
    for model in models:
        if model.regions.keys() != baseline.regions.keys():
            raise MMSCAError(
                f"{model.name} segments {list(model.regions)}, but {baseline.name} {list(baseline.regions)}."
            )
        for fold in folds:
            if fold not in model.folds:
                raise MMSCAError(f"{model.name} has not finished fold {fold}.")
            if odd := model.folds[fold].keys() ^ baseline.folds[fold].keys():
                raise MMSCAError(
                    f"{baseline.name} and {model.name} have different splits: "
                    f"only one of them validated {min(odd)} in fold {fold}."
                )
    uses = Counter(case for fold in folds for case in baseline.folds[fold])
    if repeated := [case for case, count in uses.items() if count > 1]:
        raise MMSCAError(f"{repeated[0]} is a validation case of more than one fold. Choose folds with -f.")
    return folds
