"""Conversion, planning and preprocessing, each skipped once done, and the record of a study's data and settings."""

import inspect
import json
import logging
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import nnunetv2
from filelock import FileLock
from nnunetv2.experiment_planning import plan_and_preprocess_api as nnunet
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mmmsca.brats.convert import was_made_from, write_dataset
from nnunet_mmmsca.brats.dataset_json import SOURCES_FILE, read_conversion
from nnunet_mmmsca.brats.schemes import LabelScheme, read_scheme
from nnunet_mmmsca.brats.sources import Source, open_sources
from nnunet_mmmsca.brats.splits import FOLDS
from nnunet_mmmsca.errors import MMSCAError, format_names
from nnunet_mmmsca.nnunet.config import named_schedule, require_one_schedule
from nnunet_mmmsca.nnunet.folders import ModelFolder
from nnunet_mmmsca.nnunet.plans import Experiment
from nnunet_mmmsca.study import in_place
from nnunet_mmmsca.study.cluster import live_jobs
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.runs import Run, list_runs
from nnunet_mmmsca.study.status import mark_stopped
from nnunet_mmmsca.study.test_set import TestSet, find_test_set
from nnunet_mmmsca.study.workspace import Workspace, environment_variables
from nnunet_mmmsca.training.lookup import find_trainer, link_trainer, load_trainer, planned_network
from nnunet_mmmsca.training.names import RIVALS
from nnunet_mmmsca.training.pretraining import SELF_TRAINING_ADVICE
from nnunet_mmmsca.utils.cache import digest, file_digest
from nnunet_mmmsca.utils.files import (
    JsonObject,
    read_json,
    read_json_if_complete,
    scratch_folder,
    write_bytes,
    write_json,
)
from nnunet_mmmsca.utils.machine import PACKAGES, describe_software, usable_cores

log = logging.getLogger(__name__)

MAX_PROCESSES = 8
INTENSITY_SAMPLES = 10**6

JOB_LOCK_SECONDS = 600  # Seconds for which the last job waits for the command that submitted it.
_DATA_KEYS = ("spacing", "preprocessor", "normalization", "use_mask", "resampling_fn_data", "resampling_fn_seg")


RECORD_FORMAT = 1

type StudyData = Sequence[Path] | int  # Downloads to convert, or the ID of a dataset to study in place.


@dataclass(frozen=True)
class Study:
    """A converted and planned study. `record` is what `study.json` holds."""

    workspace: Workspace
    options: StudyOptions
    experiment: Experiment
    runs: list[Run]
    test: TestSet | None
    record: JsonObject


@contextmanager
def open_study(data: StudyData, output: Path, options: StudyOptions, *, last_job: bool = False) -> Iterator[Study]:
    """Lock the study's folder for the block, and convert and plan unless that is already done."""
    find_planner(options.planner)
    for name in options.trainers:
        load_trainer(options.trainer_files[name], name) if name in options.trainer_files else find_trainer(name)
    if isinstance(data, int):
        options.require_fit_for_dataset()
        in_place.require_dataset(workspace := Workspace.of_dataset(output, data))
    else:
        workspace = Workspace(output.absolute())
        if not options.conversion.splits and all(path.suffix != ".json" for path in data):
            options.folds_of(FOLDS)
    with workspace.locked(timeout=JOB_LOCK_SECONDS if last_job else 1), ExitStack() as archives:
        if not last_job and (jobs := live_jobs(workspace)):
            raise MMSCAError(f"Another study is running in {workspace.root}, as Slurm's jobs {format_names(jobs)}.")
        workspace.claim()
        workspace.remove_leftovers()
        mark_stopped(workspace)
        for name, file in options.trainer_files.items():
            link_trainer(file, name, folder=workspace.trainers)
        test = None if isinstance(data, int) else _convert(workspace, data, options, archives)
        experiment = plan_once(workspace, options)
        runs = list_runs(workspace, experiment, options)
        for name in {run.model.trainer for run in runs if not run.is_done}:
            if name in RIVALS:  # A missing extra or a 2D plan then shows before any training.
                planned_network(find_trainer(name), experiment.plans, experiment.configuration, experiment.dataset)
            require_one_schedule(name, named_schedule(name), experiment.configuration.configuration)
        if options.pretrain:
            log.info(SELF_TRAINING_ADVICE)
        record = write_record(workspace, runs, options)
        if workspace.in_place:
            in_place.reuse_finished_folds(runs, experiment)
        yield Study(workspace, options, experiment, runs, test, record)


