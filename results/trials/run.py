"""Trains each run, and appends its Dice to WORK/scores.csv. Several copies can share WORK.

Usage: python results/trials/run.py BRATS_FOLDER WORK PLAN:DESIGN:SEED:FOLDS[:TEST_FOLDER]...

PLAN is `small` or `coarse`, DESIGN a name in designs.py, and FOLDS digits such as 01234. With TEST_FOLDER, the runs
score those cases in place of their validation cases. WORK keeps the weights, so nothing is trained twice.
"""

import gc
import os
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

import cc3d
import numpy as np
import pandas as pd
import torch
from designs import DESIGNS, PRESENT
from filelock import FileLock, Timeout
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from torch.nn import functional

from nnunet_mmmsca.brats.cases import find_labelled
from nnunet_mmmsca.brats.editions import REGIONS
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.scans import read_labelled
from nnunet_mmmsca.brats.sources import read_source
from nnunet_mmmsca.inference.logits import TILE_STEP, FastPredictor
from nnunet_mmmsca.inference.model import Preprocessing
from nnunet_mmmsca.scoring.metrics import dice_by_region
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.prepare import open_study, preprocess_once
from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.utils.files import atomic_folder

COARSE = {"spacing": [3, 3, 3], "patch_size": [24] * 3, "data_identifier": "coarse"}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
EPOCHS = 18


def train(experiment, work, name, seed, fold):
    """Return a trainer with the weights that WORK has for it, or else newly trained."""
    design, configuration = DESIGNS[name], f"{experiment.name}_{name}_seed{seed}"
    schedule = {"num_epochs": EPOCHS, "num_iterations_per_epoch": round(design.steps / EPOCHS)}
    plans = experiment.plans.plans
    plans["configurations"][configuration] = (
        {"inherits_from": experiment.name, "seed": seed} | schedule | design.settings
    )
    trainer = design.trainer(plans | {"continue_training": False}, configuration, fold, experiment.dataset, DEVICE)
    trainer.initialize()
    file = work / f"{configuration}_fold{fold}.pth"
    with FileLock(f"{file}.lock"):
        if not file.exists():
            if design.start:
                weights = train(experiment, work, design.start, seed, fold).network.state_dict()
                weights = {key: each for key, each in weights.items() if "seg_layers" not in key}
                trainer.network.load_state_dict(weights, strict=False)
            if design.teacher:
                teacher = train(experiment, work, design.teacher, seed, fold)
                trainer.pseudo_labels = pseudo_labels(teacher, largest_only=design.largest_only)
            take_steps(trainer)
            torch.save(trainer.network.state_dict(), file)
    trainer.network.load_state_dict(torch.load(file))
    return trainer


def take_steps(trainer):
    """Train without each epoch's validation and checkpoint."""
    trainer.on_train_start()
    for epoch in range(EPOCHS):
        trainer.current_epoch = epoch
        trainer.on_train_epoch_start()
        for _ in range(trainer.num_iterations_per_epoch):
            trainer.train_step(next(trainer.dataloader_train))
    upstream.close_loader(trainer.dataloader_train)


def segmenter(trainer, tile_step=TILE_STEP):
    """Return a function from a preprocessed image to tissues of a given shape, by the unmirrored sliding window."""
    trainer.set_deep_supervision_enabled(False)
    model = SimpleNamespace(
        configuration=trainer.configuration_manager,
        labels=trainer.label_manager,
        mirror_axes=(0, 1, 2),
        networks=[torch.nn.Sequential(trainer.network).eval()],
    )
    predictor = FastPredictor(model, device=DEVICE, mirror=False, passes=None)

    @torch.inference_mode()
    def segment(image, shape):
        starts = compute_steps_for_sliding_window(image.shape[1:], model.configuration.patch_size, tile_step)
        logits = functional.interpolate(
            predictor._tiled(image, starts, predictor._passes)[None], shape, mode="trilinear"
        )[0]
        return torch.stack([(region > 0).byte() * value for value, region in enumerate(logits, start=1)]).amax(dim=0)

    return segment


