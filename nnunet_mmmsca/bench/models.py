"""`mmsca bench models`: what each network costs, on one plan."""

import logging
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from nnunet_mmmsca.bench.phantoms import plan_on_phantoms, write_untrained
from nnunet_mmmsca.devices import choose_device
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json
from nnunet_mmmsca.inference.segmenter import Segmenter
from nnunet_mmmsca.machine import describe_device, describe_machine
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.families import expand_sets
from nnunet_mmmsca.training.lookup import find_trainer
from nnunet_mmmsca.training.size import network_size, training_bytes

log = logging.getLogger(__name__)


def bench_models(
    *, trainers: Sequence[str] = ("rivals",), preset: str | None = None, mirror: bool = True, device: str | None = None
) -> str:
    """Count and time untrained networks on a generated scan of BraTS size, and return the result as Markdown."""
    device, names = choose_device(device), expand_sets(trainers)
    for name in names:
        find_trainer(name)
    rows, notes = [], []
    with tempfile.TemporaryDirectory(prefix="mmsca-bench-") as folder, (scratch := Workspace(Path(folder))).claimed():
        experiment = plan_on_phantoms(scratch, StudyOptions(preset=preset))
        dataset, case = read_json(scratch.raw / "dataset.json"), min((scratch.root / "phantoms").iterdir())
        for name in names:
            log.info("Timing %s.", name)
            try:
                planned = name, experiment.plans.plans, experiment.name, dataset
                (parameters, flops), memory = network_size(*planned), training_bytes(*planned)
                segmenter = Segmenter(write_untrained(scratch, experiment, name, ["0"]), device=device, mirror=mirror)
            except MMSCAError as error:
                notes.append(f"{name} is left out. {error}")
                continue
            seconds = _seconds(segmenter, case)
            rows.append(
                f"| {name} | {parameters / 1e6:.1f} | {flops / 1e9:,.1f} | {memory / 2**30:.2f} | {seconds:.1f} |"
            )
    configuration = experiment.configuration
    return "\n".join(
        [
            f"{experiment.name}: patch {'×'.join(map(str, configuration.patch_size))}, "
            f"batch {configuration.batch_size}; one fold, {'with' if mirror else 'no'} mirroring.",
            f"{describe_device(device)}; {describe_machine('torch', 'nnunetv2')}.",
            "",
            "| Trainer | Parameters (M) | GFLOPs a patch | Training memory (GiB) | Seconds a scan |",
            "| --- | ---: | ---: | ---: | ---: |",
            *rows,
            "",
            "Memory is counted, not measured: the float32 tensors that one batch keeps for its backward pass. "
            "The time is Segmenter's, from files to a mask.",
            *notes,
        ]
    )


def _seconds(segmenter: Segmenter, case: Path) -> float:
    if segmenter.device.type != "cpu":
        segmenter(case)  # The first scan loads the GPU's kernels.
    start = time.perf_counter()
    segmenter(case)
    return time.perf_counter() - start
