"""The folder that `mmsca predict` writes: masks, extra outputs and the table of volumes."""

import hashlib
import io
import math
import re
import threading
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from filelock import FileLock

from nnunet_mmmsca.brats.editions import ALL_REGIONS, EDITIONS, OWN_LABELS, TISSUES, Edition, edition_of
from nnunet_mmmsca.brats.mask_header import MaskHeader, read_mask_header, voxel_checksum, written_edition
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.brats.tables import patient_key, read_table
from nnunet_mmmsca.brats.volumes import Scan, Volume, bounding_box, compress
from nnunet_mmmsca.errors import MMSCAError, format_names
from nnunet_mmmsca.inference.overlay import overlay_png
from nnunet_mmmsca.inference.segmentation import Segmentation
from nnunet_mmmsca.scoring.lesions import measure_lesions, region_mask
from nnunet_mmmsca.utils.cache import Cache, cache_beside, file_digest
from nnunet_mmmsca.utils.files import JsonObject, read_json, read_json_if_complete, write_bytes, write_json
from nnunet_mmmsca.utils.output_files import OutputFiles, move_to_replaced
from nnunet_mmmsca.utils.parallel import try_cases
from nnunet_mmmsca.utils.tables import to_csv

ExtraOutput = Literal["probabilities", "disagreement", "overlays"]  # Each has a folder of that name.
Row = JsonObject
_ENDINGS: dict[ExtraOutput, str] = {"probabilities": ".nii.gz", "disagreement": ".nii.gz", "overlays": ".png"}
TABLE = "volumes.csv"
_SCANS = f".{TABLE}.scans"  # The digest of each mask's scans, for when an editor drops it from the header.
_NOTES = ("absent", "unreliable", "corrected")
_CASE_ID = re.compile(r"(\d{5}-\d{3}|\d{4}-\d|\d{3,5})$")
_LESIONS = ("lesions", "largest_ml", "largest_diameter_mm")
_LABEL_KEYS = ("labels", "regions_class_order")


@dataclass(frozen=True)
class _StoredMask:
    """A complete mask that an earlier or the current `mmsca predict` wrote."""

    header: MaskHeader
    volume: Volume

    @cached_property
    def corrected(self) -> bool:
        return voxel_checksum(self.volume.voxels) != self.header.checksum


