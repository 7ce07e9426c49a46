"""`mmsca bench predict`: our whole command beside `nnUNetv2_predict`, from files to files."""

import itertools
import logging
import os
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
from nnunet_mmmsca.brats.scans import read_scan
from nnunet_mmmsca.brats.sources import open_sources
from nnunet_mmmsca.brats.volumes import Volume, compress
from nnunet_mmmsca.devices import choose_device
from nnunet_mmmsca.errors import MMSCAError, raise_if_any
from nnunet_mmmsca.inference.segmenter import Segmenter
from nnunet_mmmsca.machine import describe_device, describe_machine
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.workspace import DATASET, DATASET_ID, NNUNET_FOLDERS, Workspace

log = logging.getLogger(__name__)

PEER, OURS = "nnUNetv2_predict", "mmsca predict"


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
    device: str | None = None,
) -> str:
    """Time both commands on one case and, with `cases`, on that many more. Returns the result as Markdown."""
    if cases < 0:
        raise MMSCAError(f"--cases is at least 0, not {cases}.")
    device = choose_device(device)
    with tempfile.TemporaryDirectory(prefix="mmsca-bench-") as folder:
        scratch = Workspace(Path(folder))
        if source is None or model is None:
            with scratch.claimed():
                experiment = plan_on_phantoms(scratch, StudyOptions())
        used = model or write_untrained(scratch, experiment, trainer, folds)
        segmenter = Segmenter(used, folds=folds, device="cpu", tiles=True)  # Refuses what the peer must not load.
        counts, loaded = sorted({1, 1 + cases}), segmenter.models[0]
        shape = _write_inputs(segmenter, source or scratch.root / "phantoms", scratch.root, counts)
        commands = _commands(scratch, used, folds, device, mirror=mirror)
        costs = {name: [_time(name, command, scratch, count) for count in counts] for name, command in commands.items()}
        agreement = _agreement(scratch.root / f"{PEER} {counts[-1]}", scratch.root / f"{OURS} {counts[-1]}", segmenter)
    return "\n".join(
        [
            f"{used.name}, {'given' if model else 'untrained'}: patch {_sizes(loaded.configuration.patch_size)}, "
            f"{len(loaded.networks)} folds, {'with' if mirror else 'no'} mirroring. "
            f"{'Given' if source else 'Generated'} scans of {_sizes(shape)}.",
            f"{describe_device(device)}; {describe_machine('torch', 'nnunetv2')}.",
            "",
            *_table(costs[PEER], costs[OURS], cases),
            # An untrained network's labels are noise, which any shift of its input changes.
            *[f"\n{agreement:.1%} of the voxels that either command labels get the same label."] * bool(model),
        ]
    )


def _write_inputs(segmenter: Segmenter, source: Path, root: Path, counts: Sequence[int]) -> tuple[int, ...]:
    """Both commands read the same files, named as the peer needs. The cases repeat if there are too few."""
    with open_sources([source], output=root / "unpacked") as sources:
        found = segmenter.find(sources)
        raise_if_any(list(found.problems.values()))
        for number, case in zip(range(max(counts)), itertools.cycle(found.cases), strict=False):
            if len(scan := read_scan(case)) < len(segmenter.channels):
                raise MMSCAError(f"{case.name} lacks a sequence, and {PEER} needs a file for each.")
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
    """The peer finds a model only in `nnUNet_results`, by the parts of its name."""
    linked = scratch.root / "nnUNet_results" / DATASET / "Trainer__Plans__Configuration"
    linked.parent.mkdir(parents=True, exist_ok=True)
    linked.symlink_to(model.absolute(), target_is_directory=True)
    shared = ["-f", *folds, "-device", device, *["--disable_tta"] * (not mirror)]
    return {
        OURS: ["mmsca", "predict", "-m", str(linked), *shared, "--no-postprocessing"],
        PEER: [PEER, "-d", str(DATASET_ID), "-tr", "Trainer", "-p", "Plans", "-c", "Configuration", *shared, "-i"],
    }


def _time(name: str, command: list[str], scratch: Workspace, count: int) -> _Cost:
    """The memory is that of the command and all its processes, sampled four times a second."""
    log.info("Timing %s on %d cases.", name, count)
    program = shutil.which(command[0], path=sysconfig.get_path("scripts")) or command[0]
    arguments = [program, *command[1:], f"{scratch.root}/scans {count}", "-o", f"{scratch.root}/{name} {count}"]
    environment = os.environ | {folder: str(scratch.root / folder) for folder in NNUNET_FOLDERS}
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


def _agreement(theirs: Path, ours: Path, segmenter: Segmenter) -> float:
    same = labelled = 0
    schemes = segmenter.models[0].scheme.labels, segmenter.edition_for(None, wanted=None).labels
    for path in theirs.glob("*.nii.gz"):
        one, other = (
            Volume.read(file).relabelled(labels, scheme="the model")
            for file, labels in zip((path, ours / path.name), schemes, strict=True)
        )
        same += int(np.count_nonzero((one == other) & (one != 0)))
        labelled += int(np.count_nonzero(one | other))
    return same / labelled if labelled else 1


def _table(peer: list[_Cost], ours: list[_Cost], cases: int) -> list[str]:
    rows = {"Whole command, one case (s)": [costs[0].seconds for costs in (peer, ours)]}
    if cases:
        rows[f"Each of {cases} more cases (s)"] = [(c[1].seconds - c[0].seconds) / cases for c in (peer, ours)]
    for count, *both in zip((1, 1 + cases), peer, ours, strict=False):
        rows[f"Peak memory of the host, {count} cases (GiB)"] = [cost.peak_bytes / 2**30 for cost in both]
    return [
        f"| Measure | {PEER} | {OURS} | Ratio |",
        "| --- | ---: | ---: | ---: |",
        *(f"| {title} | {theirs:,.2f} | {own:,.2f} | {theirs / own:.2f}× |" for title, (theirs, own) in rows.items()),
    ]


def _sizes(values: Sequence[int]) -> str:
    return "×".join(map(str, values))
