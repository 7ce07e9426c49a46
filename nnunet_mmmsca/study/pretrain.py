"""`mmsca pretrain`: weights for `-pretrained_weights`, from scans without labels."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from nnunetv2.paths import nnUNet_raw

from nnunet_mmmsca.brats.cases import Case, find_scans
from nnunet_mmmsca.brats.patients import match_patients
from nnunet_mmmsca.brats.scans import read_scan, require_prepared_case
from nnunet_mmmsca.brats.sources import Source, open_sources
from nnunet_mmmsca.brats.splits import read_splits
from nnunet_mmmsca.errors import MMSCAError, format_names, raise_if_any
from nnunet_mmmsca.inference.model import Preprocessing
from nnunet_mmmsca.nnunet.config import RunConfig, Schedule
from nnunet_mmmsca.nnunet.loading import read_checkpoint
from nnunet_mmmsca.nnunet.plans import Experiment
from nnunet_mmmsca.study.runner import run_locally
from nnunet_mmmsca.study.runs import pending_runs, plan_run
from nnunet_mmmsca.study.scratch import require_free_output, require_named_sequences, scratch_experiment, scratch_for
from nnunet_mmmsca.training.devices import choose_device
from nnunet_mmmsca.training.names import FULL_MODEL, PRETRAINER
from nnunet_mmmsca.training.pretraining import SELF_TRAINING_ADVICE, pretraining_epochs, require_pretrainable
from nnunet_mmmsca.utils.files import atomic_file

log = logging.getLogger(__name__)


def pretrain(
    sources: Sequence[Path],
    dataset_id: int,
    output: Path,
    *,
    plans: str = "nnUNetPlans",
    configuration: str = "3d_fullres",
    trainer: str = FULL_MODEL,
    fold: int | None = None,
    epochs: int | None = None,
    device: str | None = None,
    allow_unprepared: bool = False,
) -> Path:
    """Pre-train the network that `trainer` builds for a planned dataset, on the scans of other patients.

    With a `fold`, its training patients may take part too.

    Example:
        pretrain([Path("MICCAI_BraTS2020_ValidationData")], 1, Path("pretrained.pth"))
    """
    if output.is_dir():
        raise MMSCAError(f"{output} is a folder. Name a file, such as pretrained.pth.")
    require_free_output(output)
    device, network = choose_device(device), require_pretrainable(trainer)
    target = Experiment.find(dataset_id, plans, configuration)
    planned = Preprocessing(target.plans, target.configuration, target.dataset)
    require_named_sequences(planned)
    log.info(SELF_TRAINING_ADVICE)
    schedule = Schedule(pretraining_epochs(target.configuration) if epochs is None else epochs)
    with open_sources(sources, output=output, ignore=[scratch_for(output)]) as opened:
        cases = _never_scored(opened, planned, allowed=_training_cases(target, fold))
        scratch = scratch_experiment(
            output,
            planned,
            cases,
            partial(_save, planned, allow_unprepared=allow_unprepared),
            name="unlabelled",
            entries={"num_epochs": schedule.num_epochs},
            origin=network,
        )
        with scratch as (workspace, experiment):
            run = plan_run(workspace, experiment, PRETRAINER, RunConfig(pretrains=network))
            log.info("Pre-training on %d cases for %d epochs.", len(cases), run.cost.epochs)
            raise_if_any(run_locally(pending_runs([run]), device=device))
            with atomic_file(output) as file:
                torch.save({"network_weights": read_checkpoint(run.fold.checkpoint())["network_weights"]}, file)
    return output


def _save(planned: Preprocessing, case: Case, stem: Path, *, allow_unprepared: bool) -> None:
    require_prepared_case(case, scan := read_scan(case), allow=allow_unprepared)
    planned.save(scan, None, stem)


def _training_cases(target: Experiment, fold: int | None) -> set[str]:
    if fold is None:
        return set()
    splits = read_splits(target.splits_file)
    if not 0 <= fold < len(splits):
        raise MMSCAError(f"Folds are 0 to {len(splits) - 1}, not {fold}.")
    return set(splits[fold]["train"])


def _never_scored(sources: Sequence[Source], planned: Preprocessing, *, allowed: set[str]) -> list[Case]:
    """Return the cases whose patients are not in the dataset, or are in it only through its `allowed` cases."""
    found = find_scans(sources, channels=planned.channels, numbering=planned.channels, allow_missing=True)
    raise_if_any(list(found.problems.values()))
    if not nnUNet_raw.get() or not (raw := Path(nnUNet_raw, planned.plans.dataset_name)).is_dir():
        raise MMSCAError(f"nnUNet_raw must hold {planned.plans.dataset_name}, so that its patients can be left out.")
    matches = match_patients(found.cases, sources, dataset=raw, channels=planned.channels)
    scored = {name for name, match in matches.items() if match.in_dataset - allowed}
    if len(scored) == len(found.cases):
        raise MMSCAError(
            f"{raw.name} scores the patient of every case in the sources, so pre-training must not see them. "
            "Give other scans, or -f N for weights that suit only fold N, from its training patients."
        )
    if scored:
        log.warning("Leaving out %d cases whose patients %s scores: %s.", len(scored), raw.name, format_names(scored))
    return [case for case in found.cases if case.name not in scored]
