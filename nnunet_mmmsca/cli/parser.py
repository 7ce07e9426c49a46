"""The flags of each command. A flag that nnU-Net also has keeps its spelling."""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from nnunet_mmmsca import __version__
from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.brats.options import SimilarNames
from nnunet_mmmsca.cli import commands
from nnunet_mmmsca.nnunet.config import OPTIMIZERS, PRESETS
from nnunet_mmmsca.nnunet.folders import FINAL_CHECKPOINT
from nnunet_mmmsca.study.cluster import Cluster
from nnunet_mmmsca.study.options import DEVICES, StudyOptions

_REFERENCE = "the masks, if moved: labelsTr, gt_segmentations or the download"
_RULE = "score by this year's or edition's rule (default: the data's own)"
_EXAMPLES = {
    "study": "MICCAI_BraTS2020_TrainingData -o study -tr StockTrainer MMSCATrainer_fast",
    "status": "study",
    "convert": "MICCAI_BraTS2020_TrainingData.zip -d 1",
    "configure": "-d 1 --epochs 100 --optimizer muon",
    "pretrain": "unlabelled_scans -d 1 -o pretrained.pth",
    "adapt": "five_cases -m MODEL_DIR -o adapted",
    "predict": "MICCAI_BraTS2020_ValidationData -m MODEL_DIR -o masks --overlay",
    "postprocess": "MODEL_DIR",
    "export": "MODEL_DIR -o model.zip",
    "evaluate": "labelled_cases masks -o scores.csv",
    "compare": "BASELINE_DIR MODEL_DIR -o report",
    "bench": "train --preset small",
    "doctor": "-tr my_trainers.py:MyTrainer",
}
_SOURCES = "BraTS folders, .zip or .tar files, or CSV files of paths, which are pooled"


AddArgument = Callable[..., object]


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="mmsca", description="MM-MSCA-AF and nnU-Net, head to head on BraTS.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for run, add_flags, summary in (
        (commands.study, _study, "Train and compare models by cross-validation. A rerun continues."),
        (commands.status, _status, "Show how far each run of a study is, and why any failed."),
        (commands.convert, _convert, "Write BraTS folders as an nnU-Net dataset in $nnUNet_raw."),
        (commands.configure, _configure, "Write settings into the plans, and print the -c for nnUNetv2_train."),
        (commands.pretrain, _pretrain, "Pre-train a network on scans without labels, for -pretrained_weights."),
        (commands.adapt, _adapt, "Fine-tune a trained model on a few labelled cases from a new site."),
        (commands.predict, _predict, "Segment scans with our models or nnU-Net's, and write the masks."),
        (
            commands.postprocess,
            _postprocess,
            "Learn post-processing from cross-validation, and store it in the models.",
        ),
        (commands.export, _export, "Pack a model into a zip file to share, without case names or paths."),
        (commands.evaluate, _evaluate, "Score predicted masks as the official BraTS scorer does."),
        (commands.compare, _compare, "Report the cross-validation of nnU-Net results folders."),
        (commands.bench, _bench, "Benchmark against nnU-Net on this machine."),
        (commands.doctor, _doctor, "Check that nnU-Net finds our trainers, and say what is wrong."),
    ):
        example = f"Example: mmsca {run.__name__} {_EXAMPLES[run.__name__]}"
        command = subparsers.add_parser(
            run.__name__, help=summary, description=summary, epilog=example, allow_abbrev=False
        )
        command.set_defaults(run=run)
        add_flags(command)
    return parser


