"""A study on a dataset in the user's own nnU-Net folders. It adds what is missing there, and changes nothing else."""

import logging
import re
import shutil
from collections.abc import Sequence

from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunet_mmmsca.brats.dataset_json import PATIENTS_KEY
from nnunet_mmmsca.brats.patients import PatientIndex
from nnunet_mmmsca.brats.splits import FOLDS, Split, make_splits, read_splits
from nnunet_mmmsca.errors import MMSCAError, format_names
from nnunet_mmmsca.nnunet.config import Schedule, named_schedule
from nnunet_mmmsca.nnunet.folders import BEST_CHECKPOINT, LATEST_CHECKPOINT, Fold, ModelFolder
from nnunet_mmmsca.nnunet.plans import Experiment
from nnunet_mmmsca.study.runs import Run, trainer_class
from nnunet_mmmsca.study.status import write_state
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.utils.files import JsonObject, atomic_folder, read_json, write_json

log = logging.getLogger(__name__)

CONFIGURATION_WORD = "study"  # In the name, so that no run writes into a results folder of the user's.
_STOCK = re.compile(r"StockTrainer|nnUNetTrainer(_\d+epochs?)?")
_FREE_KEYS = {"inherits_from", *vars(Schedule())}  # The schedule is compared as it really ran.
_PLAN_KEYS = ("transpose_forward", "image_reader_writer", "foreground_intensity_properties_per_channel")


def require_dataset(workspace: Workspace) -> None:
    if not any((folder / "dataset.json").is_file() for folder in (workspace.preprocessed, workspace.raw)):
        raise MMSCAError(f"{workspace.raw} has no dataset.json.")


def raw_labels(workspace: Workspace) -> dict[str, str]:
    """Return the path of each training case's mask in `nnUNet_raw`."""
    if not workspace.raw.is_dir():
        raise MMSCAError(f"The study needs {workspace.raw}, to make what {workspace.preprocessed} lacks.")
    with workspace.output_to_log():
        cases = get_filenames_of_train_images_and_targets(str(workspace.raw))
    return {case: files["label"] for case, files in cases.items()}


def write_missing_splits(workspace: Workspace, experiment: Experiment) -> None:
    """Write the folds that nnU-Net would, but with the visits that a name shows kept together."""
    if experiment.splits_file.exists():
        read_splits(experiment.splits_file)
    elif (own := workspace.raw / experiment.splits_file.name).exists():
        write_json(experiment.splits_file, read_splits(own))
    else:
        patients = PatientIndex.of_names(raw_labels(workspace), experiment.dataset.get(PATIENTS_KEY, {})).patients
        if len(patients) < FOLDS:
            raise MMSCAError(f"Cross-validation needs {FOLDS} patients, or a {experiment.splits_file}.")
        write_json(experiment.splits_file, make_splits(patients))


def has_users_data(workspace: Workspace, experiment: Experiment) -> bool:
    """Return whether the user has preprocessed this data. If only in part, refuse: nnU-Net would delete it first."""
    identifier = experiment.configuration.data_identifier
    if not experiment.is_preprocessed or workspace.log(identifier).exists():  # The study began it.
        return False
    folder = workspace.preprocessed / identifier
    needed = {case for split in read_splits(experiment.splits_file) for side in split.values() for case in side}
    present = {file.stem for file in folder.glob("*.pkl")}
    if missing := needed - (
        present and present.intersection(infer_dataset_class(str(folder)).get_identifiers(str(folder)))
    ):
        raise MMSCAError(
            f"{folder} lacks {format_names(missing, limit=3)}. Let nnUNetv2_preprocess finish, or remove that folder."
        )
    return True


def reuse_finished_folds(runs: Sequence[Run], experiment: Experiment) -> None:
    """Copy each of the user's finished folds that equals a run to be done. No fold stands for two seeds."""
    workspace, splits = runs[0].workspace, read_splits(experiment.splits_file)
    theirs = [
        model
        for model in ModelFolder.all_in(workspace.results)
        if model.exists and CONFIGURATION_WORD not in model.configuration_name.split("_")
    ]
    plans, first_seed = PlansManager(read_json(experiment.file)), runs[0].config.seed
    for run in (run for run in runs if not run.fold.path.exists()):
        ignores_seed = bool(_STOCK.fullmatch(run.model.trainer)) and run.config.seed == first_seed
        ours = plans.get_configuration(run.model.configuration_name).configuration
        schedule = Schedule.from_plans(named_schedule(run.model.trainer) | ours).for_trainer(
            trainer_class(run.model.trainer)
        )
        for model in (model for model in theirs if _is_same_trainer(model.trainer, run.model.trainer)):
            if not (fold := model.fold(run.fold.name)).is_finished or not fold.is_trained:
                continue
            differences = _differences(model, ours, experiment) - ({"seed"} if ignores_seed else set())
            differences |= set() if (record := fold.record()) and record.schedule == schedule else {"schedule"}
            differences |= set() if _had_split(fold, splits[int(run.fold.name)]) else {"split"}
            if not differences:
                _copy(fold, run, experiment)
                break
            log.info("Not reusing %s, which has another %s.", fold.run_name, format_names(differences))
    for run in (run for run in runs if run.is_done):
        write_state(workspace, run.name, run.state("finished"))


def _is_same_trainer(one: str, other: str) -> bool:
    return one == other or bool(_STOCK.fullmatch(one) and _STOCK.fullmatch(other))


def _differences(model: ModelFolder, ours: JsonObject, experiment: Experiment) -> set[str]:
    """Return the keys in which a model's plans and dataset differ from the study's."""
    if model.configuration_name not in model.plans["configurations"]:
        return {"configuration"}
    theirs = PlansManager(model.plans).get_configuration(model.configuration_name).configuration
    return (
        {key for key in (theirs.keys() | ours.keys()) - _FREE_KEYS if theirs.get(key) != ours.get(key)}
        | {key for key in _PLAN_KEYS if model.plans.get(key) != experiment.plans.plans.get(key)}
        | {key for key in ("labels", "channel_names") if model.dataset.get(key) != experiment.dataset.get(key)}
    )


def _had_split(fold: Fold, split: Split) -> bool:
    """Return whether a fold validated on these cases, and trained on as many. nnU-Net records no more than that."""
    return fold.validated_cases() == set(split["val"]) and fold.training_case_counts() == {len(split["train"])}


def _copy(fold: Fold, run: Run, experiment: Experiment) -> None:
    log.info("Reusing %s for %s.", fold.path, run)
    with atomic_folder(run.fold.path) as staged:
        ignored = shutil.ignore_patterns(BEST_CHECKPOINT, LATEST_CHECKPOINT, "*.npz", "*.pkl", "wandb")
        shutil.copytree(fold.path, staged, ignore=ignored, dirs_exist_ok=True)
        if not run.model.exists:
            write_json(run.model.dataset_file, experiment.dataset)
            write_json(run.model.plans_file, read_json(experiment.file))
