"""Trains and validates one fold in a process of its own, from wherever it stopped.

These are the steps of `nnUNetv2_train --c`, with two differences: any trainer, `nnUNetTrainer` too, is given the
schedule in the plans, and a CPU run keeps to its share of the cores.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from filelock import FileLock
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_mmmsca.brats.cases import Case
from nnunet_mmmsca.brats.dataset_json import ABSENT_KEY, case_files
from nnunet_mmmsca.brats.editions import CHANNELS, GLIOMA, REGIONS, SUBSETS
from nnunet_mmmsca.brats.labels import Mask
from nnunet_mmmsca.brats.scans import read_labelled
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.errors import DivergedError, MMSCAError
from nnunet_mmmsca.inference.segmenter import Segmenter
from nnunet_mmmsca.nnunet.folders import SubsetScore
from nnunet_mmmsca.nnunet.loading import read_checkpoint
from nnunet_mmmsca.postprocessing.learning import save_component_probabilities
from nnunet_mmmsca.scoring.metrics import dice_by_region
from nnunet_mmmsca.study.runs import Run, trainer_class
from nnunet_mmmsca.training.devices import describe_device
from nnunet_mmmsca.training.resumable import follow_planned_schedule
from nnunet_mmmsca.training.tracking import add_tensorboard
from nnunet_mmmsca.utils.files import read_json
from nnunet_mmmsca.utils.machine import PACKAGES, describe_processor, describe_software
from nnunet_mmmsca.utils.memory import keep_freed_memory

LOCK_SECONDS = 600  # The worker of a study that was killed may still be saving.


def run_worker(run: Run, *, device: str, threads: int) -> None:
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    with FileLock(run.workspace.lock(run.name), timeout=LOCK_SECONDS), run.workspace.nnunet_environment():
        if not run.is_done and (run.needs_validation or not run.fold.is_trained):
            trainer = _make_trainer(run, device)
            _load_weights(run, trainer)
            if not run.fold.is_trained:
                _train(run, trainer)
            if run.needs_validation:
                _validate(run, trainer)
        if run.needs_subsets:
            _score_subsets(run, device=device)


def _make_trainer(run: Run, device: str) -> nnUNetTrainer:
    preprocessed = run.workspace.preprocessed
    trainer = trainer_class(run.model.trainer)(
        plans=read_json(preprocessed / f"{run.model.plans_name}.json") | {"continue_training": True},
        configuration=run.model.configuration_name,
        fold=run.fold.name,
        dataset_json=read_json(preprocessed / "dataset.json"),
        device=torch.device(device),
    )
    planned = trainer.configuration_manager
    if not run.workspace.preprocessing_record(planned.data_identifier).exists():
        raise MMSCAError("The preprocessing has not finished.")
    follow_planned_schedule(trainer)
    add_tensorboard(trainer)
    if device == "cpu":
        keep_freed_memory(planned.batch_size, planned.patch_size, bytes_per_value=4)
    return trainer


def _load_weights(run: Run, trainer: nnUNetTrainer) -> None:
    if run.fold.checkpoints():
        maybe_load_checkpoint(trainer, continue_training=not run.fold.is_trained, validation_only=run.fold.is_trained)
    elif run.pretraining:
        if not run.pretraining.fold.is_trained:
            raise MMSCAError(f"It starts from {run.pretraining}, which has not finished.")
        maybe_load_checkpoint(trainer, False, False, pretrained_weights_file=str(run.pretraining.fold.checkpoint()))
    elif run.weights:
        trainer.initialize()
        trainer.plain_network.load_state_dict(read_checkpoint(run.weights))


def _train(run: Run, trainer: nnUNetTrainer) -> None:
    hardware = f"{describe_device(trainer.device.type)}; {describe_processor()}"
    run.fold.add_setup(hardware=hardware, software=describe_software(*PACKAGES))
    try:
        trainer.run_training()
    except DivergedError:
        if not run.candidate:
            raise
        run.fold.write_set_aside_loss(None)  # Some settings of a grid are expected to diverge.


def _validate(run: Run, trainer: nnUNetTrainer) -> None:
    """Validate the fold. Full probability maps take tens of megabytes a case, so keep them only for an ensemble."""
    run.fold.summary_file.unlink(missing_ok=True)
    scheme = LabelScheme.of_predictions(trainer.dataset_json)
    trainer.perform_actual_validation(run.save_probabilities or scheme.is_brats)
    for case in () if run.save_probabilities else run.validation_cases:
        path = run.fold.validation / (case + trainer.dataset_json["file_ending"])
        save_component_probabilities(Mask(path, scheme))
        for suffix in (".npz", ".pkl"):
            path.with_name(case + suffix).unlink(missing_ok=True)
    if run.needs_validation:
        lacking = "the probabilities" if run.fold.is_finished else "validation/summary.json"
        raise MMSCAError(f"{run.model.trainer} ended without writing {lacking}, which a study needs.")


def _score_subsets(run: Run, *, device: str) -> None:
    """Score every subset of the sequences, with zeros for absent ones. Cases that lack a sequence are left out."""
    segmenter = Segmenter(
        run.model.path,
        folds=run.fold.name,
        device=device,
        mirror=False,
        postprocess=False,
        allow_unprepared=True,
    )
    (model,) = segmenter.models
    rows: list[SubsetScore] = []
    for name in run.validation_cases:
        print(f"Subsets of {name}")
        if name not in model.dataset.get(ABSENT_KEY, ()):
            *images, mask = case_files(run.workspace.raw, name)
            case = Case(name, dict(zip(CHANNELS, images, strict=True)), mask=mask, scheme=model.scheme)
            rows += _score(segmenter, case)
    run.fold.write_subset_scores(rows)


def _score(segmenter: Segmenter, case: Case) -> Iterator[SubsetScore]:
    """Yield a case's Dice for every subset. Sequences are normalised separately, so it is preprocessed only once."""
    scan, tissues = read_labelled(case)
    preprocessed = segmenter.prepare(scan, GLIOMA)
    (complete,) = preprocessed.prepared
    for name, kept in SUBSETS.items():
        present = torch.tensor([channel in kept for channel in CHANNELS]).view(-1, 1, 1, 1)
        predicted = segmenter.run(
            replace(preprocessed, prepared=[replace(complete, data=complete.data * present)])
        ).tissues
        for region, dice in dice_by_region(tissues, predicted, REGIONS).items():
            yield case.name, name, region, dice
