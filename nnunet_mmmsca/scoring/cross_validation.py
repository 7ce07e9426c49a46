"""Reading a model's cross-validation: its finished folds, their predictions and references, and their patients."""

from __future__ import annotations

import glob
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PureWindowsPath

import pandas as pd

from nnunet_mmmsca.brats.dataset_json import PATIENTS_KEY, SOURCES_FILE, declared_regions
from nnunet_mmmsca.brats.editions import Regions, edition_named, edition_of, official_name, rule_named
from nnunet_mmmsca.brats.labels import Mask, find_masks
from nnunet_mmmsca.brats.names import grade_of
from nnunet_mmmsca.brats.patients import PatientIndex
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.brats.sources import read_source
from nnunet_mmmsca.brats.splits import Split
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.nnunet.config import Schedule
from nnunet_mmmsca.nnunet.folders import LOGGED_MEASURES, Fold, ModelFolder, TrainerRecord
from nnunet_mmmsca.scoring.pairs import Pair
from nnunet_mmmsca.utils.files import JsonObject, read_json


@dataclass(frozen=True)
class Prediction:
    """One validation case. An ensemble records only its `path`."""

    path: Path
    reference: Path | None = None  # Where the reference was when the fold was validated,
    reference_voxels: dict[str, int] | None = None  # and its size for each label or region.


