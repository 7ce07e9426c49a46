"""`mmsca predict`: segmenting many cases, with reading and writing in threads while the networks run."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from nnunet_mmmsca.brats.cases import Case, FoundCases, case_of_files
from nnunet_mmmsca.brats.editions import OWN_LABELS, Edition, Tissue, values_by_tissue
from nnunet_mmmsca.brats.mask_header import read_mask_header
from nnunet_mmmsca.brats.scans import read_scan
from nnunet_mmmsca.brats.sources import open_sources
from nnunet_mmmsca.brats.volumes import Scan
from nnunet_mmmsca.errors import MMSCAError, as_user_error, format_names, raise_if_any
from nnunet_mmmsca.inference.outputs import ExtraOutput, OutputFolder, require_submittable
from nnunet_mmmsca.inference.segmenter import ROBUST_ADVICE, PreprocessedCase, Segmenter
from nnunet_mmmsca.postprocessing.thresholds import Thresholds
from nnunet_mmmsca.utils.cache import digest, file_digest
from nnunet_mmmsca.utils.files import PathLike, as_paths
from nnunet_mmmsca.utils.machine import usable_cores
from nnunet_mmmsca.utils.output_files import REPLACED
from nnunet_mmmsca.utils.parallel import progress_style

log = logging.getLogger(__name__)

MAX_IO_THREADS = 4  # Threads that read ahead, and as many that write.

DIGEST_LENGTH = 16  # Two fit into a header's 80 characters.


@dataclass(frozen=True)
class _Job:
    preprocessed: PreprocessedCase
    origin: tuple[str, str]
    backgrounds: Scan  # For the overlay.


def predict(
    segmenter: Segmenter,
    sources: PathLike | Sequence[PathLike] | Mapping[str, PathLike],
    output: PathLike,
    *,
    name: str | None = None,
    edition: str | None = None,
    extras: Collection[ExtraOutput] = (),
    submission: PathLike | None = None,
) -> pd.DataFrame:
    """Write `output/CASE.nii.gz` for each case in the sources, or for the one whose sequences are given by name.

    Returns the table of volumes. Bad cases are raised together, after the others have been written.

    Args:
        segmenter: The loaded models.
        sources: Folders, archives or CSV files of cases, or one case's files as `{"t1": path, ...}`.
        output: The folder for the masks.
        name: The name of that one case.
        edition: Whose labels to write, in place of the input's.
        extras: Any of "probabilities", "disagreement" and "overlays".
        submission: A zip file to write for the challenge, if every case succeeds.

    Example:
        predict(Segmenter(model), "MICCAI_BraTS2020_ValidationData", "masks", extras=["overlays"])
    """
    output = Path(output)
    for model in segmenter.models:
        log.info("Model: %s. Folds: %s.", model.folder.path, ", ".join(map(str, model.folds)))
    folder = OutputFolder(output, extras)
    with open_sources([] if isinstance(sources, Mapping) else as_paths(sources), output=output) as opened:
        if isinstance(sources, Mapping):
            case = _single_case(segmenter.by_channel(sources), name, folder)
            found = FoundCases([replace(case, allow_missing=segmenter.allow_missing, as_is=not segmenter.is_brats)])
        else:
            found = segmenter.find(opened)
        protected = [path for source in opened for path in source.inputs]
        names = [case.name for case in found.cases]
        if submission:
            require_submittable(names, Path(submission))
        table = predict_cases(segmenter, found, folder, edition=edition, protected=protected)
    if submission:
        folder.write_submission(names, Path(submission))
        log.info("Submission: %s. Masks in it: %d.", submission, len(names))
    return table


def predict_cases(
    segmenter: Segmenter,
    found: FoundCases,
    folder: OutputFolder,
    *,
    edition: str | None = None,
    protected: Sequence[Path] = (),
    may_drop: bool = False,
) -> pd.DataFrame:
    """Predict the cases into `folder`. With `may_drop`, a region that a case's edition lacks is left out."""
    editions = _choose_editions(segmenter, found.cases, wanted=edition, may_drop=may_drop)
    if "disagreement" in folder.extras and sum(len(model.networks) for model in segmenter.models) < 2:
        raise MMSCAError("A map of disagreement needs at least two folds or models.")
    inputs = [*protected, *(path for case in found.cases for path in case.files)]
    folder.refuse_to_overwrite((case.name for case in found.cases), inputs)
    folder.path.mkdir(parents=True, exist_ok=True)
    if OWN_LABELS in editions.values():
        folder.describe_labels(segmenter.models[0].dataset)
    if segmenter.thresholds != Thresholds():
        log.info("Post-processing: %s. --no-postprocessing leaves that out.", segmenter.thresholds)
    run = _Run(segmenter, folder, editions)
    run.segment(found.cases)
    table, unmeasured = folder.write_table()
    problems = found.problems | run.problems
    log.info("Masks: %d written, %d up to date, %d failed.", run.written, run.skipped, len(problems))
    if folder.corrected:
        log.info(
            "Kept as corrected: %s. Remove such a mask to predict it again.", format_names(folder.corrected, limit=5)
        )
    if folder.replaced:
        log.warning(
            "Kept in %s, because they are damaged or of other scans, model files or settings: %s.",
            folder.path / REPLACED,
            format_names(folder.replaced, limit=5),
        )
    failures = [_failure(name, cause, folder) for name, cause in sorted(problems.items())]
    needs_robust = found.incomplete and segmenter.is_brats and not segmenter.allow_missing
    raise_if_any([*failures, *unmeasured.values()], advice=ROBUST_ADVICE if needs_robust else "")
    return table


