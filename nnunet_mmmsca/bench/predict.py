"""`mmsca bench predict` and `mmsca bench models`: the time from files to a mask."""

import itertools
import logging
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from nnunet_mmmsca.bench.phantoms import plan_on_phantoms, write_untrained
from nnunet_mmmsca.brats.cases import Case
from nnunet_mmmsca.brats.scans import read_scan
from nnunet_mmmsca.brats.sources import open_sources
from nnunet_mmmsca.brats.volumes import Volume, compress
from nnunet_mmmsca.discovery import untuned_environment
from nnunet_mmmsca.errors import MMSCAError, raise_if_any
from nnunet_mmmsca.inference.model import TrainedModel
from nnunet_mmmsca.inference.segmenter import Segmenter
from nnunet_mmmsca.nnunet.folders import NNUNET_FOLDERS, ModelFolder
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.workspace import DATASET_ID, Workspace
from nnunet_mmmsca.training.devices import choose_device, describe_device
from nnunet_mmmsca.training.lookup import find_trainer, network_size, training_bytes
from nnunet_mmmsca.training.names import expand_sets
from nnunet_mmmsca.utils.machine import describe_machine
from nnunet_mmmsca.utils.tables import format_shape, markdown_table

log = logging.getLogger(__name__)

BASELINE, OURS = "nnUNetv2_predict", "mmsca predict"


@dataclass(frozen=True)
class _Cost:
    seconds: float
    peak_bytes: int


def bench_predict(
    *,
    source: Path | None = None,
    model: Path | None = None,
    trainer: str = "MMSCATrainer",
    folds: Sequence[str] = ("0",),
    cases: int = 0,
    mirror: bool = True,
    extrapolate: bool = False,
    preset: str | None = None,
    device: str | None = None,
) -> str:
    """Time both commands on one case and, with `cases`, on that many more. Return the result as Markdown."""
    if cases < 0:
        raise MMSCAError(f"--cases is at least 0, not {cases}.")
    if extrapolate and (cases or not mirror):
        raise MMSCAError("--extrapolate goes with neither --cases nor --disable_tta.")
    device = choose_device(device)
    with tempfile.TemporaryDirectory(prefix="mmsca-bench-") as folder:
        scratch = Workspace(Path(folder))
        if source is None or model is None:
            with scratch.locked():
                experiment = plan_on_phantoms(scratch, StudyOptions(preset=preset))
        used = model or write_untrained(scratch, experiment, trainer, folds)
        segmenter = Segmenter(used, folds=folds, device="cpu", tiles=True)  # Refuses models nnU-Net must not load.
        counts, loaded = sorted({1, 1 + cases}), segmenter.models[0]
        shape = _write_inputs(segmenter, source or scratch.root / "phantoms", scratch.root, counts)
        if extrapolate:
            header = f"{used.name}: patch {format_shape(loaded.configuration.patch_size)}, scan {format_shape(shape)}."
            machine = f"{describe_device(device)}; {describe_machine('torch', 'nnunetv2')}."
            return "\n".join([header, machine, "", _extrapolated(scratch, loaded, device)])
        commands = _commands(scratch, used, folds, device, mirror=mirror)
        costs = {name: [_time(name, command, scratch, count) for count in counts] for name, command in commands.items()}
        agreement = _agreement(
            scratch.root / f"{BASELINE} {counts[-1]}", scratch.root / f"{OURS} {counts[-1]}", segmenter
        )
    return "\n".join(
        [
            f"{used.name}, {'given' if model else 'untrained'}: patch {format_shape(loaded.configuration.patch_size)}, "
            f"{len(loaded.networks)} folds, {'with' if mirror else 'no'} mirroring. "
            f"{'Given' if source else 'Generated'} scans of {format_shape(shape)}.",
            f"{describe_device(device)}; {describe_machine('torch', 'nnunetv2')}.",
            "",
            _table(costs[BASELINE], costs[OURS], cases),
            # An untrained network's labels are noise, which any shift of its input changes.
            *([f"\n{agreement:.1%} of the voxels that either command labels get the same label."] if model else []),
        ]
    )