@dataclass(frozen=True)
class CrossValidation:
    """The selected folds of one model. Create these with `read_cross_validations`.

    Attributes:
        name: The shortest name that distinguishes it from the others. Repetitions with other seeds share it.
        finished: The predictions of every finished fold, by case.
        folds: The folds that are compared.
        baseline: The model whose references and patients it shares, unless it is the baseline itself.
        reference_folder: Where the user says that the references are.
        rule: The year or edition whose scoring rule applies, in place of each case's own.
    """

    name: str
    folder: ModelFolder
    finished: dict[int, dict[str, Prediction]]
    folds: Sequence[int] = ()
    baseline: CrossValidation | None = None
    reference_folder: Path | None = None
    rule: str | None = None

    @cached_property
    def scheme(self) -> LabelScheme:
        return LabelScheme.of_dataset(self.folder.dataset)

    @property
    def regions(self) -> Regions:
        return declared_regions(self.folder.dataset["labels"])

    @property
    def trained_on(self) -> str:
        """A description of the training dataset and its label mode (regions or classes)."""
        dataset = self.folder.dataset
        count = f" of {dataset['numTraining']} cases" if "numTraining" in dataset else ""
        kind = "regions" if self.scheme.regions_class_order else "classes"
        return f"{self.folder.plans['dataset_name']}{count} with {kind}"

    @property
    def fold_folders(self) -> list[Fold]:
        return [self.folder.fold(fold) for fold in self.folds]

    @cached_property
    def records(self) -> list[TrainerRecord]:
        return [record for fold in self.fold_folders if (record := fold.record())]

    @property
    def schedules(self) -> set[Schedule]:
        return {record.schedule for record in self.records}

    @property
    def label_fraction(self) -> float:
        return self.records[0].label_fraction if self.records else 1.0

    @property
    def share_of_steps(self) -> float:
        return self.records[0].share_of_steps if self.records else 1.0

    @cached_property
    def history(self) -> pd.DataFrame:
        """One row per fold and epoch, with the `hours` trained so far. A measure that was not logged is NaN."""
        rows = [
            {"fold": fold.name, "epoch": epoch + 1, **values}
            for fold in self.fold_folders
            for epoch, values in fold.epochs().items()
        ]
        history = pd.DataFrame(rows, columns=["fold", "epoch", *LOGGED_MEASURES.values()], dtype=float)
        return history.assign(hours=history.groupby("fold")["seconds"].cumsum() / 3600)

    @cached_property
    def predictions(self) -> dict[str, Prediction]:
        return dict(sorted(item for fold in self.folds for item in self.finished[fold].items()))

    @cached_property
    def references(self) -> dict[str, Mask]:
        """The reference masks by case: from `reference_folder`, else the recorded path, else the moved dataset."""
        if self.baseline:
            return self.baseline.references
        (first, prediction), ending = next(iter(self.predictions.items())), self.folder.dataset["file_ending"]
        if given := self.reference_folder:
            folders = [given, given / "labelsTr", given / "gt_segmentations"]
        else:
            folders = [prediction.reference.parent] if prediction.reference else []
            folders += [folder / "gt_segmentations" for folder in self.folder.dataset_folders("nnUNet_preprocessed")]
        for folder in folders:
            if (folder / (first + ending)).is_file():
                editions = {case: edition_named(self._source(case, "edition") or "") for case in self.predictions}
                return {case: Mask(folder / (case + ending), self.scheme, editions[case]) for case in editions}
        if not given:
            raise MMSCAError(f"The reference masks are no longer in {folders[0]}. Say where they are with --reference.")
        return self._references_in_download(given)

    def _references_in_download(self, download: Path) -> dict[str, Mask]:
        masks = find_masks(read_source(download), flag="--reference, as the download or the dataset's labelsTr")
        if missing := [case for case in self.predictions if official_name(case) not in masks]:
            raise MMSCAError(
                f"{download} has no mask for {len(missing)} of the {len(self.predictions)} cases, such as {missing[0]}."
            )
        references = {case: masks[official_name(case)] for case in self.predictions}
        if self.scheme.extra_regions:  # Editions with and without a cavity or a cyst may be pooled.
            return {
                case: replace(mask, scheme=replace(mask.scheme, regions=self.scheme.regions))
                for case, mask in references.items()
            }
        return references

    @cached_property
    def pairs(self) -> dict[str, Pair]:
        scheme = LabelScheme.of_predictions(self.folder.dataset)
        return {
            case: Pair(case, self.references[case], Mask(prediction.path, scheme), self.rule)
            for case, prediction in self.predictions.items()
        }

    def require_same_references(self, voxels: Mapping[tuple[str, str], int]) -> None:
        """Refuse references whose voxel counts, by case and region, differ from those in nnU-Net's validation."""
        regions = self.regions
        for case, prediction in self.predictions.items():
            recorded = (prediction.reference_voxels or {}).items()
            sizes = {frozenset(map(int, re.findall(r"\d+", key))): size for key, size in recorded}
            for name, values in regions.items():
                parts = [frozenset(values)] if frozenset(values) in sizes else [frozenset([value]) for value in values]
                if sizes.keys() >= set(parts) and (size := sum(sizes[part] for part in parts)) != voxels[case, name]:
                    raise MMSCAError(
                        f"{self.references[case].path} is not the reference that {self.name} was validated against: "
                        f"its {name} has {voxels[case, name]} voxels, not {size}."
                    )

    @cached_property
    def cases(self) -> pd.DataFrame:
        """One row per case, with its `fold` and `patient` and, where known, its `edition` and `grade`."""
        patients = PatientIndex.of_names(self.references, self.recorded_patients)
        fold_of = {case: fold for fold in self.folds for case in self.finished[fold]}
        is_real = not self.folder.dataset.get("synthetic")
        rows = {
            case: {
                "fold": fold_of[case],
                "patient": patients[case],
                "edition": edition.name if is_real and (edition := mask.edition or edition_of(case)) else None,
                "grade": self._source(case, "grade") or grade_of(mask.path),
            }
            for case, mask in self.references.items()
        }
        return pd.DataFrame.from_dict(rows, orient="index")

    @cached_property
    def raw_dataset(self) -> Path | None:
        """The dataset's folder in `nnUNet_raw`, if it exists and this package converted it."""
        return next((f for f in self.folder.dataset_folders("nnUNet_raw") if (f / SOURCES_FILE).is_file()), None)

    @cached_property
    def splits(self) -> list[Split] | None:
        files = (folder / "splits_final.json" for folder in self.folder.dataset_folders("nnUNet_preprocessed"))
        return next((read_json(file) for file in files if file.exists()), None)

    @property
    def recorded_patients(self) -> dict[str, str | None]:
        return {case: self._source(case, "patient") for case in self._sources}

    @cached_property
    def _sources(self) -> dict[str, JsonObject]:
        """The source record of each case. Without the raw dataset, only the patients stored with the model."""
        if self.raw_dataset:
            return read_json(self.raw_dataset / SOURCES_FILE)
        return {case: {"patient": patient} for case, patient in self.folder.dataset.get(PATIENTS_KEY, {}).items()}

    def _source(self, case: str, key: str) -> str | None:
        return self._sources.get(case, {}).get(key)

    def find_image(self, case: str) -> Path | None:
        """Return the scan to draw a case's masks on: FLAIR, or else the first channel."""
        names, mask = self.folder.dataset.get("channel_names", {}), self.references[case].path
        channel = next((int(number) for number, name in names.items() if name.lower() in ("flair", "t2f")), 0)
        name = f"{case}_{channel:04d}{self.folder.dataset['file_ending']}"
        paths = [raw / "imagesTr" / name for raw in (mask.parent.parent, *self.folder.dataset_folders("nnUNet_raw"))]
        if (edition := edition_of(case)) and edition.suffixes:
            paths += mask.parent.glob(
                glob.escape(edition.file_name(case, edition.suffixes[-1])).removesuffix(".gz") + "*"
            )
        return next((path for path in paths if path.is_file()), None)


