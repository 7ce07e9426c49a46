"""Keeps users' text as text in Markdown, LaTeX and spreadsheets. Jinja does the same for HTML."""

import re

import pandas as pd

# An underscore between two letters or digits cannot start emphasis, so case names stay readable.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # After a row's end these would be its options.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "×": r"$\times$", "±": r"$\pm$", "−": "$-$", "–": "--"}
)


def markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.splitlines()))


def latex(text: str) -> str:
    return " ".join(text.splitlines()).translate(_LATEX)


def to_csv(table: pd.DataFrame) -> str:
    """A spreadsheet would run a cell that starts like a formula, so such a cell gets a leading apostrophe."""
    return table.map(_inert).to_csv(index=False, lineterminator="\n", float_format="%.9g")


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
