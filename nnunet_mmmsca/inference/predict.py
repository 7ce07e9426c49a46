"""`mmsca predict`: many cases, read and written beside the networks' work."""

import hashlib
import logging
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import pandas as pd
from tqdm import tqdm

from nnunet_mmmsca.brats.cases import Case, Found, case_of_files
from nnunet_mmmsca.brats.marks import read_mark
from nnunet_mmmsca.brats.records import files_digest
from nnunet_mmmsca.brats.scans import read_scan
from nnunet_mmmsca.brats.sources import open_sources
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.errors import MMSCAError, explained, listed, raise_if_any
from nnunet_mmmsca.inference.outputs import Extra, OutputFolder
from nnunet_mmmsca.inference.postprocessing import Thresholds
from nnunet_mmmsca.inference.segmenter import Ready, Segmenter
from nnunet_mmmsca.output_files import REPLACED
from nnunet_mmmsca.parallel import progress_style, usable_cores

log = logging.getLogger(__name__)

MAX_HELPERS = 4  # Threads that read ahead, and as many that write.

DIGEST_LENGTH = 16  # Two fit into a header's 80 characters.

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Job:
    ready: Ready
    origin: tuple[str, str]
    background: Volume


def predict(
    segmenter: Segmenter,
    sources: Sequence[Path] | Mapping[str, Path],
    output: Path,
    *,
    name: str | None = None,
    edition: str | None = None,
    extras: Collection[Extra] = (),
) -> pd.DataFrame:
    """Write `output/CASE.nii.gz` for each case in the sources, or for the one whose sequences are given by name.

    Returns the table of volumes. Bad cases are raised together, after the others have been written.

    Example:
        predict(Segmenter(model), [Path("MICCAI_BraTS2020_ValidationData")], Path("masks"), extras=["overlays"])
    """
    for model in segmenter.models:
        log.info("Model: %s. Folds: %s.", model.folder, ", ".join(map(str, model.folds)))
    folder = OutputFolder(output, extras)
    with open_sources([] if isinstance(sources, Mapping) else sources, output=output) as opened:
        if isinstance(sources, Mapping):
            case = _single_case(segmenter.by_channel(sources), name, folder)
            found = Found([replace(case, may_lack=segmenter.may_lack)])
        else:
            found = segmenter.find(opened)
        protected = [path for source in opened for path in source.inputs]
        return predict_cases(segmenter, found, folder, edition=edition, protected=protected)


def predict_cases(
    segmenter: Segmenter,
    found: Found,
    folder: OutputFolder,
    *,
    edition: str | None = None,
    protected: Sequence[Path] = (),
) -> pd.DataFrame:
    segmenter.edition_for(None, wanted=edition)
    if "disagreement" in folder.extras and sum(len(model.networks) for model in segmenter.models) < 2:
        raise MMSCAError("A map of disagreement needs at least two folds or models.")
    inputs = [*protected, *(path for case in found.cases for path in case.files)]
    folder.refuse_to_overwrite((case.name for case in found.cases), inputs)
    folder.path.mkdir(parents=True, exist_ok=True)
    if segmenter.thresholds != Thresholds():
        log.info("Post-processing: %s. --no-postprocessing leaves that out.", segmenter.thresholds)
    run = _Run(segmenter, folder, edition)
    run.segment(found.cases)
    table, unmeasured = folder.write_table()
    problems = found.problems | run.problems
    log.info("Masks: %d written, %d up to date, %d failed.", run.written, run.skipped, len(problems))
    if folder.corrected:
        log.info("Kept as corrected: %s. Remove such a mask to predict it anew.", listed(folder.corrected, most=5))
    if folder.replaced:
        log.warning(
            "Kept in %s, since they were not this run's: %s.", folder.path / REPLACED, listed(folder.replaced, most=5)
        )
    raise_if_any([_failure(name, cause, folder) for name, cause in sorted(problems.items())] + [*unmeasured.values()])
    return table


class _Run:
    """Only a few cases are under way at any time, so memory does not grow with their number."""

    def __init__(self, segmenter: Segmenter, folder: OutputFolder, edition: str | None) -> None:
        self._segmenter, self._folder, self._edition = segmenter, folder, edition
        self.problems: dict[str, str] = {}
        self.written = self.skipped = 0

    def segment(self, cases: Sequence[Case]) -> None:
        helpers = 1 if self._segmenter.device.type == "cpu" else min(MAX_HELPERS, max(1, usable_cores() // 2))
        with ThreadPoolExecutor(2 * helpers) as pool:
            reads = deque(pool.submit(self._read, case) for case in cases[:helpers])
            writes: deque[tuple[Case, Callable[[], bool]]] = deque()
            for index, case in enumerate(tqdm(cases, "Predicting", unit="case", **progress_style())):
                job = self._attempt(case, reads.popleft().result)
                reads.extend(pool.submit(self._read, ahead) for ahead in cases[index + helpers : index + helpers + 1])
                if job and (write := self._attempt(case, partial(self._compute, case, job, pool))):
                    writes.append((case, write.result))
                self.skipped += job is None and case.name not in self.problems
                while len(writes) > (helpers if index + 1 < len(cases) else 0):
                    self.written += bool(self._attempt(*writes.popleft()))

    def _read(self, case: Case) -> _Job | None:
        """None if the mask is already there."""
        edition = self._segmenter.edition_for(case.edition, wanted=self._edition)
        lacking = [name for name in self._segmenter.channels if name not in case.images]
        settings = self._segmenter.digest, edition.name, case.stack, *lacking
        origin = _scans_digest(case), hashlib.sha256(repr(settings).encode()).hexdigest()[:DIGEST_LENGTH]
        if self._folder.is_current(case.name, origin):
            return None
        scan = read_scan(case)
        ready = self._segmenter.prepare(scan, edition, named=case.edition)
        return _Job(ready, origin, scan.get("Flair", ready.grid))

    def _compute(self, case: Case, job: _Job, pool: ThreadPoolExecutor) -> Future[bool]:
        segmentation = replace(self._segmenter.run(job.ready), origin=job.origin)

        def write() -> bool:
            self._folder.write(case.name, segmentation, background=job.background)
            return True

        return pool.submit(write)

    def _attempt(self, case: Case, work: Callable[[], Result]) -> Result | None:
        try:
            return work()
        except Exception as error:
            self.problems[case.name] = str(explained(error, case.name))
            return None


def _scans_digest(case: Case) -> str:
    return files_digest(replace(case, images=dict(sorted(case.images.items())), mask=None))[:DIGEST_LENGTH]


def _single_case(sequences: Mapping[str, Path], name: str | None, folder: OutputFolder) -> Case:
    """Every patient may have an `anat/t1.nii.gz`, and a loop over them must not leave only the last one's mask."""
    case = case_of_files({channel: Path(path) for channel, path in sequences.items()}, name)
    if not (name or case.edition) and (mark := read_mark(folder.mask(case.name))) and mark.scans != _scans_digest(case):
        raise MMSCAError(f"{folder.mask(case.name)} is the mask of other scans. Give this case a --name.")
    return case


def _failure(case: str, cause: str, folder: OutputFolder) -> str:
    stale = f" {folder.mask(case)} is from an earlier run." if read_mark(folder.mask(case)) else ""
    return f"{cause if cause.startswith(case) else f'{case}: {cause}'}{stale}"
