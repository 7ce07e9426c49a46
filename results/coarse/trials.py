"""Trains and scores the trials on the coarse plan, on one core. Start it once for each core.

Usage: python results/coarse/trials.py BRATS_FOLDER WORK_FOLDER [TRIAL:SEED...]

Each finished run appends its scores to WORK_FOLDER/cases.csv, and is skipped from then on.
"""

import multiprocessing
import os
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

import pandas as pd
import torch
from filelock import FileLock, Timeout
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_mmmsca.brats.labels import Mask
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.network.gaf import GAF
from nnunet_mmmsca.scoring.pairs import Pair, score_pair
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.prepare import open_study, preprocess_once
from nnunet_mmmsca.training import trainers
from nnunet_mmmsca.training.engine.layers import use_faster_layers
from nnunet_mmmsca.training.engine.optimizers import warmup_poly_lr

COARSE = {
    "inherits_from": "3d_fullres_small",
    "spacing": [3, 3, 3],
    "patch_size": [24] * 3,
    "data_identifier": "coarse",
}
EPOCHS = 18
MEASURES = ["dice", "precision", "sensitivity", "hd95"]


class TunedSGD(trainers.MMSCATrainer):
    """SGD with momentum 0.9 and Muon's warm-up."""

    def train_step(self, batch):
        rate = warmup_poly_lr(self.initial_lr, step=self._steps, steps=EPOCHS * self.num_iterations_per_epoch)
        self.optimizer.param_groups[0].update(lr=rate, momentum=0.9)
        return super().train_step(batch)


class GateTowardsDecoder(trainers.MMSCATrainer):
    bias = 2.0

    @classmethod
    def build_network(cls, spec):
        network = super().build_network(spec)
        for gate in (module for module in network.modules() if isinstance(module, GAF)):
            torch.nn.init.constant_(gate.from_decoder.bias, cls.bias)
        return network


class GateTowardsEncoder(GateTowardsDecoder):
    bias = -2.0


class BottleneckMSCA(trainers.MMSCATrainer):
    @classmethod
    def build_network(cls, spec):
        network = super().build_network(spec)
        for level in range(len(network.encoder.contexts) - 1):
            network.encoder.contexts[level] = torch.nn.Identity()
        return network


MUON, WIDE = {"optimizer": "muon"}, {"optimizer": "muon", "patch_size": [40] * 3}
TRIALS = {  # The trainer, its steps, and its settings.
    "StockTrainer": (trainers.StockTrainer, 1800, {"num_val_iterations_per_epoch": 5}),
    "none": (trainers.FastUNetTrainer, 450, MUON),
    "stems": (trainers.MMSCATrainer_noMSCA_noGAF, 450, MUON),
    "stems_GAF": (trainers.MMSCATrainer_noMSCA, 450, MUON),
    "stems_MSCA": (trainers.MMSCATrainer_noGAF, 450, MUON),
    "gate_to_decoder": (GateTowardsDecoder, 450, MUON),
    "gate_to_encoder": (GateTowardsEncoder, 450, MUON),
    "bottleneck_MSCA": (BottleneckMSCA, 450, MUON),
    "wide_stems": (trainers.MMSCATrainer_noMSCA_noGAF, 450, WIDE),
    "wide_all": (trainers.MMSCATrainer, 450, WIDE),
}
for steps in (450, 1800, 7200):
    TRIALS[f"muon_{steps}"] = (trainers.MMSCATrainer, steps, MUON)
    TRIALS[f"sgd_{steps}"] = (trainers.MMSCATrainer, steps, {})
    TRIALS |= {f"sgd_lr{rate}_{steps}": (TunedSGD, steps, {"initial_lr": rate}) for rate in (0.1, 0.3)}


def train(experiment, trial, seed, fold):
    kind, steps, settings = TRIALS[trial]
    name, plans = f"{trial}_seed{seed}", experiment.plans.plans | {"continue_training": False}
    schedule = {"num_epochs": EPOCHS, "num_iterations_per_epoch": steps // EPOCHS, "num_val_iterations_per_epoch": 1}
    plans["configurations"][name] = {"inherits_from": "coarse", "seed": seed} | schedule | settings
    trainer = kind(plans, name, fold, experiment.dataset, torch.device("cpu"))
    trainer.disable_checkpointing = True
    trainer.logger.plot_progress_png = lambda _: None
    trainer.run_training()
    return trainer


def validate(trainer, *, mirror):
    """Segment the fold's cases with nnU-Net's sliding window in float32, and return their scores."""
    trainer.set_deep_supervision_enabled(False)
    use_faster_layers(trainer.network, trainer.device)
    trainer.network.register_forward_pre_hook(lambda _, x: x[0].contiguous(memory_format=torch.channels_last_3d))
    planned, plans, dataset = trainer.configuration_manager, trainer.plans_manager, trainer.dataset_json
    predictor = nnUNetPredictor(use_mirroring=mirror, device=trainer.device, allow_tqdm=False)
    predictor.manual_initialization(trainer.network, plans, planned, None, dataset, "", (0, 1, 2))
    cases, rows = trainer.get_tr_and_val_datasets()[1], []
    for case in cases.identifiers:
        image, *_, properties = cases.load_case(case)
        logits = predictor.predict_sliding_window_return_logits(torch.from_numpy(image[:]))
        mask = Path(trainer.output_folder, case)
        export_prediction_from_logits(logits, properties, planned, plans, dataset, str(mask), num_threads_torch=1)
        reference = Path(trainer.preprocessed_dataset_folder_base, "gt_segmentations", f"{case}.nii.gz")
        predicted = Mask(mask.with_name(reference.name), LabelScheme.of_predictions(dataset))
        scores = score_pair(Pair(case, Mask(reference, LabelScheme.of_dataset(dataset)), predicted))
        rows += [row | {"case": case} for row in scores.rows]
    return pd.DataFrame(rows).query("region in ('WT', 'TC', 'ET')")


def run(experiment, work, trial, seed, fold):
    name = work / "logs" / f"{trial}_{seed}_{fold}"
    with (
        suppress(Timeout),
        FileLock(f"{name}.lock", timeout=0),
        Path(f"{name}.log").open("a") as log,
        redirect_stdout(log),
    ):
        if not (done := Path(f"{name}.done")).exists():
            scores = validate(train(experiment, trial, seed, fold), mirror=trial == "StockTrainer")
            scores = scores.assign(model=trial, fold=fold, seed=seed)
            with FileLock(work / "cases.lock"), (work / "cases.csv").open("a") as file:
                columns = ["model", "fold", "seed", "case", "region", *MEASURES]
                scores[columns].to_csv(file, header=not file.tell(), index=False, float_format="%.4g")
            done.touch()


def main(source, work, *queue):
    os.environ |= {"nnUNet_n_proc_DA": "0", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)
    work = Path(work).absolute()
    with FileLock(f"{work}.lock"), open_study([Path(source)], work, StudyOptions(preset="small")) as study:
        experiment = study.experiment._with("coarse", COARSE)
        preprocess_once(study.workspace, experiment)
    with study.workspace.nnunet_environment():
        for trial, seed in (entry.split(":") for entry in queue):
            for fold in range(5):
                arguments = (experiment, work, trial, int(seed), fold)
                (process := multiprocessing.get_context("fork").Process(target=run, args=arguments)).start()
                process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
