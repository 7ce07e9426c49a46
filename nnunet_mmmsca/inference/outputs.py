"""The folder that `mmsca predict` writes."""

import hashlib
import itertools
import math
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from nnunet_mmmsca import escaping
from nnunet_mmmsca.brats.editions import Edition
from nnunet_mmmsca.brats.labels import POST_TREATMENT_REGIONS, Tissue
from nnunet_mmmsca.brats.marks import Mark, checksum, read_mark
from nnunet_mmmsca.brats.volumes import Volume, compress
from nnunet_mmmsca.cache import Cache, cache_beside
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import write_bytes
from nnunet_mmmsca.inference.overlay import overlay_png
from nnunet_mmmsca.inference.segmentation import Segmentation
from nnunet_mmmsca.parallel import try_cases

Extra = Literal["probabilities", "disagreement", "overlays"]  # Each has a folder of that name.
_ENDINGS: dict[Extra, str] = {"probabilities": ".nii.gz", "disagreement": ".nii.gz", "overlays": ".png"}
TABLE, REPLACED = "volumes.csv", "replaced"
_NOTES = ("absent", "unreliable")  # Its last columns.


@dataclass(frozen=True)
class _Written:
    mark: Mark
    row: dict[str, Any]


class OutputFolder:
    """Any thread may use it, each for a case of its own."""

    def __init__(self, path: Path, extras: Collection[Extra] = ()) -> None:
        self.path, self.extras = path, extras
        self._rows: dict[str, dict[str, Any]] = {}
        self.replaced: list[str] = []  # The names of the files that were put aside.
        self._drawing = threading.Lock()

    def mask(self, case: str) -> Path:
        return self.path / f"{case}.nii.gz"

    def _extra(self, case: str, kind: Extra) -> Path:
        return self.path / kind / f"{case}{_ENDINGS[kind]}"

    def refuse_to_overwrite(self, cases: Iterable[str], inputs: Iterable[Path]) -> None:
        targets = [path for case in cases for path in (self.mask(case), *(self._extra(case, e) for e in _ENDINGS))]
        taken = {_identity(path) for path in inputs if path.exists()}
        for target in (*targets, self.path / TABLE):
            if target.exists() and _identity(target) in taken and not read_mark(target):
                raise MMSCAError(f"{target} is one of the inputs, and would be overwritten. Choose another -o.")

    def is_current(self, case: str, origin: tuple[str, str]) -> bool:
        mark = read_mark(self.mask(case))
        if (
            not mark
            or (mark.scans, mark.settings) != origin
            or not all(self._extra(case, kind).exists() for kind in self.extras)
        ):
            return False
        if written := self._read(case):
            self._rows[case] = written.row
        return written is not None

    def write(self, case: str, segmentation: Segmentation, *, background: Volume) -> None:
        """The mask goes first and comes back last, so that it never vouches for another run's files."""
        mask, extras = (
            compress(segmentation.mask),
            {e: self._content(e, case, segmentation, background) for e in self.extras},
        )
        self._clear(case, segmentation.origin)
        for kind, content in extras.items():
            (self.path / kind).mkdir(exist_ok=True)
            write_bytes(self._extra(case, kind), content)
        write_bytes(self.mask(case), mask)
        labels = np.asarray(segmentation.mask.dataobj)
        self._rows[case] = _row(case, segmentation.grid, labels, segmentation.edition, segmentation.absent)

    def write_table(self) -> pd.DataFrame:
        """Of every mask of ours in the folder, whichever run made it."""
        names = [path.name.removesuffix(".nii.gz") for path in self.path.glob("*.nii.gz")]
        with cache_beside(self.path / TABLE) as cache:  # Or a loop over single cases would take quadratic time.
            others = [name for name in names if name not in self._rows]
            earlier = try_cases(partial(self._earlier_row, cache), others, title="Measuring")
        rows = [*self._rows.values(), *(row for row in earlier if isinstance(row, dict))]
        table = pd.DataFrame(sorted(rows, key=lambda row: row["case"]))
        if rows:
            table = table[sorted(table, key=_NOTES.__contains__)]
            if (file := self.path / TABLE).exists() and not file.read_bytes().startswith(b"case,labels,"):
                self._put_aside(file)
            write_bytes(self.path / TABLE, escaping.to_csv(table).encode(), shared=True)
        return table

    def _earlier_row(self, cache: Cache, case: str) -> dict[str, Any] | None:
        if not read_mark(mask := self.mask(case)):
            return None
        content = hashlib.sha256(mask.read_bytes()).hexdigest()
        return cache.get((case, content), lambda: (written := self._read(case)) and written.row)

    def _content(self, kind: Extra, case: str, segmentation: Segmentation, background: Volume) -> bytes:
        if kind != "overlays":
            return compress(getattr(segmentation, kind))
        cavity = Tissue.CAVITY in segmentation.edition.labels.values()
        tissues = segmentation.tissues * (cavity or segmentation.tissues != Tissue.CAVITY.value)
        with self._drawing:
            return overlay_png(background, tissues, title=case, cavity=cavity)

    def _read(self, case: str) -> _Written | None:
        """None unless the mask is whole, ours, and as we wrote it."""
        try:
            mark = read_mark(self.mask(case))
            volume = Volume.read(self.mask(case)) if mark else None
        except MMSCAError:
            return None
        if not mark or not volume or checksum(volume.voxels) != mark.checksum:
            return None
        return _Written(mark, _row(case, volume, volume.voxels, mark.edition, mark.absent))

    def _clear(self, case: str, origin: tuple[str, str]) -> None:
        """A mask of other scans or models, or that someone made or corrected, is work that this run does not redo."""
        mask, written = self.mask(case), self._read(case)
        if written and (written.mark.scans, written.mark.settings) == origin:
            return  # Only an extra was lacking, and the others still hold.
        if read_mark(mask):
            for kind in _ENDINGS:
                self._extra(case, kind).unlink(missing_ok=True)
        if mask.exists():
            self._put_aside(mask)

    def _put_aside(self, file: Path) -> None:
        names = (self.path / REPLACED / str(number) / file.name for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        aside.parent.mkdir(parents=True, exist_ok=True)
        file.rename(aside)
        self.replaced.append(file.name)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _row(case: str, grid: Volume, labels: np.ndarray, edition: Edition, absent: Sequence[str]) -> dict[str, Any]:
    flat = labels.ravel(order="K")
    counts, millilitres = (
        np.bincount(flat[flat != 0], minlength=max(edition.labels) + 1),
        math.prod(grid.spacing) / 1000,
    )
    voxels = {tissue: int(counts[value]) for value, tissue in edition.labels.items()}
    notes = dict(zip(_NOTES, (" ".join(absent), "ET" if "T1ce" in absent else ""), strict=True))
    return {"case": case, "labels": edition.name, **notes} | {
        f"{name}_ml": sum(voxels[Tissue(tissue)] for tissue in tissues) * millilitres
        for name, tissues in POST_TREATMENT_REGIONS.items()
        if voxels.keys() >= set(tissues)
    }