def _study(parser: ArgumentParser) -> None:
    default, add = StudyOptions(), parser.add_argument_group("data").add_argument
    add("sources", nargs="*", type=Path, metavar="SRC", help=_SOURCES)
    add("-d", dest="dataset_id", type=int, metavar="ID", help="in place of SRC: any dataset in nnU-Net's own folders")
    add("--demo", action="store_true", help="in place of SRC: generated phantoms, with the tiny preset")
    add("-o", dest="output", type=Path, required=True, metavar="DIR", help="the study's folder")

    add = parser.add_argument_group("models and schedule").add_argument
    trainers = f"or FILE.py:NAME, ablation or rivals; the baseline first (default: {' '.join(default.trainers)})"
    add("-tr", "--trainers", nargs="+", default=default.trainers, metavar="NAME", help=trainers)
    add("-f", "--folds", nargs="+", type=int, metavar="N", help="default: all")
    add("--seeds", nargs="+", type=int, default=(), metavar="N", help="repeat every run with each seed")
    add("--preset", choices=PRESETS, help="shrink patch, width and schedule equally for every model")
    add("--epochs", type=int, metavar="N", help="default: the preset's, or nnU-Net's 1000")
    add("-pl", dest="planner", default=default.planner, help="such as nnUNetPlannerResEncM (default: %(default)s)")
    add("-p", dest="plans", metavar="NAME", help="with -d: the plans (default: the planner's, made if missing)")
    add("-c", dest="configuration", default=default.configuration, help="such as 2d (default: %(default)s)")
    add("-device", choices=DEVICES, help="default: cuda if there is a GPU, else cpu")

    add = parser.add_argument_group(
        "optimiser", "Several values make a grid search. StockTrainer keeps its own."
    ).add_argument
    add("--optimizer", dest="optimizers", nargs="+", choices=OPTIMIZERS, default=())
    add("--lr", dest="rates", nargs="+", type=float, default=(), metavar="RATE", help="the initial learning rate")
    add("--batch", dest="batches", nargs="+", type=int, default=(), metavar="N", help="patches per update")
    add("--grid", action="store_true", help="the paper's 3 optimisers, 3 rates and 3 batches, where none are given")

    add = parser.add_argument_group("further experiments").add_argument
    add("--test", nargs="+", type=Path, default=(), metavar="SRC", help="also score each fold ensemble on these")
    for flag, dest in (("edition", "test_editions"), ("label-map", "test_label_maps")):
        add(f"--test-{flag}", dest=dest, action="append", default=[], metavar="VALUE", help=f"--{flag}, for --test")
    add("--subsets", action="store_true", help="also score each model with all 15 subsets of the sequences")
    shares = "train on these shares of each fold's patients, such as 0.1 0.25 1"
    add("--label-fraction", dest="label_fractions", nargs="+", type=float, default=(), metavar="SHARE", help=shares)
    add("--pretrain", action="store_true", help="also train each model after pre-training on its fold's training scans")
    add("--ensemble", action="store_true", help="add a row for the models' ensemble")

    add = parser.add_argument_group("report").add_argument
    add("--names", nargs="+", default=(), metavar="NAME", help="what the report calls each trainer")
    add("--rule", metavar="NAME", help=_RULE)
    _conversion(parser.add_argument_group("conversion of SRC").add_argument)

    add = parser.add_argument_group("on a cluster").add_argument
    add("--slurm", action="store_true", help="submit a job for each run and one for the report, and return")
    add("--partition", metavar="NAME")
    add("--time", metavar="LIMIT", help=f"per job, which then requeues and resumes (default: {Cluster().time})")
    add("--account", metavar="NAME")
    others = "other options for sbatch (default: gres=gpu:1 cpus-per-task=12 mem=48G)"
    add("--sbatch", nargs="+", action="extend", metavar="KEY=VALUE", help=others)