def _choose_editions(
    segmenter: Segmenter, cases: Sequence[Case], *, wanted: str | None, may_drop: bool
) -> dict[str, Edition]:
    """Choose every case's labels first, so that any question about them comes before the work."""
    editions = {case.name: segmenter.edition_for(case, wanted=wanted, may_drop=may_drop) for case in cases}
    for edition in {each.name: each for each in editions.values() if segmenter.is_brats}.values():
        for tissue in segmenter.tissues - set(edition.labels.values()):
            instead = Tissue(edition.labels[values_by_tissue(edition.labels)[tissue]]).name.lower()
            log.warning("%s has no %s, so that is written as %s.", edition.name, Tissue(tissue).name.lower(), instead)
    return editions


class _Run:
    """The prediction of many cases. Only a few are under way at once, so memory does not grow with their number."""

    def __init__(self, segmenter: Segmenter, folder: OutputFolder, editions: Mapping[str, Edition]) -> None:
        self._segmenter, self._folder, self._editions = segmenter, folder, editions
        self.problems: dict[str, str] = {}
        self.written = self.skipped = 0

    def segment(self, cases: Sequence[Case]) -> None:
        threads = 1 if self._segmenter.device.type == "cpu" else min(MAX_IO_THREADS, max(1, usable_cores() // 2))
        with ThreadPoolExecutor(2 * threads) as pool:
            reads = deque(pool.submit(self._read, case) for case in cases[:threads])
            writes: deque[tuple[Case, Callable[[], bool]]] = deque()
            for index, case in enumerate(tqdm(cases, "Predicting", unit="case", **progress_style())):
                job = self._attempt(case, reads.popleft().result)
                reads.extend(pool.submit(self._read, ahead) for ahead in cases[index + threads : index + threads + 1])
                if job and (write := self._attempt(case, partial(self._compute, case, job, pool))):
                    writes.append((case, write.result))
                if job is None and case.name not in self.problems:
                    self.skipped += 1
                while len(writes) > (threads if index + 1 < len(cases) else 0):
                    if self._attempt(*writes.popleft()):
                        self.written += 1

    def _read(self, case: Case) -> _Job | None:
        """Read and preprocess a case, or return None if it needs no new mask."""
        edition = self._editions[case.name]
        lacking = [name for name in self._segmenter.channels if name not in case.images]
        settings = self._segmenter.digest, edition.name, case.stack, lacking
        origin = _scans_digest(case), digest(settings)[:DIGEST_LENGTH]
        if self._folder.is_current(case.name, origin):
            return None
        scan = read_scan(case)
        preprocessed = self._segmenter.prepare(scan, edition, named=case.editions)
        shown = sorted(scan, key=lambda name: {"Flair": 0, "T1ce": 1}.get(name, 2))[:2]
        return _Job(preprocessed, origin, {name: scan[name] for name in shown})

    def _compute(self, case: Case, job: _Job, pool: ThreadPoolExecutor) -> Future[bool]:
        segmentation = replace(self._segmenter.run(job.preprocessed), origin=job.origin)

        def write() -> bool:
            self._folder.write(case.name, segmentation, backgrounds=job.backgrounds)
            return True

        return pool.submit(write)

    def _attempt[Result](self, case: Case, work: Callable[[], Result]) -> Result | None:
        try:
            return work()
        except Exception as error:
            self.problems[case.name] = str(as_user_error(error, case.name))
            return None


def _scans_digest(case: Case) -> str:
    return file_digest(*dict.fromkeys(case.images[channel] for channel in sorted(case.images)))[:DIGEST_LENGTH]


def _single_case(sequences: Mapping[str, PathLike], name: str | None, folder: OutputFolder) -> Case:
    """Return the case of these files. Refuse to replace another's mask: every patient may have `anat/t1.nii.gz`."""
    case = case_of_files({channel: Path(path) for channel, path in sequences.items()}, name)
    if (
        not (name or case.edition)
        and (header := read_mask_header(folder.mask(case.name)))
        and header.scans != _scans_digest(case)
    ):
        raise MMSCAError(f"{folder.mask(case.name)} is the mask of other scans. Give this case a --name.")
    return case


def _failure(case: str, cause: str, folder: OutputFolder) -> str:
    stale = f" {folder.mask(case)} is from an earlier run." if read_mask_header(folder.mask(case)) else ""
    return f"{cause if cause.startswith(case) else f'{case}: {cause}'}{stale}"