def read_cross_validations(
    paths: Sequence[Path],
    *,
    folds: Sequence[int] | None = None,
    reference: Path | None = None,
    seeds: bool = False,
    rule: str | None = None,
) -> list[CrossValidation]:
    """Read the `folds` of each model, or else those that all have finished. The first model is the baseline.

    With `seeds`, folders whose names differ only in a final `_seedN` get one name, and follow each other.
    """
    if not paths:
        raise MMSCAError("Name at least one results folder.")
    if rule:
        rule_named(rule)
    folders = [ModelFolder.open(Path(os.path.abspath(path))) for path in paths]  # noqa: PTH100 (a link keeps its name)
    if folders[0].is_ensemble:
        raise MMSCAError(f"{folders[0].path} is an ensemble and records no folds. Name a trained model first.")
    groups: dict[object, list[ModelFolder]] = {}
    for index, folder in enumerate(dict.fromkeys(folders) if seeds else folders):
        groups.setdefault(folder.without("seed") if seeds else index, []).append(folder)
    models: list[CrossValidation] = []
    for name, repeats in zip(_names([first for first, *_ in groups.values()]), groups.values(), strict=True):
        for folder in repeats:
            finished = _ensemble_folds(folder, models[0]) if folder.is_ensemble else _finished_folds(folder)
            models.append(CrossValidation(name, folder, finished, rule=rule))
    shared = _shared_folds(models, folds)
    baseline = replace(models[0], folds=shared, reference_folder=reference)
    models = [baseline, *(replace(model, folds=shared, baseline=baseline) for model in models[1:])]
    for model in models:
        if model.label_fraction != (model.folder.setting("label_fraction") or model.label_fraction):
            raise MMSCAError(
                f"{model.folder.path} trained on all the labels, whatever its plans say. Use StockTrainer."
            )
    return models


def renamed(models: Sequence[CrossValidation], names: Mapping[str, str]) -> list[CrossValidation]:
    """Return the models under the names that a report is to show."""
    baseline = replace(models[0], name=names[models[0].name])
    return [baseline, *(replace(model, name=names[model.name], baseline=baseline) for model in models[1:])]


def require_same_dataset(models: Sequence[CrossValidation]) -> None:
    """Refuse models trained on different labels or cases. Two conversions of the same cases may differ in name."""
    counts = {model.folder.dataset.get("numTraining") for model in models} - {None}
    if len(counts) > 1 or len({bool(model.scheme.regions_class_order) for model in models}) > 1:
        datasets = "; ".join(f"{model.name} on {model.trained_on}" for model in models)
        raise MMSCAError(
            f"The models were trained on different datasets, which could explain any difference: {datasets}. "
            "Train them on one, or give --allow-different-datasets if that is what you compare."
        )


