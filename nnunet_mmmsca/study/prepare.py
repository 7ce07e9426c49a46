"""Conversion, planning and preprocessing, each skipped once done, and the record of a study's data and settings."""

import json
import logging
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import nnunetv2
from nnunetv2.experiment_planning import plan_and_preprocess_api as nnunet
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mmmsca.brats.convert import was_made_from, write_dataset
from nnunet_mmmsca.brats.dataset_json import SOURCES_FILE, read_conversion
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.brats.sources import Source, open_sources
from nnunet_mmmsca.brats.splits import FOLDS
from nnunet_mmmsca.errors import MMSCAError, format_names
from nnunet_mmmsca.nnunet.config import named_schedule, require_one_schedule
from nnunet_mmmsca.nnunet.folders import ModelFolder
from nnunet_mmmsca.nnunet.plans import Experiment
from nnunet_mmmsca.study.cluster import live_jobs
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.runs import Run, list_runs
from nnunet_mmmsca.study.status import mark_stopped
from nnunet_mmmsca.study.test_set import TestSet, find_test_set
from nnunet_mmmsca.study.workspace import DATASET, DATASET_ID, Workspace, environment_variables
from nnunet_mmmsca.training.lookup import find_trainer, planned_network
from nnunet_mmmsca.training.names import RIVALS
from nnunet_mmmsca.utils.cache import digest
from nnunet_mmmsca.utils.files import JsonObject, read_json, read_json_if_complete, scratch_folder, write_json
from nnunet_mmmsca.utils.machine import PACKAGES, describe_software, usable_cores

log = logging.getLogger(__name__)

MAX_PROCESSES = 8
INTENSITY_SAMPLES = 10**6

JOB_LOCK_SECONDS = 600  # Seconds for which the last job waits for the command that submitted it.
_DATA_KEYS = ("spacing", "preprocessor", "normalization", "use_mask", "resampling_fn_data", "resampling_fn_seg")


RECORD_FORMAT = 1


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
def open_study(
    sources: Sequence[Path], output: Path, options: StudyOptions, *, last_job: bool = False
) -> Iterator[Study]:
    """Lock the study's folder for the block, and convert and plan unless that is already done."""
    find_planner(options.planner)
    for name in options.trainers:
        find_trainer(name)
    workspace = Workspace(output.absolute())
    opened = partial(open_sources, output=workspace.root, ignore=workspace.volume_folders)
    with workspace.locked(timeout=JOB_LOCK_SECONDS if last_job else 1), ExitStack() as archives:
        if not last_job and (jobs := live_jobs(workspace)):
            raise MMSCAError(f"Another study is running in {workspace.root}, as Slurm's jobs {format_names(jobs)}.")
        workspace.remove_leftovers()
        mark_stopped(workspace)
        pooled, tested = (archives.enter_context(opened(paths)) for paths in (sources, options.test))
        convert_once(workspace, pooled, options)
        if (test := find_test_set(workspace, pooled, tested, options)) is None:
            archives.close()
        experiment = plan_once(workspace, options)
        runs = list_runs(workspace, experiment, options)
        for name in {run.model.trainer for run in runs if not run.is_done}:
            if name in RIVALS:  # A missing extra or a 2D plan then shows before any training.
                planned_network(find_trainer(name), experiment.plans, experiment.configuration, experiment.dataset)
            require_one_schedule(name, named_schedule(name), experiment.configuration.configuration)
        yield Study(workspace, options, experiment, runs, test, write_record(workspace, runs, options))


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
    """Run nnU-Net's planner, and add the study's configuration to its plans."""
    planned = workspace.preprocessed / f"{options.planner}.planned"
    if not planned.exists():
        log.info("Planning with %s.", options.planner)
        write_json(planned, _plan(workspace, options.planner))
    parent = Experiment.read(workspace.preprocessed / read_json(planned), options.configuration)
    if parent.configuration.previous_stage_name or parent.configuration.next_stage_names:
        raise MMSCAError(
            f"A study does not run cascades such as {parent.name!r}. Use nnUNetv2_train, then mmsca compare."
        )
    return parent.scaled(preset=options.preset, epochs=options.epochs)