def _status(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a study's folder")


def _doctor(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-tr", dest="trainer", metavar="NAME", help="also try this trainer, or FILE.py:NAME, on phantoms"
    )


def _convert(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", type=Path, metavar="SRC", help=_SOURCES)
    add("-d", dest="dataset_id", type=int, required=True, metavar="ID", help="an unused dataset ID, 1 to 999")
    add("--name", default="BraTS", help="the dataset is DatasetID_NAME (default: %(default)s)")
    _conversion(add)


def _conversion(add: AddArgument) -> None:
    add(
        "--labels",
        choices=("regions", "classes"),
        default="regions",
        help="overlapping WT, TC and ET as in nnU-Net (default), or the paper's softmax classes",
    )
    _labels(add)
    add("--skip-bad", action="store_true", help="leave bad cases out, in place of writing nothing")
    add("--allow-missing", action="store_true", help="keep cases that lack a sequence, with zeros in its place")
    add(
        "--splits",
        type=lambda value: value if value == "paper" else Path(value),
        metavar="FILE|paper",
        help="your own splits_final.json, or the paper's 70/20/10 split (default: 5 folds of patients)",
    )
    add("--test-fraction", type=float, default=0, metavar="SHARE", help="hold these patients out in imagesTs")
    add("--allow-leaks", action="store_true", help="keep --splits that have a patient on both sides of a fold")
    add(
        "--similar-names",
        choices=get_args(SimilarNames),
        help="whether cases such as P1_a and P1_b are one patient's, if nothing else tells",
    )
    _unprepared(add)


def _unprepared(add: AddArgument) -> None:
    summary = "use scans that seem to have their skull or misaligned sequences, in place of refusing them"
    add("--allow-unprepared", action="store_true", help=summary)


def _labels(add: AddArgument) -> None:
    usage = "; once for all sources, or once for each with auto where none is needed"
    for flag, dest, metavar, summary in (
        ("--edition", "editions", "NAME", "such as 2021, 2023-MEN or 2024, if the names do not tell"),
        ("--label-map", "label_maps", "MAP", "such as 1=necrosis,2=oedema,4=enhancing"),
    ):
        add(flag, dest=dest, action="append", default=[], metavar=metavar, help=summary + usage)


def _configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-d", dest="dataset_id", type=int, required=True, metavar="ID", help="a planned dataset")
    add("-p", dest="plans", default="nnUNetPlans", help="default: %(default)s")
    add("-c", dest="configuration", default="3d_fullres", help="the one to inherit from (default: %(default)s)")
    add("--preset", choices=PRESETS, help="shrink patch, width and schedule")
    add("--epochs", type=int, metavar="N")
    add("--seed", type=int, metavar="N")
    add("--label-fraction", type=float, default=1, metavar="SHARE", help="train on this share of a fold's patients")
    add("--optimizer", choices=OPTIMIZERS)
    add("--lr", dest="initial_lr", type=float, metavar="RATE")
    add("--batch", dest="patches_per_update", type=int, metavar="N", help="patches per update, by accumulation")
    add("--set-aside", type=float, metavar="SHARE", help="validate each epoch on this share of the training patients")
    add("--patience", type=int, metavar="N", help="stop after N epochs without a gain on the set-aside patients")


def _pretrain(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", type=Path, metavar="SRC", help=f"{_SOURCES}; masks are not read")
    add("-d", dest="dataset_id", type=int, required=True, metavar="ID", help="the planned dataset to be trained on")
    add("-o", dest="output", type=Path, required=True, metavar="FILE.pth")
    add("-p", dest="plans", default="nnUNetPlans", help="default: %(default)s")
    add("-c", dest="configuration", default="3d_fullres", help="default: %(default)s")
    add(
        "-tr", dest="trainer", default="MMSCATrainer", metavar="NAME", help="selects the network (default: %(default)s)"
    )
    add(
        "-f",
        dest="fold",
        type=int,
        metavar="N",
        help="also use this fold's training patients; the weights are then for that fold only",
    )
    add("--epochs", type=int, metavar="N", help="default: half of the configuration's")
    _unprepared(add)
    add("-device", choices=DEVICES, help="default: cuda if there is a GPU, else cpu")


def _adapt(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", type=Path, metavar="SRC", help=_SOURCES)
    add("-m", dest="model", type=Path, required=True, metavar="MODEL_DIR", help="Trainer__plans__configuration")
    add("-o", dest="output", type=Path, required=True, metavar="DIR", help="the new model, for mmsca predict -m")
    add("-f", "--folds", nargs="+", metavar="N", help="each is adapted by itself (default: every finished fold)")
    add("--epochs", type=int, metavar="N", help="default: a third of the model's, and at most 20")
    _unprepared(add)
    add("-device", choices=DEVICES, help="default: cuda if there is a GPU, else cpu")
    _labels(add)


def _predict(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="*", type=Path, metavar="SRC", help="a case's folder, a folder of cases, an archive or a CSV")
    for channel in CHANNELS:
        add(f"--{channel.lower()}", type=Path, metavar="FILE", help="in place of SRC; a robust model needs only one")
    add(
        "-m",
        dest="models",
        nargs="+",
        action="extend",
        type=Path,
        required=True,
        metavar="MODEL_DIR",
        help="nnU-Net's Trainer__plans__configuration folder or its .zip; several are ensembled",
    )
    add("-f", "--folds", nargs="+", metavar="N", help="numbers, or all for fold_all (default: every finished fold)")
    add("-device", choices=DEVICES, help="default: cuda if there is a GPU, else cpu")
    add("--disable_tta", dest="mirror", action="store_false", help="no mirroring: at most one pass for each fold")
    add("--name", metavar="CASE", help="the name of that one case (default: from the name of its first file)")
    add("-o", dest="output", type=Path, required=True, metavar="DIR", help="gets CASE.nii.gz and volumes.csv")
    add("-chk", dest="checkpoint", default=FINAL_CHECKPOINT, metavar="NAME", help="default: %(default)s")
    add("--edition", metavar="NAME", help="whose labels to write, such as 2021 (default: the input's, or else 2023)")
    add("--exhaustive", action="store_true", help="every fold and mirroring for every tile, as in nnU-Net")
    add("--passes", type=int, metavar="N", help="for each tile (default: 8); 2 is 4 times as fast, and less accurate")
    add("--submission", type=Path, metavar="FILE.zip", help="also zip the masks for the challenge's validator")
    add("--tiles", action="store_true", help="nnU-Net's own sliding window and precision: slower, and exhaustive")
    add("--no-postprocessing", dest="postprocess", action="store_false", help="ignore the models' thresholds")
    _unprepared(add)
    for flag, extra, summary in (
        ("--save_probabilities", "probabilities", "the probabilities of WT, TC and ET"),
        ("--disagreement", "disagreement", "the percentage of folds that differ from the ensemble"),
        ("--overlay", "overlays", "an image of the mask on the scan"),
    ):
        add(flag, dest="extras", action="append_const", const=extra, default=[], help=f"{summary}, in DIR/{extra}")


def _postprocess(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL_DIR", help="Trainer__plans__configuration, with its validation")
    add("--rule", metavar="NAME", help=_RULE)
    add("--reference", type=Path, metavar="DIR", help=_REFERENCE)


def _export(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL_DIR", help="Trainer__plans__configuration")
    add("-o", dest="output", type=Path, required=True, metavar="FILE.zip")
    add("-f", "--folds", nargs="+", metavar="N", help="default: every finished fold")
    add("-chk", dest="checkpoint", default=FINAL_CHECKPOINT, metavar="NAME", help="default: %(default)s")
    add("--onnx", action="store_true", help="add an ONNX graph with the normalisation and the labels inside")


def _evaluate(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", type=Path, metavar="REFERENCE", help="a BraTS download, a folder of masks, or one mask")
    add("prediction", type=Path, metavar="PREDICTION", help="a folder of masks, or one mask")
    add("-o", dest="output", type=Path, required=True, metavar="FILE.csv", help="one row per case and region")
    for side in ("reference", "prediction"):
        add(f"--{side}-labels", metavar="SCHEME", help="an edition, nnunet, a label map or a dataset.json")
    add("--rule", metavar="NAME", help=_RULE)
    add("--chill", action="store_true", help="score only the cases that have a prediction, such as one fold's")


def _compare(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL_DIR", help="Trainer__plans__configuration; baseline first")
    add("-o", dest="output", type=Path, required=True, metavar="DIR", help="where the report goes")
    add("-f", "--folds", nargs="+", type=int, metavar="N", help="default: the folds that every model has finished")
    add("--reference", type=Path, metavar="DIR", help=_REFERENCE)
    add("--rule", metavar="NAME", help=_RULE)
    add("--names", nargs="+", default=(), metavar="NAME", help="what the report calls each model")
    add("--seeds", action="store_true", help="folders that differ only in a final _seedN are one model's repetitions")
    add(
        "--allow-different-datasets",
        action="store_true",
        help="compare models of classes with models of regions, or models with different training cases",
    )


def _bench(parser: ArgumentParser) -> None:
    subjects = parser.add_subparsers(title="what to time", dest="subject", required=True, metavar="WHAT")
    summary = "Time a trainer against nnUNetTrainer at its best worker count, loading included."
    add = subjects.add_parser("train", help=summary, description=summary).add_argument
    add("-d", dest="dataset_id", type=int, metavar="ID", help="a preprocessed dataset (default: full-size phantoms)")
    add("-p", dest="plans", default="nnUNetPlans", help="with -d (default: %(default)s)")
    add("-c", dest="configuration", default="3d_fullres", help="default: %(default)s")
    add("--preset", choices=PRESETS, help="shrink the plan of the phantoms, as in a study")
    add("-tr", "--trainers", nargs="+", default=["MMSCATrainer"], metavar="NAME", help="default: MMSCATrainer")
    add("-device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU, else cpu")
    add("--seconds", type=float, default=15, help="the length of each timing (default: %(default)s)")

    summary = "Time mmsca predict against nnUNetv2_predict: the complete commands, from files to files."
    add = subjects.add_parser("predict", help=summary, description=summary).add_argument
    add("source", nargs="?", type=Path, metavar="SRC", help="default: generated scans of BraTS size")
    add("-m", dest="model", type=Path, metavar="MODEL_DIR", help="default: an untrained one of full size")
    add("-tr", dest="trainer", default="MMSCATrainer", metavar="NAME", help="without -m (default: %(default)s)")
    add("-f", "--folds", nargs="+", default=["0"], metavar="N", help="default: 0")
    add(
        "--extrapolate",
        action="store_true",
        help="time nnU-Net on one fold, with mirroring and without, and extrapolate",
    )
    add("--preset", choices=PRESETS, help="without -m: shrink the plan, as in a study")
    add("--cases", type=int, default=0, metavar="N", help="also time this many cases after the first")
    add("--disable_tta", dest="mirror", action="store_false", help="no mirroring")
    add("-device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU, else cpu")

    summary = "The Dice of mmsca predict against that of nnU-Net's sliding window, on a model's validation cases."
    add = subjects.add_parser("accuracy", help=summary, description=summary).add_argument
    add("models", nargs="+", type=Path, metavar="MODEL_DIR", help="cross-validated, with its dataset in nnUNet_raw")
    add("--test", type=Path, metavar="SRC", help="compare the ensembles of all folds, on these labelled cases")
    add("-f", "--folds", nargs="+", type=int, metavar="N", help="default: every finished fold")
    add("-device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU, else cpu")

    summary = "The Dice of mmsca adapt against the unadapted model and one that is trained on the few cases alone."
    add = subjects.add_parser("adapt", help=summary, description=summary).add_argument
    add("source", type=Path, metavar="SRC", help="labelled cases of the new site")
    add("-m", dest="model", type=Path, required=True, metavar="MODEL_DIR", help="with its dataset in nnUNet_raw")
    add("-f", "--folds", nargs="+", metavar="N", help="default: every finished fold")
    add("--patients", type=int, default=5, metavar="N", help="to adapt on; the rest are scored (default: %(default)s)")
    add("--draws", type=int, default=1, metavar="N", help="repeat with other patients (default: %(default)s)")
    add("-device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU, else cpu")

    summary = "Parameters, FLOPs, memory and time per scan, for each trainer's network on one plan."
    add = subjects.add_parser("models", help=summary, description=summary).add_argument
    add("-tr", "--trainers", nargs="+", default=["rivals"], metavar="NAME", help="default: the set rivals")
    add("--preset", choices=PRESETS, help="shrink the plan, as in a study")
    add("--disable_tta", dest="mirror", action="store_false", help="no mirroring")
    add("-device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU, else cpu")

    summary = "Time mmsca evaluate against the surface-distance package on whole volumes."
    add = subjects.add_parser("evaluate", help=summary, description=summary).add_argument
    add("reference", nargs="?", type=Path, metavar="REFERENCE", help="default: generated masks of BraTS size")
    add("prediction", nargs="?", type=Path, metavar="PREDICTION")