def _convert(workspace: Workspace, paths: Sequence[Path], options: StudyOptions, archives: ExitStack) -> TestSet | None:
    """Convert the sources, and return any test set. Archives stay unpacked only if that needs them."""
    if options.plans:
        raise MMSCAError("-p names the plans of an existing dataset, and goes with -d.")
    opened = partial(open_sources, output=workspace.root, ignore=workspace.volume_folders)
    pooled, tested = (archives.enter_context(opened(each)) for each in (paths, options.test))
    for source in () if workspace.raw.exists() else pooled:
        _point_to_in_place(source, options)
    convert_once(workspace, pooled, options)
    if (test := find_test_set(workspace, pooled, tested, options)) is None:
        archives.close()
    return test


def _point_to_in_place(source: Source, options: StudyOptions) -> None:
    """Say that a source which is already an nnU-Net dataset needs no conversion. Refuse it if it is not BraTS."""
    if not (match := re.match(r"Dataset(\d{3})_", source.path.name)) or not (source.path / "dataset.json").is_file():
        return
    advice = f"To study it as it is, give -d {int(match[1])} in place of the folder."
    mapped = options.conversion.editions or options.conversion.label_maps
    if not (mapped or read_scheme(source.path / "dataset.json").is_only_brats):
        raise MMSCAError(f"{source.given} is an nnU-Net dataset with other labels than BraTS's. {advice}")
    log.warning("%s is an nnU-Net dataset, and will be copied as BraTS's %s. %s", source.given, options.labels, advice)


def find_planner(name: str) -> type:
    folder = Path(nnunetv2.__path__[0], "experiment_planning")
    planner = recursive_find_python_class(str(folder), name, "nnunetv2.experiment_planning")
    if not hasattr(planner, "plan_experiment"):
        raise MMSCAError(f"nnU-Net has no planner {name!r}. Try ExperimentPlanner or nnUNetPlannerResEncM.")
    return planner


def convert_once(workspace: Workspace, sources: Sequence[Source], options: StudyOptions) -> None:
    conversion = options.conversion
    if workspace.raw.exists():
        has_regions = "regions_class_order" in read_json(workspace.raw / "dataset.json")
        is_brats = LabelScheme.of_dataset(read_json(workspace.raw / "dataset.json")).is_brats
        if has_regions != (is_brats and options.labels == "regions") or not was_made_from(
            workspace.raw, sources, conversion
        ):
            raise MMSCAError(
                f"{workspace.root} holds a study of other cases or labels, or with other patients or splits. "
                "Choose another folder. If it only splits a patient's visits, --allow-leaks continues it as it is."
            )
        return
    if workspace.preprocessed.exists() or workspace.results.exists():
        raise MMSCAError(f"{workspace.root} holds a study, but not its {workspace.raw}. Choose another folder.")
    write_dataset(sources, workspace.raw, labels=options.labels, options=conversion)
    splits = workspace.raw / "splits_final.json"
    is_given = conversion.splits or "folds" in read_conversion(workspace.raw)["settings"]
    if not is_given and not (splits.exists() and len(read_json(splits)) == FOLDS):
        shutil.rmtree(workspace.raw)
        raise MMSCAError(f"Cross-validation needs at least {FOLDS} different patients, and the sources leave fewer.")