def _plan(workspace: Workspace, planner: str) -> str:
    """Plan in a scratch folder, as nnU-Net writes in place and trusts existing files. Return the plans' file name."""
    workspace.preprocessed.mkdir(parents=True, exist_ok=True)
    with (
        scratch_folder(workspace.preprocessed.parent) as scratch,
        # The planner fails if the user has set nnUNet_n_proc_DA to 0.
        environment_variables({"nnUNet_preprocessed": str(scratch), "nnUNet_n_proc_DA": "1"}),
        workspace.output_to_log(),
    ):
        (staged := Path(scratch, DATASET)).mkdir()
        for known in workspace.preprocessed.glob("dataset_fingerprint.json"):
            shutil.copy(known, staged)
        _extract_fingerprint()
        _, identifier = nnunet.plan_experiment_dataset(DATASET_ID, find_planner(planner))
        for file in staged.iterdir():
            if not (workspace.preprocessed / file.name).exists():
                file.replace(workspace.preprocessed / file.name)
    return f"{identifier}.json"


def _extract_fingerprint() -> None:
    """Extract the fingerprint from fewer samples: nnU-Net sorts 10⁸ per sequence (5 GiB), which only CT needs."""
    extractor = DatasetFingerprintExtractor(DATASET_ID, process_count())
    extractor.num_foreground_voxels_for_intensitystats, extractor.show_progress_bar = INTENSITY_SAMPLES, _on_terminal()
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
    if is_preprocessed(workspace, experiment):
        return
    log.info("Preprocessing.")
    (done := workspace.preprocessing_record(experiment.configuration.data_identifier)).unlink(missing_ok=True)
    for mask in workspace.preprocessed.glob("gt_segmentations/*"):  # nnU-Net would keep a truncated copy.
        if mask.stat().st_size != (workspace.raw / "labelsTr" / mask.name).stat().st_size:
            mask.unlink()
    with workspace.nnunet_environment(), workspace.output_to_log():
        nnunet.preprocess_dataset(
            DATASET_ID, experiment.plans.plans_name, [experiment.name], [process_count()], False, _on_terminal()
        )
    write_json(done, _preprocessing_settings(experiment))


def _preprocessing_settings(experiment: Experiment) -> JsonObject:
    return {key: value for key, value in experiment.configuration.configuration.items() if key.startswith(_DATA_KEYS)}


def process_count() -> int:
    return min(usable_cores(), MAX_PROCESSES)


def _on_terminal() -> bool:
    return sys.stderr.isatty()


def write_record(workspace: Workspace, runs: Sequence[Run], options: StudyOptions) -> JsonObject:
    """Write `study.json`, and refuse results trained on other splits or plans than those now in the folder."""
    sources = {case: entry["sha256"] for case, entry in read_json(workspace.raw / SOURCES_FILE).items()}
    splits = workspace.preprocessed / "splits_final.json"
    record: JsonObject = {
        "format": RECORD_FORMAT,
        "data_sha256": digest(sources),
        "splits_sha256": digest([{side: sorted(cases) for side, cases in fold.items()} for fold in read_json(splits)]),
        "settings": _changed(asdict(options), asdict(StudyOptions())) | {"trainers": list(options.trainers)},
        "software": describe_software(*PACKAGES),
    }
    earlier = read_json_if_complete(file := workspace.root / "study.json") or record
    if earlier["splits_sha256"] != record["splits_sha256"] and any(
        map(_has_weights, ModelFolder.all_in(workspace.results))
    ):
        raise MMSCAError(
            f"{splits} has changed since the study's models were trained. Restore it, or choose another -o."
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
