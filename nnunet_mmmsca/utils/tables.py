"""Text tables, number formats, and escaping of users' text for Markdown, LaTeX and spreadsheets."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `mmsca status` must answer at once.
    import pandas as pd

# An underscore between two letters or digits cannot start emphasis, so case names stay readable.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # After a row's end these would be its options.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "×": r"$\times$", "±": r"$\pm$", "−": "$-$", "–": "--"}
)


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # The others hold numbers.

    @property
    def name(self) -> str:
        """Its anchor on the page, and its label in LaTeX."""
        return re.sub(r"[^a-z0-9]+", "-", self.title.partition(" from ")[0].lower()).strip("-")


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---" if index < text_columns else "---:" for index in range(len(header))]
    titles, *cells = ([escape_markdown(cell) for cell in row] for row in (header, *rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, rule, *cells))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def format_number(value: float, digits: int) -> str:
    return "" if math.isnan(value) else f"{value:.{digits}f}"


def format_numbers(values: Iterable[float], digits: int = 3) -> list[str]:
    return [format_number(value, digits) for value in values]


def format_shape(values: Sequence[float]) -> str:
    return " × ".join(f"{round(value, 2):g}" for value in values)


def escape_markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.splitlines()))


def escape_latex(text: str) -> str:
    return " ".join(text.splitlines()).translate(_LATEX)


def to_csv(table: pd.DataFrame) -> str:
    """Return the table as CSV. A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    return table.map(_escape_formula).to_csv(index=False, lineterminator="\n", float_format="%.9g")


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
