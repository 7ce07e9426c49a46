"""The steps before training. Each is skipped once it has been done."""

import logging
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nnunetv2
from nnunetv2.experiment_planning import plan_and_preprocess_api as nnunet
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class

from nnunet_mmmsca.brats.convert import write_dataset
from nnunet_mmmsca.brats.records import was_made_from
from nnunet_mmmsca.brats.sources import Source
from nnunet_mmmsca.brats.splits import FOLDS
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json, read_whole_json, scratch_folder, write_json
from nnunet_mmmsca.parallel import usable_cores
from nnunet_mmmsca.study.configure import Experiment
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.workspace import DATASET, DATASET_ID, Workspace, variables

log = logging.getLogger(__name__)

MOST_PROCESSES = 8
INTENSITY_SAMPLES = 10**6
_STEPS = ("spacing", "preprocessor", "normalization", "use_mask", "resampling_fn_data", "resampling_fn_seg")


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
        if has_regions != (options.labels == "regions") or not was_made_from(workspace.raw, sources, conversion):
            raise MMSCAError(
                f"{workspace.root} holds a study of other cases or labels, or with other patients or splits. "
                "Choose another folder. If it only splits a patient's visits, --allow-leaks continues it as it is."
            )
        return
    if workspace.preprocessed.exists() or workspace.results.exists():
        raise MMSCAError(f"{workspace.root} holds a study, but not its {workspace.raw}. Choose another folder.")
    write_dataset(sources, workspace.raw, labels=options.labels, options=conversion)
    splits = workspace.raw / "splits_final.json"
    if not conversion.splits and not (splits.exists() and len(read_json(splits)) == FOLDS):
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
    """Returns the name of the plans. nnU-Net writes in place and trusts what it finds, so it gets a scratch folder."""
    workspace.preprocessed.mkdir(parents=True, exist_ok=True)
    with (
        scratch_folder(workspace.preprocessed.parent) as scratch,
        variables({"nnUNet_preprocessed": str(scratch), "nnUNet_n_proc_DA": "1"}),  # The planner fails on a user's 0.
        workspace.quietly(),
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
    """nnU-Net would sort 10⁸ intensities of each sequence, in 5 GiB, for statistics that only CT is normalised with."""
    extractor = DatasetFingerprintExtractor(DATASET_ID, processes())
    extractor.num_foreground_voxels_for_intensitystats, extractor.show_progress_bar = INTENSITY_SAMPLES, _on_terminal()
    extractor.run()


def is_preprocessed(workspace: Workspace, experiment: Experiment) -> bool:
    """Configurations share data by its identifier, and preprocessing it again would first delete it."""
    done = workspace.preprocessed_mark(experiment.configuration.data_identifier)
    if not (done.exists() and experiment.is_preprocessed):
        return False
    if (recorded := read_whole_json(done)) and recorded != _steps(experiment):
        raise MMSCAError(
            f"{experiment.name} in {experiment.file} now asks for other preprocessing than its data had. "
            "Give it a data_identifier of its own."
        )
    return True


def preprocess_once(workspace: Workspace, experiment: Experiment) -> None:
    if is_preprocessed(workspace, experiment):
        return
    log.info("Preprocessing.")
    (done := workspace.preprocessed_mark(experiment.configuration.data_identifier)).unlink(missing_ok=True)
    for mask in workspace.preprocessed.glob("gt_segmentations/*"):  # nnU-Net would keep a copy that a kill cut short.
        if mask.stat().st_size != (workspace.raw / "labelsTr" / mask.name).stat().st_size:
            mask.unlink()
    with workspace.entered(), workspace.quietly():
        nnunet.preprocess_dataset(
            DATASET_ID, experiment.plans.plans_name, [experiment.name], [processes()], False, _on_terminal()
        )
    write_json(done, _steps(experiment))


def _steps(experiment: Experiment) -> dict[str, Any]:
    return {key: value for key, value in experiment.configuration.configuration.items() if key.startswith(_STEPS)}


def processes() -> int:
    return min(usable_cores(), MOST_PROCESSES)


def _on_terminal() -> bool:
    return sys.stderr.isatty()
