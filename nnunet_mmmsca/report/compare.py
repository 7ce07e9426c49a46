"""From results folders to the report's files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import jinja2
import pandas as pd

from nnunet_mmmsca import escaping
from nnunet_mmmsca.files import write_bytes, write_text
from nnunet_mmmsca.report import drawing, experiments, few_labels, figures, provenance, subsets, summary, tables
from nnunet_mmmsca.report.comparison import Comparison, gather
from nnunet_mmmsca.report.drawing import Picture
from nnunet_mmmsca.report.overlays import overlays
from nnunet_mmmsca.report.tables import Table

ExtraFile = Literal["grid.csv", "test.csv", "subsets.csv"]
_EXTRA_HEADERS = (b"model,optimizer,", b"model,folder,", b"model,case,sequences,")


@dataclass(frozen=True)
class Extra:
    """The scores of a further experiment."""

    file: ExtraFile
    rows: pd.DataFrame
    tables: Sequence[Table]


@dataclass(frozen=True)
class Report:
    title: str
    verdicts: Sequence[summary.Verdict]
    method: str
    scope: str
    cautions: Sequence[str]
    sections: Sequence[Table | Picture]
    cases: Table


def compare(
    folders: Sequence[Path],
    output: Path,
    *,
    reference: Path | None = None,
    folds: Sequence[int] | None = None,
    seeds: bool = False,
) -> Path:
    """Compare cross-validated models with the first, and return the path of `report.html`.

    With `seeds`, folders whose names differ only in a final `_seedN` are repetitions of one model.

    Example:
        compare([Path("nnUNetTrainer__nnUNetPlans__2d"), Path("MMSCATrainer__nnUNetPlans__2d")], Path("report"))
    """
    return write_report(gather(folders, output, reference=reference, folds=folds, seeds=seeds), output)


def write_report(
    comparison: Comparison, output: Path, extras: Sequence[Extra] = (), *, record: Mapping[str, Any] | None = None
) -> Path:
    if (scores := subsets.gather_subsets(comparison)) is not None:
        extras = [*extras, Extra("subsets.csv", scores, subsets.tables(scores, comparison.cases["patient"]))]
    report = _build(comparison, [table for extra in extras for table in extra.tables], record or {})
    for stale in get_args(ExtraFile):
        if (file := output / stale).exists() and file.read_bytes().startswith(_EXTRA_HEADERS):
            file.unlink()  # An earlier report's would pass for this one's.
    for extra in extras:
        write_text(output / extra.file, escaping.to_csv(extra.rows))
    write_text(output / "cases.csv", escaping.to_csv(comparison.runs))
    _write_figures([section for section in report.sections if isinstance(section, Picture)], output / "figures")
    templates = _templates()
    for name in ("tables.tex", "report.md", "report.html"):
        write_text(output / name, templates.get_template(name).render(report=report))
    return output / "report.html"


def _build(comparison: Comparison, extras: Sequence[Table], record: Mapping[str, Any]) -> Report:
    with drawing.style():
        sections = [
            experiments.ablation(comparison),
            experiments.rivals(comparison),
            experiments.seeds(comparison),
            *extras,
            few_labels.table(comparison),
            few_labels.curve(comparison),
            tables.differences(comparison),
            figures.paired_differences(comparison),
            tables.dice(comparison),
            figures.dice_distribution(comparison),
            tables.hd95(comparison),
            figures.hd95_distribution(comparison),
            tables.lesions(comparison),
            tables.postprocessing(comparison),
            tables.overlap(comparison),
            tables.whole_case(comparison),
            *(tables.by_group(comparison, column) for column in ("fold", "grade", "edition")),
            figures.dice_against_size(comparison),
            overlays(comparison),
            figures.learning_curves(comparison),
            figures.precision_and_recall_by_epoch(comparison),
            figures.precision_recall_curves(comparison),
            tables.costs(comparison),
            tables.settings(comparison),
            provenance.table(comparison, record),
        ]
    return Report(
        title=f"Cross-validation on {comparison.models[0].plans['dataset_name']}",
        verdicts=summary.verdicts(comparison),
        method=summary.method(comparison),
        scope=summary.scope(comparison),
        cautions=summary.cautions(comparison),
        sections=[each for each in sections if isinstance(each, Picture) or (isinstance(each, Table) and each.rows)],
        cases=tables.per_case(comparison),
    )


def _write_figures(pictures: Sequence[Picture], folder: Path) -> None:
    """An earlier report's figure that this one lacks would pass for this one's, so it goes."""
    folder.mkdir(exist_ok=True)
    for kind in ("svg", "pdf"):
        for name in figures.OPTIONAL:
            (folder / f"{name}.{kind}").unlink(missing_ok=True)
        for picture in pictures:
            write_bytes(folder / f"{picture.name}.{kind}", getattr(picture, kind))


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("nnunet_mmmsca.report"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"md": escaping.markdown, "tex": escaping.latex}
    templates.tests["table"] = lambda section: isinstance(section, Table)
    return templates
