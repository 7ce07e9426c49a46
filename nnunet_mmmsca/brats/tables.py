"""Reading the tables that describe cases: a user's list of paths, BraTS's name mappings, and BIDS's label names."""

import csv
import io
import itertools
import logging
import math
import re
import zipfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from charset_normalizer import from_path

from nnunet_mmmsca.brats.editions import CHANNELS, edition_of, official_name
from nnunet_mmmsca.brats.layouts import CaseFiles
from nnunet_mmmsca.brats.names import image_stem, is_case_name, patient_of, role_of_folder_or_column
from nnunet_mmmsca.errors import MMSCAError, raise_if_any

log = logging.getLogger(__name__)

MAX_TABLE_BYTES = 2**25
MAX_VISITS = 20
_ID = "(u?id|identifier|no|nr|nbr|num|number|code|key|label)?"
_KEYS = {
    "case": r"(case|scan|name)?(id)?",
    "visit": r"(visit|session|ses|timepoint)(id|no|nr|number)?",
    # The columns that can name the patient, in order of preference.
    "patient": r"patient(id)?",
    "record": rf"(mrn|medicalrecord|nhs|hospital(?=[in])){_ID}",
    "participant": rf"(participant|patient|person|pat|pt){_ID}|pid",
    "subject": rf"(subject|subj){_ID}",
    "patient name": r"(patients?|participant|subject)name",
}
_PATIENT_KEYS = list(_KEYS)[2:]
_QUOTES = '"“”'  # Windows puts them around a copied path.
_NO_VALUE = ("", "NA", "N/A", "NAN", "NULL", "NONE", "-")


@dataclass(frozen=True)
class Aliases:
    """One row of a name mapping: a scan's names in each year, and its patient's ID at the hospital, if given."""

    names: tuple[str, ...]
    grade: str | None
    patient: str | None = None


def read_paths(file: Path) -> list[CaseFiles]:
    """Read a CSV with one case per row. Paths are relative to the file's folder."""
    columns, rows = _read_cases(file)
    name_column = next((key for key in ("case", "subject") if key in columns), None)
    patient_columns = [key for key in _PATIENT_KEYS if key in columns and (key != name_column or "visit" in columns)]
    patients, above = _patients([[cells.get(key, "") for key in patient_columns] for _, cells in rows])
    groups, problems = [], []
    for (line, written), patient, patient_above in zip(rows, patients, above, strict=True):
        cells = {key: cell for key, cell in written.items() if cell.upper() not in _NO_VALUE}
        name = cells.get(name_column) if name_column else None
        if name_column != "case" and (name := name or patient) and "visit" in cells:
            name = f"{name}_{cells['visit']}"
        if not name or not is_case_name(name):
            problems.append(f"{file}, line {line}: a case needs a name that a file can have, not {name or ''!r}.")
            continue
        paths = {role: [file.parent / cell.replace("\\", "/")] for role, cell in cells.items() if role not in _KEYS}
        groups.append(CaseFiles(official_name(name), file, paths, patient, patient_above))
    raise_if_any(problems)
    return groups


def _patients(rows: list[list[str]]) -> tuple[list[str | None], list[str | None]]:
    """Return each row's certain patient and its possible one. `rows` hold the cells that can name a patient.

    Merged cells leave a patient's later rows blank. That is certain if the first row names one and no name recurs.
    """
    filled = [[(at, cell) for at, cell in enumerate(row) if cell.upper() not in _NO_VALUE] for row in rows]
    # A row that lacks the preferred column's value takes it from a row with the same value in another column.
    best = {(at, patient_key(cell)): cells[0][1] for cells in filled for at, cell in cells[1:]}
    named = [best.get((cells[0][0], patient_key(cells[0][1])), cells[0][1]) if cells else None for cells in filled]
    above: list[str | None] = []
    for row, patient in zip(rows, named, strict=True):
        above.append(patient if any(row) or not above else above[-1])
    given, visits = [patient_key(patient) for patient in named if patient], Counter(filter(None, above))
    if rows and any(rows[0]) and len(set(given)) == len(given) and max(visits.values(), default=0) <= MAX_VISITS:
        return above, [None] * len(rows)
    return named, above


def patient_key(patient: str) -> str:
    """Normalise a patient ID for comparison. A spreadsheet turns `001` into `1`, and pandas into `1.0`."""
    return re.sub(r"(?<![\d.])0+(?=\d)|\.0$", "", " ".join(patient.casefold().split()))


def read_name_mapping(file: Path) -> list[Aliases]:
    """Return the BraTS names on each line, which are of one scan. They are distinctive ASCII, so any dialect works."""
    rows = []
    for line in _text(file).splitlines():
        words = re.findall(r"[\w-]+", line, re.ASCII)
        if names := tuple(official_name(word) for word in words if edition_of(word)):
            rows.append(Aliases(names, next((w.upper() for w in words if w.upper() in ("HGG", "LGG")), None)))
    if not rows:
        raise MMSCAError(f"{file} names no BraTS case. If it is not the official file, save it as CSV UTF-8.")
    return rows


