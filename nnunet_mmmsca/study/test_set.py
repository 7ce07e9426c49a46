"""Scoring each model's fold ensemble on cases from outside the cross-validation."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from nnunet_mmmsca.brats.cases import Case, FoundCases, find_labelled
from nnunet_mmmsca.brats.editions import official_name
from nnunet_mmmsca.brats.labels import Mask
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.patients import (
    PatientIndex,
    ScanFingerprint,
    find_aliases,
    fingerprint_scan,
    has_several_origins,
)
from nnunet_mmmsca.brats.scans import read_labelled, require_prepared_case
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.brats.sources import Source
from nnunet_mmmsca.brats.tables import Aliases
from nnunet_mmmsca.errors import MMSCAError, UnexpectedError, format_names, raise_if_any
from nnunet_mmmsca.inference.outputs import OutputFolder
from nnunet_mmmsca.inference.predict import predict_cases
from nnunet_mmmsca.inference.segmenter import Segmenter
from nnunet_mmmsca.report.comparison import Comparison
from nnunet_mmmsca.scoring.pairs import Pair, score_pairs
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.utils.cache import cache_beside
from nnunet_mmmsca.utils.files import read_json
from nnunet_mmmsca.utils.parallel import try_cases

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TestSet:
    """The test cases. `table` has each case's `set` and `patient`, and whether the patient was `seen` in training."""

    unseen: list[Case]
    table: pd.DataFrame


def find_test_set(
    workspace: Workspace, pooled: Sequence[Source], tested: Sequence[Source], options: StudyOptions
) -> TestSet | None:
    """Return the test set of the study's held-out cases and the cases in `tested`, or None if there are neither."""
    held_out = {path.name.removesuffix(".nii.gz") for path in (workspace.raw / "labelsTs").glob("*.nii.gz")}
    if not held_out and not tested:
        return None
    study_cases = find_labelled(pooled, options.conversion, converted=True).cases
    external = find_labelled(
        tested, replace(options.conversion, editions=options.test_editions, label_maps=options.test_label_maps)
    )
    if external.unlabelled:
        log.warning(
            "Not testing on %d cases without a mask: %s.", len(external.unlabelled), format_names(external.unlabelled)
        )
    if unlike := [case for case in external.cases if case.channels != study_cases[0].channels]:
        raise MMSCAError(f"{unlike[0].name} has other sequences and labels than the study's cases.")
    cases = {f"own/{case.name}": case for case in study_cases} | {f"test/{case.name}": case for case in external.cases}
    aliases = find_aliases([*pooled, *tested])
    with cache_beside(workspace.logs / "patients") as cache:
        description = _describe(cases), aliases, options.conversion.similar_names, options.conversion.allow_unprepared
        patient_of, errors = cache.get(description, lambda: _match(cases, aliases, options.conversion))
    problems = [*external.problems.values(), *(error for key, error in errors.items() if key.startswith("test/"))]
    if not options.conversion.skip_bad:
        raise_if_any(problems, advice="--skip-bad leaves bad cases out.")
    for problem in problems:
        log.warning("Skipped: %s", problem)
    splits = read_json(workspace.raw / "splits_final.json")
    seen = {patient_of[f"own/{official_name(name)}"] for split in splits for side in split.values() for name in side}
    valid = {key: case.name for key, case in cases.items() if key not in errors}
    chosen = {name: key for key, name in valid.items() if name in held_out or key.startswith("test/")}
    if tested and not any(key.startswith("test/") for key in chosen.values()):
        raise MMSCAError("The sources after --test hold no valid case with a mask.")
    rows = {
        name: {"set": _set_of(cases[key], key), "patient": patient_of[key], "seen": patient_of[key] in seen}
        for name, key in chosen.items()
    }
    unseen = [cases[key] for name, key in chosen.items() if not rows[name]["seen"]]
    return TestSet(unseen, pd.DataFrame.from_dict(rows, orient="index"))


def _describe(cases: Mapping[str, Case]) -> object:
    """Return the cache key for `_match`: everything that it reads, independent of where the files are."""
    digests = try_cases(Case.digest, list(cases.values()), title="Checking")
    return list(map(str, digests)), {
        key: replace(c, images=dict.fromkeys(c.images, Path()), mask=None) for key, c in cases.items()
    }


def _match(
    cases: Mapping[str, Case], aliases: Mapping[str, Aliases], options: ConversionOptions
) -> tuple[dict[str, str], dict[str, str]]:
    """Return each case's patient and each bad case's error, so that errors are reported before any training."""
    with_asymmetry, study_keys = has_several_origins(cases), {key for key in cases if key.startswith("own/")}

    def examine(key: str) -> ScanFingerprint:
        scan, _ = read_labelled(cases[key])
        if key not in study_keys:
            require_prepared_case(cases[key], scan, allow=options.allow_unprepared)
        return fingerprint_scan(scan, with_asymmetry=with_asymmetry)

    outcomes = dict(zip(cases, try_cases(examine, list(cases), title="Matching patients"), strict=True))
    raise_if_any([str(outcome) for outcome in outcomes.values() if isinstance(outcome, UnexpectedError)])
    fingerprints = {key: outcome for key, outcome in outcomes.items() if isinstance(outcome, ScanFingerprint)}
    index = PatientIndex.of_cases(cases, fingerprints, aliases, similar_names=options.similar_names, settled=study_keys)
    return {key: index[key] for key in cases}, {
        key: str(outcome) for key, outcome in outcomes.items() if key not in fingerprints
    }


def score_test_set(test: TestSet, comparison: Comparison, workspace: Workspace, *, device: str) -> pd.DataFrame:
    """Score each model on the test set, with the sliding window (which the rivals need) and no post-processing."""
    tables = []
    for name, repeats in comparison.repeats.items() if test.unseen else ():
        for model in (each for each in repeats if not each.folder.is_ensemble):
            log.info("Testing %s on %d cases.", model.folder.name, len(test.unseen))
            segmenter = Segmenter(
                model.folder.path,
                folds=comparison.folds,
                device=device,
                exhaustive=True,
                postprocess=False,
                allow_unprepared=True,
            )
            folder = workspace.test / model.folder.name
            predict_cases(segmenter, FoundCases(test.unseen), written := OutputFolder(folder), may_drop=True)
            if written.corrected:
                raise MMSCAError(
                    f"Masks in {folder} were edited: {format_names(written.corrected)}. Move them elsewhere."
                )
            pairs = [_pair(case, written, segmenter, model.rule) for case in test.unseen]
            with cache_beside(folder / "scores") as cache:
                scores = score_pairs(pairs, cache).cases
            keys = pd.DataFrame(
                {"model": name, "folder": model.folder.name, "set": scores["case"].map(test.table["set"])}
            )
            tables.append(pd.concat([keys, scores], axis=1))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["model", "folder", "set", "case"])


def _pair(case: Case, folder: OutputFolder, segmenter: Segmenter, rule: str | None) -> Pair:
    assert case.mask and case.scheme
    written = LabelScheme.of_edition(segmenter.edition_for(case, may_drop=True))
    return Pair(case.name, Mask(case.mask, case.scheme, case.edition), Mask(folder.mask(case.name), written), rule)


def _set_of(case: Case, key: str) -> str:
    edition = case.edition.name if case.edition else "Other"
    return edition if key.startswith("test/") else f"{edition}, held out"
