"""Scoring a fold's validation cases with every subset of their sequences."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from nnunet_mmmsca.brats.cases import Case
from nnunet_mmmsca.brats.editions import ABSENT_KEY, CHANNELS, GLIOMA
from nnunet_mmmsca.brats.labels import REGIONS
from nnunet_mmmsca.brats.placement import case_files
from nnunet_mmmsca.brats.scans import read_labelled
from nnunet_mmmsca.evaluation.overlap import dice_by_region
from nnunet_mmmsca.inference.segmenter import Segmenter
from nnunet_mmmsca.scoring.subsets import SUBSETS, Row, write_subsets


def score_subsets(model: Path, fold: int | str, cases: Sequence[str], *, raw: Path, device: str) -> None:
    """Any model is given zeros for what is absent. An incomplete case cannot fill the table, and is left out."""
    segmenter = Segmenter(
        model, folds=fold, device=device, mirror=False, one_pass=False, postprocess=False, allow_unprepared=True
    )
    (loaded,) = segmenter.models
    rows: list[Row] = []
    for name in cases:
        print(f"Subsets of {name}")
        if name not in loaded.dataset.get(ABSENT_KEY, ()):
            *images, mask = case_files(raw, name)
            rows += _score(
                segmenter, Case(name, dict(zip(CHANNELS, images, strict=True)), mask=mask, scheme=loaded.scheme)
            )
    write_subsets(model / f"fold_{fold}", rows)


def _score(segmenter: Segmenter, case: Case) -> Iterator[Row]:
    """Each sequence is normalised by itself, so one preparation serves every subset."""
    scan, tissues = read_labelled(case)
    ready = segmenter.prepare(scan, GLIOMA)
    (whole,) = ready.prepared
    for name, kept in SUBSETS.items():
        shown = torch.tensor([channel in kept for channel in CHANNELS]).view(-1, 1, 1, 1)
        predicted = segmenter.run(replace(ready, prepared=[replace(whole, data=whole.data * shown)])).tissues
        for region, dice in dice_by_region(tissues, predicted, REGIONS).items():
            yield case.name, name, region, dice