def load(folder, case, part):
    return np.ascontiguousarray(nnUNetDatasetBlosc2(str(folder), [case]).load_case(case)[part][:])


def pseudo_labels(teacher, *, largest_only):
    segment, found = segmenter(teacher), {}
    for case in teacher.labelled_and_unlabelled()[1]:
        image = torch.from_numpy(load(teacher.preprocessed_dataset_folder, case, 0)).to(DEVICE)
        tissues = segment(image, image.shape[1:]).cpu().numpy().astype(np.int8)
        found[case] = tissues * (cc3d.largest_k(tissues > 0, 1) > 0) if largest_only else tissues
    return found


def score(trainer, design, cases):
    """Yield each case's Dice at 2 mm for the design's subsets. `cases` has the folders of its image and its mask."""
    segment = segmenter(trainer, design.tile_step)
    for case, (images, masks) in cases.items():
        image, reference = torch.from_numpy(load(images, case, 0)).to(DEVICE), load(masks, case, 1)[0].clip(0)
        for sequences in design.subsets:
            kept = torch.tensor(PRESENT[sequences], device=DEVICE).view(-1, 1, 1, 1)
            tissues = segment(image * kept, reference.shape).cpu().numpy()
            dice = dice_by_region(reference.astype(np.uint8), tissues, REGIONS)
            yield {"fold": trainer.fold, "case": case, "sequences": sequences} | dice


def preprocess_test_set(source, experiment, work):
    folder = work / f"test_{experiment.name}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with atomic_folder(folder) as staged:
                for case in find_labelled([read_source(Path(source))], ConversionOptions()).cases:
                    steps = Preprocessing(experiment.plans, experiment.configuration, experiment.dataset)
                    steps.save(*read_labelled(case), staged / case.name)
    return folder


def run(experiments, work, plan, name, seed, fold, test=None):
    used = (experiments[plan], experiments["small"])
    trial = {"plan": plan, "design": name, "seed": seed, "set": "test" if test else "validation"}
    trainer = train(used[0], work, name, int(seed), int(fold))
    if test:
        folders = [preprocess_test_set(test, each, work) for each in used]
        cases = [file.stem for file in sorted(folders[0].glob("*.pkl"))]
    else:
        folders = [each.file.parent / each.configuration.data_identifier for each in used]
        cases = trainer.do_split()[1]
    rows = [trial | row for row in score(trainer, DESIGNS[name], dict.fromkeys(cases, folders))]
    with FileLock(work / "scores.lock"), (work / "scores.csv").open("a") as file:
        pd.DataFrame(rows).to_csv(file, header=not file.tell(), index=False, float_format="%.3f")


def main(source, work, *queue):
    os.environ |= {"nnUNet_n_proc_DA": "0", "nnUNet_compile": "false"}
    torch.set_num_threads(1)
    work = Path(work).absolute()
    with FileLock(f"{work}.lock"), open_study([Path(source)], work, StudyOptions(preset="small")) as study:
        experiments = {"small": study.experiment, "coarse": study.experiment.with_entries("coarse", COARSE)}
        for experiment in experiments.values():
            preprocess_once(study.workspace, experiment)
    with study.workspace.nnunet_environment():
        entries = [entry.split(":") for entry in queue]
        for trial in ([*entry[:3], fold, *entry[4:]] for entry in entries for fold in entry[3]):
            stem, start = work / "logs" / "_".join(trial[:4] + ["test"] * len(trial[4:])), time.monotonic()
            with suppress(Timeout), FileLock(f"{stem}.lock", timeout=0):
                if not (done := Path(f"{stem}.done")).exists():
                    with Path(f"{stem}.log").open("a") as log, redirect_stdout(log):
                        run(experiments, work, *trial)
                    done.touch()
                    gc.collect()
                    print(f"{stem.name}: {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
