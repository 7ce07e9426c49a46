"""The flags of each command. A flag that nnU-Net also has keeps its spelling."""

from argparse import ArgumentParser
from pathlib import Path

from nnunet_mmmsca.cli import commands
from nnunet_mmmsca.study.options import DEVICES, StudyOptions
from nnunet_mmmsca.study.presets import PRESETS


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="mmsca", description="MM-MSCA-AF and nnU-Net, head to head on BraTS.")
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for run, add_flags, summary in (
        (commands.study, _study, "From downloaded BraTS folders to a cross-validated report. A rerun continues."),
        (commands.convert, _convert, "Write BraTS folders as an nnU-Net dataset in $nnUNet_raw."),
        (commands.evaluate, _evaluate, "Score predicted masks as the official BraTS scorer does."),
        (commands.compare, _compare, "Report the cross-validation of nnU-Net results folders."),
        (commands.bench, _bench, "Time us beside the peer on this machine."),
        (commands.doctor, None, "Check that nnU-Net finds our trainers, and say what is wrong."),
    ):
        command = subparsers.add_parser(run.__name__, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run)
        if add_flags:
            add_flags(command)
    return parser


def _study(parser: ArgumentParser) -> None:
    default, add = StudyOptions(), parser.add_argument
    add("sources", nargs="*", type=Path, metavar="SRC", help="BraTS folders, which are pooled")
    add("-o", dest="output", type=Path, required=True, metavar="DIR", help="where the study keeps everything")
    add("--demo", action="store_true", help="generate phantoms in place of SRC; the preset defaults to tiny")
    add("--preset", choices=PRESETS, help="shrink patch, width and schedule equally for every model")
    add("--epochs", type=int, metavar="N", help="default: the preset's, or nnU-Net's 1000")
    add(
        "-tr",
        "--trainers",
        nargs="+",
        default=default.trainers,
        metavar="NAME",
        help=f"the first is the baseline (default: {' '.join(default.trainers)})",
    )
    add("-f", "--folds", nargs="+", type=int, default=default.folds, metavar="N", help="default: 0 1 2 3 4")
    add("-pl", dest="planner", default=default.planner, help="such as nnUNetPlannerResEncM (default: %(default)s)")
    add("-c", dest="configuration", default=default.configuration, help="such as 2d (default: %(default)s)")
    add("-device", choices=DEVICES, help="default: cuda if there is a GPU, else cpu")
    add("--ensemble", action="store_true", help="add a row for the models' ensemble")
    _labels(parser)


def _convert(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", type=Path, metavar="SRC", help="BraTS folders, which are pooled")
    add("-d", dest="dataset_id", type=int, required=True, metavar="ID", help="an unused dataset ID, 1 to 999")
    add("--name", default="BraTS", help="the dataset is DatasetID_NAME (default: %(default)s)")
    _labels(parser)


def _labels(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--labels",
        choices=("regions", "classes"),
        default="regions",
        help="overlapping WT, TC and ET as in nnU-Net (default), or the paper's softmax classes",
    )


def _evaluate(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", type=Path, metavar="REFERENCE", help="a BraTS download, a folder of masks, or one mask")
    add("prediction", type=Path, metavar="PREDICTION", help="a folder of masks, or one mask")
    add("-o", dest="output", type=Path, required=True, metavar="FILE.csv", help="one row per case and region")
    for side in ("reference", "prediction"):
        add(f"--{side}-labels", metavar="SCHEME", help="a BraTS year, nnunet, or a dataset.json (default: found out)")
    add("--chill", action="store_true", help="score only the cases that have a prediction, such as one fold's")


def _compare(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL_DIR", help="Trainer__plans__configuration; baseline first")
    add("-o", dest="output", type=Path, required=True, metavar="DIR", help="where the report goes")
    add("-f", "--folds", nargs="+", type=int, metavar="N", help="default: the folds that every model has finished")
    add("--reference", type=Path, metavar="DIR", help="the masks, if moved: labelsTr, gt_segmentations or the download")


def _bench(parser: ArgumentParser) -> None:
    subjects = parser.add_subparsers(title="what to time", dest="subject", required=True, metavar="WHAT")
    summary = "A trainer beside nnUNetTrainer at its best worker count, loading included."
    add = subjects.add_parser("train", help=summary, description=summary).add_argument
    add("-d", dest="dataset_id", type=int, metavar="ID", help="a preprocessed dataset (default: full-size phantoms)")
    add("-p", dest="plans", default="nnUNetPlans", help="with -d (default: %(default)s)")
    add("-c", dest="configuration", default="3d_fullres", help="default: %(default)s")
    add("--preset", choices=PRESETS, help="shrink the plan of the phantoms, as in a study")
    add("-tr", "--trainers", nargs="+", default=["MMSCATrainer"], metavar="NAME", help="default: MMSCATrainer")
    add("-device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU, else cpu")
    add("--seconds", type=float, default=15, help="the length of each timing (default: %(default)s)")

    summary = "mmsca evaluate beside the surface-distance package on whole volumes."
    add = subjects.add_parser("evaluate", help=summary, description=summary).add_argument
    add("reference", nargs="?", type=Path, metavar="REFERENCE", help="default: generated masks of BraTS size")
    add("prediction", nargs="?", type=Path, metavar="PREDICTION")
