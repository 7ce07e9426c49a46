"""`mmsca bench adapt`: what adapting to a few of a site's patients gains on its others."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_mmmsca.brats.cases import Case
from nnunet_mmmsca.brats.labels import REGIONS
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.scans import read_labelled
from nnunet_mmmsca.brats.seen import match_patients
from nnunet_mmmsca.brats.sources import open_sources
from nnunet_mmmsca.brats.splits import SEED
from nnunet_mmmsca.devices import choose_device
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.evaluation.overlap import dice_by_region
from nnunet_mmmsca.evaluation.paired import mean_interval
from nnunet_mmmsca.inference.model import Model
from nnunet_mmmsca.inference.segmenter import Segmenter
from nnunet_mmmsca.machine import describe_device
from nnunet_mmmsca.report.models import read_models
from nnunet_mmmsca.report.summary import points, signed
from nnunet_mmmsca.study.adapt import find_cases, train_on


def bench_adapt(
    *,
    source: Path,
    model: Path,
    folds: Sequence[int | str] | None = None,
    patients: int = 5,
    draws: int = 1,
    device: str | None = None,
) -> str:
    """Each draw adapts on other patients and scores the rest. Returns Markdown."""
    device, loaded = choose_device(device), Model.load(model, folds=folds, checkpoint="checkpoint_final.pth")
    raw = next((folder for folder in read_models([model])[0].sibling("nnUNet_raw") if folder.is_dir()), None)
    if raw is None:
        raise MMSCAError(f"nnUNet_raw must hold {loaded.plans.dataset_name}, so that its patients can be left out.")
    with (
        tempfile.TemporaryDirectory(prefix="mmsca-bench-") as scratch,
        open_sources([source], output=Path(scratch)) as opened,
    ):
        found = find_cases(opened, loaded, ConversionOptions()).cases
        matches = match_patients(found, opened, dataset=raw, channels=loaded.channels)
        cases = [case for case in found if not matches[case.name].in_dataset]
        patient = pd.Series({case.name: matches[case.name].patient for case in cases}, dtype=object)
        order = np.random.RandomState(SEED).permutation(patient.unique())
        if min(patients, draws) < 1 or len(order) < max(patients + 1, patients * draws):
            raise MMSCAError(
                f"The model has not seen {len(order)} patients: too few for {draws} × {patients} and more."
            )
        unadapted, rows, means = _dice(model, cases, loaded, device), [], []
        for draw in range(draws):
            few = order[draw * patients : (draw + 1) * patients]
            shown, scored = ([case for case in cases if (patient[case.name] in few) == side] for side in (True, False))
            adapted, alone = (
                _dice(
                    train_on(shown, loaded, Path(scratch, f"{draw}{afresh}"), device=device, afresh=afresh),
                    scored,
                    loaded,
                    device,
                )
                for afresh in (False, True)
            )
            means.append([each.mean() for each in (unadapted[adapted.index], alone, adapted)])
            gains = [signed(means[-1][-1] - peer) for peer in means[-1][:2]]
            rows.append([str(draw + 1), str(len(scored)), *(f"{mean:.3f}" for mean in means[-1]), *gains])
    table = pd.DataFrame(means)
    gains = [points(mean_interval(table[2] - table[peer], table.index.to_series(), comparisons=2)) for peer in (0, 1)]
    rows += [["All", "", *(f"{mean:.3f}" for mean in table.mean()), *gains]] if draws > 1 else []
    return "\n".join(
        [
            f"Mean Dice of {', '.join(REGIONS)} after training on {patients} patients, without mirroring or "
            f"post-processing. Intervals are over the draws, and hold 95% across the row. {describe_device(device)}.",
            "",
            "| Draw | Cases | Unadapted | On those alone | Adapted | Against unadapted | Against alone |",
            "| ---: " * 7 + "|",
            *(f"| {' | '.join(row)} |" for row in rows),
        ]
    )


def _dice(folder: Path, cases: Sequence[Case], source: Model, device: str) -> pd.Series:
    segmenter = Segmenter(folder, folds=source.folds, device=device, mirror=False, postprocess=False)
    scores = {}
    for case in cases:
        scan, tissues = read_labelled(case)
        predicted = segmenter.run(segmenter.prepare(scan, segmenter.edition_for(None, wanted=None))).tissues
        scores[case.name] = np.mean(list(dice_by_region(tissues, predicted, REGIONS).values()))
    return pd.Series(scores)
