"""Keeps users' text as text in Markdown and in spreadsheets. Jinja does the same for HTML."""

import re

import pandas as pd

# An underscore between two letters or digits cannot start emphasis, so case names stay readable.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")


def markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.splitlines()))


def to_csv(table: pd.DataFrame) -> str:
    """A spreadsheet would run a cell that starts like a formula, so such a cell gets a leading apostrophe."""
    return table.map(_inert).to_csv(index=False, lineterminator="\n", float_format="%.9g")


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