def plan_once(workspace: Workspace, options: StudyOptions) -> Experiment:
    """Run nnU-Net's planner unless its plans are there, and add the study's configuration to them."""
    planner = find_planner(options.planner)
    own_name = inspect.signature(planner).parameters["plans_name"].default
    file = workspace.preprocessed / f"{options.plans or own_name}.json"
    if not file.exists() and file.stem != own_name:
        raise MMSCAError(f"{file} does not exist. Name a planner with -pl to have plans made.")
    if not file.exists():
        log.info("Planning with %s.", options.planner)
        _plan(workspace, planner)
    parent = Experiment.read(file, options.configuration)
    if parent.configuration.previous_stage_name or parent.configuration.next_stage_names:
        raise MMSCAError(
            f"A study does not run cascades such as {parent.name!r}. Use nnUNetv2_train, then mmsca compare."
        )
    if workspace.in_place:
        in_place.write_missing_splits(workspace, parent)
        parent = parent.with_entries(in_place.CONFIGURATION_WORD, {})
    return parent.scaled(preset=options.preset, epochs=options.epochs)


def _plan(workspace: Workspace, planner: type) -> None:
    """Plan in a scratch folder, as nnU-Net writes in place and trusts existing files. The plans appear last."""
    workspace.preprocessed.mkdir(parents=True, exist_ok=True)
    with (
        scratch_folder(workspace.preprocessed.parent) as scratch,
        # The planner fails if the user has set nnUNet_n_proc_DA to 0.
        environment_variables({"nnUNet_preprocessed": str(scratch), "nnUNet_n_proc_DA": "1"}),
        workspace.output_to_log(),
    ):
        (staged := Path(scratch, workspace.dataset)).mkdir()
        for known in workspace.preprocessed.glob("dataset_fingerprint.json"):
            shutil.copy(known, staged)
        _extract_fingerprint(workspace)
        _, identifier = nnunet.plan_experiment_dataset(workspace.dataset_id, planner)
        for file in sorted(staged.iterdir(), key=lambda each: each.stem == identifier):
            if not (workspace.preprocessed / file.name).exists():
                file.replace(workspace.preprocessed / file.name)


def _extract_fingerprint(workspace: Workspace) -> None:
    extractor = DatasetFingerprintExtractor(workspace.dataset_id, process_count())
    extractor.show_progress_bar = _on_terminal()
    if not workspace.in_place:  # nnU-Net sorts 10⁸ samples of each sequence (5 GiB), which only CT needs.
        extractor.num_foreground_voxels_for_intensitystats = INTENSITY_SAMPLES
    extractor.run()


def is_preprocessed(workspace: Workspace, experiment: Experiment) -> bool:
    """Return whether the data is ready. Configurations share it by identifier, and redoing it would delete it first."""
    done = workspace.preprocessing_record(experiment.configuration.data_identifier)
    if not (done.exists() and experiment.is_preprocessed):
        return False
    if (recorded := read_json_if_complete(done)) and recorded != _preprocessing_settings(experiment):
        raise MMSCAError(
            f"{experiment.name} in {experiment.file} now asks for other preprocessing than its data had. "
            "Give it a data_identifier of its own."
        )
    return True


def preprocess_once(workspace: Workspace, experiment: Experiment) -> None:
    identifier = experiment.configuration.data_identifier
    with FileLock(workspace.lock(identifier)):
        if is_preprocessed(workspace, experiment):
            return
        (done := workspace.preprocessing_record(identifier)).unlink(missing_ok=True)
        if not (workspace.in_place and in_place.has_users_data(workspace, experiment)):
            _preprocess(workspace, experiment)
        write_json(done, _preprocessing_settings(experiment))


