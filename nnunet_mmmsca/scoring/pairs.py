"""Scoring predicted mask files against their references."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_mmmsca.brats.dataset_json import dataset_folder
from nnunet_mmmsca.brats.editions import GLIOMA, Edition, edition_of, rule_named
from nnunet_mmmsca.brats.labels import Mask
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.brats.scoring_rules import ScoringRule
from nnunet_mmmsca.brats.volumes import RAS, Volume, bounding_box
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.scoring.lesions import region_mask
from nnunet_mmmsca.scoring.metrics import SCORE_COLUMNS, CaseScores, precision_recall, score_case
from nnunet_mmmsca.utils.cache import Cache, file_digest
from nnunet_mmmsca.utils.files import read_json
from nnunet_mmmsca.utils.parallel import map_cases

_COUNTS = dict.fromkeys(("lesions_found", "lesions_missed", "lesions_false"), "Int64")


@dataclass(frozen=True)
class Pair:
    case: str
    reference: Mask
    prediction: Mask
    wanted_rule: str | None = None  # A year or an edition, in place of the case's own.

    @property
    def name(self) -> str:
        return self.case

    @property
    def edition(self) -> Edition:
        """The BraTS edition whose scoring rules apply to this case."""
        return self.reference.edition or edition_of(self.case) or GLIOMA

    @property
    def rule(self) -> ScoringRule:
        return rule_named(self.wanted_rule, task=self.edition.task) if self.wanted_rule else self.edition.rule


@dataclass(frozen=True)
class LoadedPair:
    """A pair's files as they are stored, and their translated labels on the reference's grid."""

    reference: Volume
    stored: Volume
    truth: np.ndarray
    predicted: np.ndarray
    annotated: np.ndarray | None


@dataclass(frozen=True)
class PairScores:
    """One row per case and region, and the precision-recall curves if every case has probabilities."""

    cases: pd.DataFrame
    curves: pd.DataFrame | None


def score_pairs(pairs: Sequence[Pair], cache: Cache, *, title: str = "Scoring") -> PairScores:
    def score(pair: Pair) -> CaseScores:
        return CaseScores(**cache.get(pair_cache_key(pair), lambda: vars(score_pair(pair))))

    scored = map_cases(score, pairs, title=title)
    rows = [{"case": pair.case, **row} for pair, scores in zip(pairs, scored, strict=True) for row in scores.rows]
    cases = pd.DataFrame(rows, columns=["case", "region", *SCORE_COLUMNS]).astype(_COUNTS)
    if not all(scores.histograms for scores in scored):
        return PairScores(cases, None)
    curves = {name: precision_recall([scores.histograms[name] for scores in scored]) for name in scored[0].histograms}
    return PairScores(cases, pd.concat(curves, names=["region"]).reset_index("region"))


def reference_voxels(pairs: Sequence[Pair]) -> dict[tuple[str, str], int]:
    """Count the reference voxels by case and region, as `score_pairs` does."""

    def count(pair: Pair) -> dict[tuple[str, str], int]:
        truth = read_pair(pair).truth
        labelled, regions = truth[bounding_box(truth != 0)], pair.reference.scheme.regions
        return {(pair.case, name): int(region_mask(labelled, values).sum()) for name, values in regions.items()}

    return {key: size for sizes in map_cases(count, pairs, title="Checking") for key, size in sizes.items()}


def read_pair(pair: Pair) -> LoadedPair:
    """Read both masks and align them in world space, because the prediction may be stored in another orientation."""
    ref_scheme, pred_scheme = pair.reference.scheme, pair.prediction.scheme
    if ref_scheme.regions != pred_scheme.regions and not (ref_scheme.is_brats and pred_scheme.is_brats):
        raise MMSCAError(
            f"{pair.prediction.path} has the labels {pred_scheme.regions}, but its reference {ref_scheme.regions}."
        )
    reference, stored = Volume.read(pair.reference.path), Volume.read(pair.prediction.path)
    predicted = stored.on_grid_of(reference).relabelled(pred_scheme.labels_within(ref_scheme), scheme=pred_scheme.name)
    truth = reference.relabelled(ref_scheme.labels, scheme=ref_scheme.name)
    return LoadedPair(
        reference, stored, truth, predicted, None if ref_scheme.ignored is None else truth != ref_scheme.ignored
    )


def score_pair(pair: Pair) -> CaseScores:
    masks, file, scheme = read_pair(pair), probability_file(pair.prediction), pair.prediction.scheme
    return score_case(
        masks.truth,
        masks.predicted,
        spacing=masks.reference.spacing,
        regions=pair.reference.scheme.regions,
        rule=pair.rule,
        annotated=masks.annotated,
        probabilities=read_probabilities(file, scheme, masks.stored, like=masks.reference) if file else None,
    )


def pair_cache_key(pair: Pair) -> object:
    """Return a pair's cache key: the content of the masks, but only the size and time of the large probabilities."""
    saved = file.stat() if (file := probability_file(pair.prediction)) else None
    masks = [(file_digest(mask.path), mask.scheme) for mask in (pair.reference, pair.prediction)]
    return masks, pair.rule, saved and (saved.st_size, saved.st_mtime_ns)


def probability_file(prediction: Mask) -> Path | None:
    """Return the `.npz` that nnU-Net saved beside a mask, if a `dataset.json` says what its channels mean."""
    file, scheme = prediction.beside(".npz"), prediction.scheme
    return file if scheme.is_brats and scheme.regions_class_order is not None and file.exists() else None


def read_probabilities(file: Path, scheme: LabelScheme, stored: Volume, *, like: Volume) -> np.ndarray:
    """Return one probability map per `Tissue` on the grid of `like`. `stored` is the mask saved with them."""
    grid = stored.oriented_like(RAS) if _reader_reorients(file.parent) else stored
    try:
        outputs = np.load(file)["probabilities"].transpose(0, 3, 2, 1)
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise MMSCAError(f"{file} does not hold nnU-Net's probabilities: {error}") from error
    channels = len(scheme.regions_class_order or ()) or len(scheme.labels) - (scheme.ignored is not None)
    if outputs.shape != (channels, *grid.voxels.shape):
        raise MMSCAError(f"{file} has shape {outputs.shape}, not {channels} maps on the grid of {stored.path}.")
    tissues = np.moveaxis(scheme.tissue_probabilities(outputs), 0, -1)
    return np.moveaxis(replace(grid, voxels=tissues).oriented_like(like.affine).voxels, -1, 0)


def _reader_reorients(folder: Path) -> bool:
    """Return whether nnU-Net's reader reorients to RAS, as two do. Probabilities are saved in its orientation."""
    described = dataset_folder(folder) or folder
    keys = {"plans.json": "image_reader_writer", "dataset.json": "overwrite_image_reader_writer"}
    readers = [read_json(described / name).get(key) for name, key in keys.items() if (described / name).exists()]
    return any(str(reader).endswith("WithReorient") for reader in readers)