def _names(folders: Sequence[ModelFolder]) -> list[str]:
    paths = [folder.path for folder in folders]
    names = {folder.path: _short_name(folder) for folder in folders}
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        uses = Counter(names.values())
        names = {p: name if uses[name] == 1 else Path(*p.parts[-depth:]).as_posix() for p, name in names.items()}
    repeats = [paths[:index].count(path) for index, path in enumerate(paths)]
    return [names[path] + (f" ({n + 1})" if n else "") for path, n in zip(paths, repeats, strict=True)]


def _short_name(folder: ModelFolder) -> str:
    if folder.is_ensemble:
        return "Ensemble"
    notes = [f"{100 * share:g}% of labels"] if (share := folder.setting("label_fraction") or 1) < 1 else []
    if folder.setting("pretrained"):
        notes.append("pre-trained")
    return f"{folder.trainer} ({', '.join(notes)})" if notes else folder.trainer


def _finished_folds(model: ModelFolder) -> dict[int, dict[str, Prediction]]:
    """Read the predictions of each finished fold. `fold_all` is skipped: it validates on its training cases."""
    finished: dict[int, dict[str, Prediction]] = {}
    for fold in model.folds():
        if isinstance(fold.name, int) and (summary := fold.summary()):
            finished[fold.name] = predictions = {}
            for entry in summary["metric_per_case"]:
                file = PureWindowsPath(entry["prediction_file"]).name  # Splits at either kind of slash.
                sizes = {key: int(metrics["n_ref"]) for key, metrics in entry["metrics"].items()}
                case = file.removesuffix(model.dataset["file_ending"])
                predictions[case] = Prediction(fold.validation / file, Path(entry["reference_file"]), sizes)
    if not finished:
        raise MMSCAError(f"{model.path} has no finished fold: there is no complete fold_N/validation/summary.json.")
    return finished


def _ensemble_folds(ensemble: ModelFolder, baseline: CrossValidation) -> dict[int, dict[str, Prediction]]:
    """Sort an ensemble's cases into the baseline's folds. nnU-Net writes them all into one folder."""
    folds = {
        fold: {case: Prediction(ensemble.path / (case + ensemble.dataset["file_ending"])) for case in cases}
        for fold, cases in baseline.finished.items()
    }
    return {
        fold: cases for fold, cases in folds.items() if all(prediction.path.exists() for prediction in cases.values())
    }


def _shared_folds(models: Sequence[CrossValidation], wanted: Sequence[int] | None) -> list[int]:
    """Return the folds to compare. Every model must have validated each of them on the same cases."""
    folds = sorted(set(wanted) if wanted else set.intersection(*(set(model.finished) for model in models)))
    if not folds:
        finished = "; ".join(f"{model.name} has {sorted(model.finished)}" for model in models)
        raise MMSCAError(f"The models have no finished fold in common: {finished}.")
    baseline = models[0]
    for model in models:
        if model.regions.keys() != baseline.regions.keys():
            raise MMSCAError(
                f"{model.name} segments {list(model.regions)}, but {baseline.name} {list(baseline.regions)}."
            )
        for fold in folds:
            if fold not in model.finished:
                raise MMSCAError(f"{model.name} has not finished fold {fold}.")
            if unshared := model.finished[fold].keys() ^ baseline.finished[fold].keys():
                raise MMSCAError(
                    f"{baseline.name} and {model.name} have different splits: "
                    f"only one of them validated {min(unshared)} in fold {fold}."
                )
    uses = Counter(case for fold in folds for case in baseline.finished[fold])
    if repeated := [case for case, count in uses.items() if count > 1]:
        raise MMSCAError(f"{repeated[0]} is a validation case of more than one fold. Choose folds with -f.")
    return folds