def _extrapolated(scratch: Workspace, model: TrainedModel, device: str) -> str:
    """Tabulate one fold and all. nnU-Net's time for each further fold is that of one fold's passes."""
    folds, passes = list(map(str, model.folds)), 2 ** len(model.mirror_axes)

    def cost(name: str, count: int, *flags: str, mirror: bool = True) -> _Cost:
        command = _commands(scratch, model.folder.path, folds[:count], device, mirror=mirror)[name]
        return _time(f"{name} {count} {mirror}{len(flags)}", [*command, *flags], scratch, 1)

    mirrored, plain = cost(BASELINE, 1).seconds, cost(BASELINE, 1, mirror=False).seconds
    per_fold, rows = (mirrored - plain) * passes / max(1, passes - 1), []
    for count, flags in itertools.product(sorted({1, len(folds)}), ((), ("--passes", "2"))):
        theirs, ours = mirrored + (count - 1) * per_fold, cost(OURS, count, *flags)
        figures = (
            f"{theirs:,.1f}",
            f"{ours.seconds:,.1f}",
            f"{theirs / ours.seconds:.1f}×",
            f"{ours.peak_bytes / 2**30:.1f}",
        )
        rows.append([f"{count}, extrapolated" if count > 1 else "1", " ".join(flags), *figures])
    table = markdown_table(["Folds", "Flags", f"{BASELINE} (s)", f"{OURS} (s)", "Ratio", "Our peak memory (GiB)"], rows)
    return f"{table}\n\nWithout mirroring, {BASELINE} took {plain:.1f} s for one fold."


def _write_inputs(segmenter: Segmenter, source: Path, root: Path, counts: Sequence[int]) -> tuple[int, ...]:
    """Write both commands' inputs with nnU-Net's file names, repeating cases if needed. Return the last one's shape."""
    with open_sources([source], output=root / "unpacked") as sources:
        found = segmenter.find(sources)
        raise_if_any(list(found.problems.values()))
        for number, case in zip(range(max(counts)), itertools.cycle(found.cases), strict=False):
            if len(scan := read_scan(case)) < len(segmenter.channels):
                raise MMSCAError(f"{case.name} lacks a sequence, and {BASELINE} needs a file for each.")
            for count, (channel, volume) in itertools.product(counts, enumerate(scan.values())):
                if number < count:
                    (folder := root / f"scans {count}").mkdir(exist_ok=True)
                    (folder / f"scan{number}_{channel:04d}.nii.gz").write_bytes(
                        compress(volume.image_of(volume.voxels, in_mm=True))
                    )
    return volume.voxels.shape


def _commands(
    scratch: Workspace, model: Path, folds: Sequence[str], device: str, *, mirror: bool
) -> dict[str, list[str]]:
    """Return both commands. The model is linked into `nnUNet_results`, the only place where nnU-Net looks for it."""
    linked = ModelFolder.named(scratch.results, "Trainer", "Plans", "Configuration").path
    linked.parent.mkdir(parents=True, exist_ok=True)
    if not linked.exists():
        linked.symlink_to(model.absolute(), target_is_directory=True)
    shared = ["-f", *folds, "-device", device, *([] if mirror else ["--disable_tta"])]
    return {
        OURS: ["mmsca", "predict", "-m", str(linked), *shared, "--no-postprocessing"],
        BASELINE: [
            BASELINE,
            "-d",
            str(DATASET_ID),
            "-tr",
            "Trainer",
            "-p",
            "Plans",
            "-c",
            "Configuration",
            *shared,
            "-i",
        ],
    }


def _time(name: str, command: list[str], scratch: Workspace, count: int) -> _Cost:
    """Measure a command's time, and the peak memory of it and its child processes, sampled four times a second."""
    log.info("Timing %s on %d cases.", name, count)
    program = shutil.which(command[0], path=sysconfig.get_path("scripts")) or command[0]
    arguments = [program, *command[1:], f"{scratch.root}/scans {count}", "-o", f"{scratch.root}/{name} {count}"]
    environment = untuned_environment() | {folder: str(scratch.root / folder) for folder in NNUNET_FOLDERS}
    with (log_file := scratch.root / "command.log").open("w") as file:
        start, peak = time.perf_counter(), 0
        with subprocess.Popen(arguments, env=environment, stdout=file, stderr=subprocess.STDOUT) as process:
            while process.poll() is None:
                with suppress(psutil.Error, subprocess.TimeoutExpired):
                    parent = psutil.Process(process.pid)
                    peak = max(peak, sum(p.memory_info().rss for p in (parent, *parent.children(recursive=True))))
                    process.wait(0.25)
        seconds = time.perf_counter() - start
    if process.returncode:
        raise MMSCAError(f"{name} failed with exit code {process.returncode}:\n{log_file.read_text()[-2000:]}")
    return _Cost(seconds, peak)