class OutputFolder:
    """The output folder. Threads may share it, each with its own case, and other processes may write to it too."""

    def __init__(self, path: Path, extras: Collection[ExtraOutput] = ()) -> None:
        self.path, self.extras = path, extras
        self.replaced: list[str] = []  # The names of the files that were moved aside.
        self.corrected: list[str] = []  # The cases whose masks someone has edited, and that were left as they are.
        self._rows: dict[tuple[str, str], Row] = {}  # By case and the digest of its mask.
        self._editions: set[str] = set()  # Those of the masks that were measured.
        self._read_records()
        self._drawing = threading.Lock()

    def mask(self, case: str) -> Path:
        return self.path / f"{case}.nii.gz"

    def _extra(self, case: str, kind: ExtraOutput) -> Path:
        return self.path / kind / f"{case}{_ENDINGS[kind]}"

    def _read_records(self) -> None:
        self._cases = sorted(path.name.removesuffix(".nii.gz") for path in self.path.glob("*.nii.gz"))
        self._earlier = _read_rows(self.path / TABLE, self._cases)
        self._scans: dict[str, str] = read_json_if_complete(self.path / _SCANS) or {}

    def describe_labels(self, dataset: JsonObject) -> None:
        """Write a `dataset.json` that says what a model's own labels mean, as nnU-Net does."""
        file, described = self.path / "dataset.json", {key: dataset[key] for key in _LABEL_KEYS if key in dataset}
        with self._locked():
            if not file.exists():
                write_json(file, described)
            elif read_json(file).get("labels") != described["labels"]:
                raise MMSCAError(f"{file} describes other labels than the model's. Choose another -o.")

    @cached_property
    def _own_scheme(self) -> LabelScheme:
        return LabelScheme.of_own_values(read_json(self.path / "dataset.json"))

    def _scheme(self, edition: Edition) -> LabelScheme:
        return self._own_scheme if edition is OWN_LABELS else LabelScheme.of_edition(edition)

    @property
    def _columns(self) -> list[str]:
        """The columns of the table that are ours, in order. Any other is the user's."""
        names = {row.get("labels") for row in self._earlier.values()} | self._editions
        own = [each.own_regions or {} for each in EDITIONS if each.name in names]
        own += [self._own_scheme.regions] if OWN_LABELS.name in names else []
        regions = dict.fromkeys(name for each in (ALL_REGIONS, *own) for name in each)
        return ["case", "labels", *(f"{name}_ml" for name in regions), *_NOTES, *_LESIONS]

    def _locked(self) -> FileLock:
        return FileLock(self.path / f".{TABLE}.lock")

    def refuse_to_overwrite(self, cases: Iterable[str], inputs: Iterable[Path]) -> None:
        targets = [path for case in cases for path in (self.mask(case), *(self._extra(case, e) for e in _ENDINGS))]
        taken = {_identity(path) for path in inputs if path.exists()}
        for target in (*targets, self.path / TABLE):
            if target.exists() and _identity(target) in taken and not read_mask_header(target):
                raise MMSCAError(f"{target} is one of the inputs, and would be overwritten. Choose another -o.")

    def is_current(self, case: str, origin: tuple[str, str]) -> bool:
        """Return whether the case needs no prediction: its mask has this `origin`, or someone has corrected it."""
        if (stored := self._read(case)) is None:
            return False
        if not stored.corrected:
            return stored.header.origin == origin and all(self._extra(case, kind).exists() for kind in self.extras)
        if stored.header.scans not in ("", origin[0]):
            raise MMSCAError(f"{self.mask(case)} is a corrected mask of other scans. Move it, or choose another -o.")
        self.corrected.append(case)
        return True

    def write(self, case: str, segmentation: Segmentation, *, backgrounds: Scan) -> None:
        """Write a case. The old mask goes first and the new one comes last, so no mask has another run's extras."""
        mask = compress(segmentation.mask)
        stored = _StoredMask(segmentation.header, Volume.of(segmentation.mask, self.mask(case)))
        row = self._row(case, stored)
        extras = {
            kind: self._overlay(row, stored, backgrounds)
            if kind == "overlays"
            else compress(getattr(segmentation, kind))
            for kind in self.extras
        }
        with self._locked():
            self._clear(case, segmentation.origin)
            for kind, content in extras.items():
                OutputFiles(file := self._extra(case, kind), move_others=True).write({file.name: content})
            write_bytes(self.mask(case), mask)
        self._rows[case, hashlib.sha256(mask).hexdigest()] = row

    def write_table(self) -> tuple[pd.DataFrame, dict[str, str]]:
        """Tabulate all our masks in the folder, from any run. Return the table, and why any could not be measured."""
        with self._locked():
            self._read_records()
            files = OutputFiles(self.path / TABLE, move_others=True)
            with cache_beside(self.path / TABLE) as cache:  # Without it, a loop over single cases is quadratic.
                outcomes = try_cases(partial(self._measure, cache), self._cases, title="Measuring")
            measured = dict(zip(self._cases, outcomes, strict=True))
            problems = {case: str(each) for case, each in measured.items() if isinstance(each, MMSCAError)}
            rows = {
                case: each if isinstance(each, dict) else self._unmeasured(case)
                for case, each in measured.items()
                if each
            }
            columns = self._columns
            user_columns = {
                case: {k: v for k, v in row.items() if k not in columns} for case, row in self._earlier.items()
            }
            table = pd.DataFrame([row | user_columns.get(case, {}) for case, row in rows.items()])
            table = table.astype({"lesions": "Int64"} if "lesions" in table else {})
            table = table[[*(name for name in columns if name in table), *(n for n in table if n not in columns)]]
            if rows:
                write_json(self.path / _SCANS, {case: self._scans[case] for case in rows if case in self._scans})
                orphaned = any(any(cells.values()) for case, cells in user_columns.items() if case not in rows)
                files.write({TABLE: to_csv(table).encode()}, keep_earlier=orphaned)
        return table, problems

    def _measure(self, cache: Cache, case: str) -> Row | None:
        if not (header := self._header(case)):
            return None
        self._scans[case] = header.scans
        self._editions.add(header.edition.name)
        key = case, file_digest(self.mask(case))

        def measure() -> Row | None:
            return self._row(case, stored) if (stored := self._read(case)) else None

        return self._rows.get(key) or cache.get((key, header, _LESIONS), measure)

    def _unmeasured(self, case: str) -> Row:
        """Return a row without volumes. It is kept because it may be the only record of the mask's label scheme."""
        earlier = self._earlier.get(case, {})
        return {"case": case} | {name: earlier[name] for name in ("labels", *_NOTES) if name in earlier}

    def _row(self, case: str, stored: _StoredMask) -> Row:
        header, scheme = stored.header, self._scheme(stored.header.edition)
        values = stored.volume.relabelled(scheme.labels, scheme=scheme.name)
        values = values[bounding_box(values.T != 0)[::-1]]
        lesions = region_mask(values, scheme.regions["WT"]) if scheme.is_brats else values != 0
        volumes = dict(zip(_LESIONS, measure_lesions(lesions, stored.volume.spacing), strict=True))
        counts = np.bincount(values[values != 0], minlength=max(scheme.labels.values()) + 1)
        millilitres = math.prod(stored.volume.spacing) / 1000
        unreliable = [*header.unprepared, "ET"] if "T1ce" in header.absent and scheme.is_brats else header.unprepared
        notes = " ".join(header.absent), " ".join(unreliable), "yes" if stored.corrected else ""
        volumes |= {f"{name}_ml": int(counts[list(each)].sum()) * millilitres for name, each in scheme.regions.items()}
        return {"case": case, "labels": header.edition.name, **dict(zip(_NOTES, notes, strict=True)), **volumes}

    def _overlay(self, row: Row, stored: _StoredMask, backgrounds: Scan) -> bytes:
        scheme = self._scheme(stored.header.edition)
        labels = stored.volume.relabelled(scheme.labels, scheme=scheme.name)
        volumes = [f"{name} {row[f'{name}_ml']:.1f} ml" for name in scheme.regions if name not in TISSUES]
        notes = ". ".join(
            f"{name.capitalize()}: {', '.join(row[name].split())}" for name in ("absent", "unreliable") if row[name]
        )
        title = "\n".join(filter(None, (row["case"], ", ".join(volumes[:6]), notes)))
        with self._drawing:
            return overlay_png(backgrounds, labels, title=title, scheme=scheme)

    def write_submission(self, cases: Collection[str], file: Path) -> None:
        """Zip these cases' masks, and nothing else, which is what the challenge's validator accepts."""
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for mask in map(self.mask, sorted(cases)):
                archive.writestr(zipfile.ZipInfo(mask.name), mask.read_bytes())
        OutputFiles(file).write({file.name: buffer.getvalue()})

    def _header(self, case: str) -> MaskHeader | None:
        """Return the mask's header, or rebuild it from the table, because many editors drop the header's text."""
        if header := read_mask_header(self.mask(case)):
            return header
        row = self._earlier.get(case, {})
        if not (edition := written_edition(row.get("labels", ""))):
            return None
        unprepared = tuple(word for word in row.get("unreliable", "").split() if word != "ET")
        return MaskHeader(edition, self._scans.get(case, ""), "", "", tuple(row.get("absent", "").split()), unprepared)

    def _read(self, case: str) -> _StoredMask | None:
        """Read a case's mask, or return None if it is absent or damaged."""
        try:
            volume = Volume.read(self.mask(case))
        except MMSCAError:
            return None
        if not (header := self._header(case)):
            raise MMSCAError(f"{volume.path} is not from mmsca predict, so it stays. Move it, or choose another -o.")
        return _StoredMask(header, volume)

    def _clear(self, case: str, origin: tuple[str, str]) -> None:
        """Make room for a new mask. One of other scans or models is moved aside, as this run does not remake it."""
        mask, stored = self.mask(case), self._read(case)
        if stored and stored.corrected:
            raise MMSCAError(f"{mask} was edited during this run, so it stays.")
        if stored and stored.header.origin == origin:
            return  # Only an extra output was missing, and the others are still valid.
        if read_mask_header(mask):
            for file in (self._extra(case, kind) for kind in _ENDINGS):
                if file.exists():
                    OutputFiles(file, move_others=True).remove(file.name)
        if mask.exists():
            move_to_replaced(self.path, [mask.name])
            self.replaced.append(mask.name)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _read_rows(table: Path, cases: Collection[str]) -> dict[str, dict[str, str]]:
    """Return the table's rows by case, even after a spreadsheet has saved it and turned `001` into `1`."""
    case_names = {patient_key(case): case for case in cases} | {case: case for case in cases}
    with suppress(MMSCAError, FileNotFoundError):
        if table_rows := read_table(table, lambda row: {"case", "labels"} <= set(row)):
            header, *lines = (cells for _, cells in table_rows)
            rows = [{name: cell for name, cell in zip(header, cells, strict=False) if name} for cells in lines]
            named = {row["case"].removeprefix("'"): row for row in rows if row.get("case")}
            return {case_names.get(case, case): row for case, row in named.items()}
    return {}


def require_submittable(cases: Collection[str], file: Path) -> None:
    """Refuse what the challenge's validator would: each name must end in its case's ID, and no ID may recur."""
    if file.suffix != ".zip":
        raise MMSCAError(f"--submission is a .zip file, not {file}.")
    OutputFiles(file).require_free([file.name])
    ids = {case: match[0] for case in cases if edition_of(case) and (match := _CASE_ID.search(case))}
    if unnamed := set(cases) - ids.keys():
        raise MMSCAError(f"A submission needs names such as BraTS-GLI-00001-000, not {format_names(unnamed, limit=3)}.")
    uses = Counter(ids.values())
    if repeated := [case for case in cases if uses[ids[case]] > 1]:
        raise MMSCAError(
            f"The validator would take these for one: {format_names(repeated, limit=4)}. Submit one task at a time."
        )