def _preprocess(workspace: Workspace, experiment: Experiment) -> None:
    """Preprocess, and copy the masks that are missing or cut off. nnU-Net's own step would also replace older ones."""
    labels, identifier = in_place.raw_labels(workspace), experiment.configuration.data_identifier
    log.info("Preprocessing.")
    (references := workspace.preprocessed / "gt_segmentations").mkdir(exist_ok=True)
    for case, label in labels.items():
        copy = references / (case + experiment.dataset["file_ending"])
        if not copy.exists() or not (workspace.in_place or copy.stat().st_size == Path(label).stat().st_size):
            write_bytes(copy, Path(label).read_bytes())
    preprocessor = experiment.configuration.preprocessor_class(verbose=False)
    preprocessor.show_progress_bar = _on_terminal()
    with workspace.nnunet_environment(), workspace.output_to_log(identifier):
        preprocessor.run(workspace.dataset_id, experiment.name, experiment.plans.plans_name, process_count())


def _preprocessing_settings(experiment: Experiment) -> JsonObject:
    return {key: value for key, value in experiment.configuration.configuration.items() if key.startswith(_DATA_KEYS)}


def process_count() -> int:
    return min(usable_cores(), MAX_PROCESSES)


def _on_terminal() -> bool:
    return sys.stderr.isatty()


def write_record(workspace: Workspace, runs: Sequence[Run], options: StudyOptions) -> JsonObject:
    """Write `study.json`, and refuse results trained on other splits or plans than those now in the folder."""
    if workspace.in_place:
        sources = {file.name: file_digest(file) for file in workspace.preprocessed.glob("dataset*.json")}
    else:
        sources = {case: entry["sha256"] for case, entry in read_json(workspace.raw / SOURCES_FILE).items()}
    splits = workspace.preprocessed / "splits_final.json"
    record: JsonObject = {
        "format": RECORD_FORMAT,
        "in_place": workspace.in_place,
        "data_sha256": digest(sources),
        "splits_sha256": digest([{side: sorted(cases) for side, cases in fold.items()} for fold in read_json(splits)]),
        "settings": _changed(asdict(options), asdict(StudyOptions())) | {"trainers": list(options.trainers)},
        "software": describe_software(*PACKAGES),
    }
    earlier = read_json_if_complete(file := workspace.root / "study.json") or record
    models = [run.model for run in runs] if workspace.in_place else ModelFolder.all_in(workspace.results)
    if (earlier["splits_sha256"] != record["splits_sha256"] and any(map(_has_weights, models))) or any(
        run.fold.is_finished and run.fold.validated_cases() != set(run.validation_cases) for run in runs
    ):
        raise MMSCAError(
            f"{splits} has changed since the study's models were trained. Restore it, or remove those models."
        )
    for model in dict.fromkeys(each.model for run in runs for each in (run, run.pretraining) if each):
        _require_same_plans(model, workspace)
    write_json(file, record)
    return record


def _has_weights(model: ModelFolder) -> bool:
    return any(fold.checkpoints() for fold in model.folds())


def _require_same_plans(model: ModelFolder, workspace: Workspace) -> None:
    trained = [read_json_if_complete(file) for file in (model.plans_file, model.dataset_file)]
    if None in trained or not _has_weights(model):
        return
    current = [read_json(workspace.preprocessed / file) for file in (f"{model.plans_name}.json", "dataset.json")]
    before, now = (
        PlansManager(planned).get_configuration(model.configuration_name).configuration | {"labels": dataset["labels"]}
        for planned, dataset in (trained, current)
    )
    if changed := sorted((_changed(before, now) | _changed(now, before)).keys() - {"inherits_from"}):
        raise MMSCAError(
            f"{model.path} was trained with another {', '.join(changed)} than {workspace.preprocessed} now has. "
            "Restore that, and give the new settings a configuration of their own for -c."
        )


def _changed(values: JsonObject, others: JsonObject) -> JsonObject:
    """Return the `values` that differ from `others`, as JSON. Paths keep only their name, as reports get shared."""
    values, others = (json.loads(json.dumps(each, default=lambda path: path.name)) for each in (values, others))
    return {key: value for key, value in values.items() if value != others.get(key)}
