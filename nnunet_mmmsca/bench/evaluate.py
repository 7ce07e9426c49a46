"""`mmsca bench evaluate`: the time of all our metrics against that of the `surface-distance` package's HD95 alone."""

import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import nibabel
import numpy as np
import surface_distance

from nnunet_mmmsca.brats.editions import BRATS_SHAPE, REGIONS
from nnunet_mmmsca.brats.labels import find_masks
from nnunet_mmmsca.brats.phantoms import write_phantoms
from nnunet_mmmsca.brats.sources import read_source
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.scoring.evaluate import evaluate, pair_masks
from nnunet_mmmsca.scoring.lesions import region_mask
from nnunet_mmmsca.scoring.pairs import Pair
from nnunet_mmmsca.utils.machine import describe_machine
from nnunet_mmmsca.utils.tables import format_numbers, markdown_table

GENERATED_CASES = 3
FALSE_LESIONS = 50


def bench_evaluate(*, reference: Path | None = None, prediction: Path | None = None) -> str:
    """Time both scorers on the same files, reading included, and return the result as Markdown."""
    if (reference is None) != (prediction is None):
        raise MMSCAError("Give both REFERENCE and PREDICTION, or neither.")
    with tempfile.TemporaryDirectory(prefix="mmsca-bench-") as folder:
        scratch, data = Path(folder), "given" if reference else "generated"
        folders = (reference, prediction) if reference and prediction else _generate(scratch)
        pairs = pair_masks(*map(read_source, folders), chill=True)
        ours, first = _timed(lambda: evaluate(*folders, scratch / "scores.csv", chill=True))
        _, rerun = _timed(lambda: evaluate(*folders, scratch / "scores.csv", chill=True))
        baseline_hd95, baseline = _timed(
            lambda: {key: value for pair in pairs for key, value in _baseline_hd95(pair).items()}
        )
    hd95 = ours.set_index(["case", "region"])["hd95"]
    gap = max((abs(hd95[key] - value) for key, value in baseline_hd95.items()), default=0.0)
    rows = {
        "surface-distance: HD95 only": baseline,
        "mmsca evaluate: every score": first,
        "mmsca evaluate, rerun": rerun,
    }
    table = markdown_table(
        ["Scorer", "Core-seconds a case", "Seconds a case", "Speed, by core-seconds"],
        [
            [name, *format_numbers([core / len(pairs), wall / len(pairs)]), f"{baseline[0] / core:.1f}×"]
            for name, (core, wall) in rows.items()
        ],
    )
    return (
        f"{len(pairs)} {data} cases. {describe_machine('surface-distance', 'scipy', 'numpy')}.\n\n{table}\n\n"
        f"The {len(baseline_hd95)} values of HD95 that both compute differ by at most {gap:.1e} mm."
    )


def _timed[Result](work: Callable[[], Result]) -> tuple[Result, tuple[float, float]]:
    core, wall = time.process_time(), time.perf_counter()
    return work(), (time.process_time() - core, time.perf_counter() - wall)


def _baseline_hd95(pair: Pair) -> dict[tuple[str, str], float]:
    """Return `surface-distance`'s HD95. It fails under NumPy 2 on a region absent from a mask, so those are skipped."""
    reference = Volume.read(pair.reference.path)
    volumes = (
        (reference, pair.reference),
        (Volume.read(pair.prediction.path).oriented_like(reference.affine), pair.prediction),
    )
    labels = [volume.relabelled(mask.scheme.labels, scheme=mask.scheme.name) for volume, mask in volumes]
    distances = {}
    for name, values in REGIONS.items():
        masks = [region_mask(each, values) for each in labels]
        if all(mask.any() for mask in masks):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                surfaces = surface_distance.compute_surface_distances(*masks, reference.spacing)
            distances[pair.case, name] = surface_distance.compute_robust_hausdorff(surfaces, 95)
    return distances


def _generate(scratch: Path) -> tuple[Path, Path]:
    """Write phantom references and predictions. Each prediction is its reference, shifted, with false lesions added."""
    reference, prediction, random = scratch / "reference", scratch / "prediction", np.random.default_rng(0)
    write_phantoms(reference, count=GENERATED_CASES, shape=BRATS_SHAPE)
    prediction.mkdir()
    for case, mask in find_masks(read_source(reference), flag="a dataset.json").items():
        volume = Volume.read(mask.path)
        labels = np.roll(volume.voxels, (2, -1, 1), axis=(0, 1, 2))
        for x, y, z in random.integers((55, 40, 10), (180, 195, 140), (FALSE_LESIONS, 3)):
            labels[x : x + 4, y : y + 4, z : z + 4] = random.choice([1, 2, 4])
        nibabel.save(nibabel.Nifti1Image(labels, volume.affine), prediction / f"{case}.nii.gz")
    return reference, prediction
