"""The two CSV files that describe cases: a user's list of paths, and BraTS's `name_mapping.csv`."""

import csv
import io
import logging
import re
from dataclasses import dataclass
from pathlib import Path

from nnunet_mmmsca.brats.editions import CHANNELS, edition_of, official_name
from nnunet_mmmsca.brats.layouts import Group
from nnunet_mmmsca.brats.names import is_case_name, role_of_collection
from nnunet_mmmsca.errors import MMSCAError, raise_if_any

log = logging.getLogger(__name__)

MAX_TABLE_BYTES = 2**25
_KEYS = {
    "case": r"(case|subject|scan|name)?(id)?",
    "patient": r"patient(id)?",
    "participant": r"participant(id)?|(patient|participant)(no|nr|number)",  # Gives way to a patient.
}
_NO_VALUE = ("", "NA", "N/A", "NAN", "NULL", "NONE", "-")


@dataclass(frozen=True)
class Aliases:
    """One row of `name_mapping.csv`."""

    names: tuple[str, ...]
    grade: str | None


def read_paths(file: Path) -> list[Group]:
    """One case a row. Paths start at the file's folder."""
    (columns, width), rows = _below_header(file)
    groups, problems = [], []
    for line, row in rows:
        cells = {key: cell for key, i in columns.items() if i < len(row) and (cell := row[i]).upper() not in _NO_VALUE}
        name, patient, participant = (cells.pop(key, None) for key in _KEYS)
        patient = patient or participant
        name = name if "case" in columns else patient
        if _columns(row) == columns or not (name or cells):
            continue
        if any(row[width:]):
            problems.append(f"{file}, line {line}: the row has more cells than the header.")
        elif not name or not is_case_name(name):
            problems.append(f"{file}, line {line}: a case needs a name that a file can have, not {name or ''!r}.")
        else:
            paths = {role: [file.parent / Path(cell.replace("\\", "/"))] for role, cell in cells.items()}
            groups.append(Group(official_name(name), file, paths, patient))
    raise_if_any(problems)
    return groups


def read_name_mapping(file: Path) -> list[Aliases]:
    """The BraTS names on a line belong to one scan. They are ASCII and unmistakable, so the dialect does not matter."""
    rows = []
    for line in _text(file, errors="replace").splitlines():
        words = re.findall(r"[\w-]+", line, re.ASCII)
        if names := tuple(official_name(word) for word in words if edition_of(word)):
            rows.append(Aliases(names, next((w.upper() for w in words if w.upper() in ("HGG", "LGG")), None)))
    if not rows:
        raise MMSCAError(f"{file} names no BraTS case. If it is not the official file, save it as CSV UTF-8.")
    return rows


def _below_header(file: Path) -> tuple[tuple[dict[str, int], int], list[tuple[int, list[str]]]]:
    """The header is the first row that names a case and a sequence, and it shows which separator is in use."""
    text = _text(file, errors="strict")
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise MMSCAError(f"{file}, line {reader.line_num}: {error}.") from error
        for index, (line, row) in enumerate(rows):
            columns = _columns(row)
            if columns.keys() & _KEYS.keys() and columns.keys() & set(CHANNELS):
                if len(columns) < sum(_column(cell) is not None for cell in row):
                    raise MMSCAError(f"{file}, line {line}: two of the columns {row} mean the same.")
                unused = [cell for cell in row if cell and not _column(cell)]
                if unused and not columns.keys() & {"patient", "participant"}:
                    log.warning("%s: not using %s. If one of them names the patient, call it patient.", file, unused)
                return (columns, len(row)), rows[index + 1 :]
    raise MMSCAError(f"{file} has no header like case,t1,t1ce,t2,flair,seg. It must be saved as CSV UTF-8.")


def _columns(row: list[str]) -> dict[str, int]:
    return {key: index for index, cell in enumerate(row) if (key := _column(cell))}


def _column(title: str) -> str | None:
    word = re.sub(r"[^a-z0-9]", "", title.lower()).removesuffix("path").removesuffix("file")
    keys = [key for key, pattern in _KEYS.items() if word and re.fullmatch(pattern, word)]
    return keys[0] if keys else role_of_collection(word)


def _text(file: Path, *, errors: str) -> str:
    if file.stat().st_size > MAX_TABLE_BYTES:
        raise MMSCAError(f"{file} is larger than {MAX_TABLE_BYTES >> 20} MiB, which no list of cases is.")
    try:
        return file.read_text("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise MMSCAError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from error