def read_mapping_workbook(file: Path) -> list[Aliases]:
    """Read the organisers' `BraTS2023_2017_GLI_Mapping.xlsx`. Its Local ID joins a patient's scans."""
    import openpyxl

    _require_small(file)
    try:
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            header, *lines = ([str(cell or "").strip() for cell in row] for row in book.worksheets[0].values)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise MMSCAError(f"{file} cannot be read as a workbook ({error}). Download it again.") from error
    rows = []
    for line in lines:
        cells = {
            title.casefold(): cell for title, cell in zip(header, line, strict=False) if cell.upper() not in _NO_VALUE
        }
        names = tuple(official_name(cell) for cell in line if cell.upper().startswith("BRATS") and edition_of(cell))
        site, local = (next((cells[t] for t in cells if t.startswith(word)), "") for word in ("site", "local id"))
        patient = patient_of(local) if edition_of(local) else f"{local} of site {site}"
        rows += [Aliases(names, None, patient if any(map(str.isdigit, local)) else None)] if names else []
    if not rows:
        raise MMSCAError(f"{file} names no BraTS case. It should be the organisers' BraTS2023_2017_GLI_Mapping.xlsx.")
    scans = Counter(row.patient for row in rows)  # An ID that many rows share is a note.
    return [row if scans[row.patient] <= MAX_VISITS else replace(row, patient=None) for row in rows]


def find_dseg_table(mask: Path) -> Path | None:
    """Return the BIDS table that names a `dseg` mask's labels: its own, or else that of the nearest folder above."""
    if not (stem := image_stem(mask.name) or "").endswith("_dseg"):
        return None
    entities = set(stem.split("_"))
    tables = (table for folder in mask.parents[:4] for table in sorted(folder.glob("*dseg.tsv"), reverse=True))
    return next((table for table in tables if set(table.stem.split("_")) <= entities), None)


def read_dseg_table(file: Path) -> dict[int, str]:
    table = [row for _, row in read_table(file, lambda row: {"index", "name"} <= set(row)) if any(row)]
    try:
        header, *rows = table
        return {int(row[header.index("index")]): row[header.index("name")] for row in rows}
    except (ValueError, IndexError) as error:
        raise MMSCAError(f"{file} does not have a whole number and a name in the columns index and name.") from error


def read_table(file: Path, is_header: Callable[[list[str]], bool]) -> list[tuple[int, list[str]]]:
    """Return the rows from the header on, with their line numbers. The header shows which separator is in use."""
    text = _text(file)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise MMSCAError(f"{file}, line {reader.line_num}: {error}.") from error
        if rows := list(itertools.dropwhile(lambda numbered: not is_header(numbered[1]), rows)):
            return rows
    return []


def _read_cases(file: Path) -> tuple[dict[str, int], list[tuple[int, dict[str, str]]]]:
    """Return the recognised columns, and each row's line number and cells in those columns."""
    table = read_table(file, _is_header)
    if not table:
        raise MMSCAError(f"{file} has no header like case,t1,t1ce,t2,flair,seg.")
    (line, header), *rows = table
    columns = _columns(header)
    if len(columns) < sum(_column(cell) is not None for cell in header):
        raise MMSCAError(f"{file}, line {line}: two of the columns {header} mean the same.")
    if (unused := [cell for cell in header if cell and not _column(cell)]) and columns.keys().isdisjoint(_PATIENT_KEYS):
        log.warning("%s: not using %s. If one of them names the patient, call it patient.", file, unused)
    cases = [
        (line, row, cells)
        for line, row in rows
        if _columns(row) != columns
        for cells in [{key: row[index].strip(_QUOTES) for key, index in columns.items() if index < len(row)}]
        if any(cell.upper() not in _NO_VALUE for cell in cells.values())
    ]
    too_wide = [line for line, row, _ in cases if any(row[len(header) :])]
    raise_if_any([f"{file}, line {line}: the row has more cells than the header." for line in too_wide])
    return columns, [(line, cells) for line, _, cells in cases]


def _is_header(row: list[str]) -> bool:
    columns = _columns(row).keys()
    return not columns.isdisjoint(("case", *_PATIENT_KEYS)) and not columns.isdisjoint(CHANNELS)


def _columns(row: list[str]) -> dict[str, int]:
    return {key: index for index, cell in enumerate(row) if (key := _column(cell))}


def _column(title: str) -> str | None:
    word = re.sub(r"[^a-z0-9]", "", title.lower()).removesuffix("path").removesuffix("file")
    keys = [key for key, pattern in _KEYS.items() if word and re.fullmatch(pattern, word)]
    return keys[0] if keys else role_of_folder_or_column(word)


def _require_small(file: Path) -> None:
    if file.stat().st_size > MAX_TABLE_BYTES:
        raise MMSCAError(f"{file} is larger than {MAX_TABLE_BYTES >> 20} MiB, which no list of cases is.")


def _text(file: Path) -> str:
    _require_small(file)
    decoded = from_path(file, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf).best()
    if decoded is None:
        raise MMSCAError(f"{file} is not text in an encoding that we read. Save it as CSV UTF-8.")
    return str(decoded)