def _agreement(baseline: Path, ours: Path, segmenter: Segmenter) -> float:
    same = labelled = 0
    own = segmenter.models[0].scheme.labels
    schemes = own, segmenter.edition_for(Case("", {})).labels or own
    for path in baseline.glob("*.nii.gz"):
        one, other = (
            Volume.read(file).relabelled(labels, scheme="the model")
            for file, labels in zip((path, ours / path.name), schemes, strict=True)
        )
        same += int(np.count_nonzero((one == other) & (one != 0)))
        labelled += int(np.count_nonzero(one | other))
    return same / labelled if labelled else 1


def _table(baseline: list[_Cost], ours: list[_Cost], cases: int) -> str:
    rows = {"Whole command, one case (s)": [costs[0].seconds for costs in (baseline, ours)]}
    if cases:
        rows[f"Each of {cases} more cases (s)"] = [(c[1].seconds - c[0].seconds) / cases for c in (baseline, ours)]
    for count, *both in zip((1, 1 + cases), baseline, ours, strict=False):
        rows[f"Peak memory of the host, {count} cases (GiB)"] = [cost.peak_bytes / 2**30 for cost in both]
    cells = [
        [title, f"{nnunet:,.2f}", f"{mmsca:,.2f}", f"{nnunet / mmsca:.2f}×"] for title, (nnunet, mmsca) in rows.items()
    ]
    return markdown_table(["Measure", BASELINE, OURS, "Ratio"], cells)


def bench_models(
    *, trainers: Sequence[str] = ("rivals",), preset: str | None = None, mirror: bool = True, device: str | None = None
) -> str:
    """Count and time untrained networks on a generated scan of BraTS size, and return the result as Markdown."""
    device, names = choose_device(device), expand_sets(trainers)
    for name in names:
        find_trainer(name)
    rows, notes = [], []
    with tempfile.TemporaryDirectory(prefix="mmsca-bench-") as folder, (scratch := Workspace(Path(folder))).locked():
        experiment = plan_on_phantoms(scratch, StudyOptions(preset=preset))
        dataset, case = experiment.dataset, min((scratch.root / "phantoms").iterdir())
        for name in names:
            log.info("Timing %s.", name)
            try:
                planned = name, experiment.plans.plans, experiment.name, dataset
                (parameters, flops), memory = network_size(*planned), training_bytes(*planned)
                segmenter = Segmenter(write_untrained(scratch, experiment, name, ["0"]), device=device, mirror=mirror)
            except MMSCAError as error:
                notes.append(f"{name} is left out. {error}")
                continue
            seconds = _seconds_per_scan(segmenter, case)
            rows.append(
                [name, f"{parameters / 1e6:.1f}", f"{flops / 1e9:,.1f}", f"{memory / 2**30:.2f}", f"{seconds:.1f}"]
            )
    configuration = experiment.configuration
    return "\n".join(
        [
            f"{experiment.name}: patch {format_shape(configuration.patch_size)}, "
            f"batch {configuration.batch_size}; one fold, {'with' if mirror else 'no'} mirroring.",
            f"{describe_device(device)}; {describe_machine('torch', 'nnunetv2')}.",
            "",
            markdown_table(
                ["Trainer", "Parameters (M)", "GFLOPs a patch", "Training memory (GiB)", "Seconds a scan"], rows
            ),
            "",
            "Memory is counted, not measured: the float32 tensors that one batch keeps for its backward pass. "
            "The time is Segmenter's, from files to a mask.",
            *notes,
        ]
    )


def _seconds_per_scan(segmenter: Segmenter, case: Path) -> float:
    if segmenter.device.type != "cpu":
        segmenter(case)  # The first scan loads the GPU's kernels.
    start = time.perf_counter()
    segmenter(case)
    return time.perf_counter() - start
