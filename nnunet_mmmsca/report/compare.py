"""`mmsca compare`: score nnU-Net results folders, and write the report's files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jinja2
import pandas as pd

from nnunet_mmmsca.report import experiments, figures, summary, tables
from nnunet_mmmsca.report.comparison import Comparison, score_models
from nnunet_mmmsca.report.figures import RenderedFigure
from nnunet_mmmsca.scoring.cross_validation import read_cross_validations, require_same_dataset
from nnunet_mmmsca.utils.files import JsonObject
from nnunet_mmmsca.utils.output_files import OutputFiles
from nnunet_mmmsca.utils.tables import Table, escape_latex, escape_markdown, markdown_table, to_csv

ExtraFile = Literal["grid.csv", "test.csv", "subsets.csv"]
_PAGES = ("tables.tex", "report.md", "report.html", "scans.html")


@dataclass(frozen=True)
class ExtraResults:
    """The scores and tables of an additional experiment: a grid, a test set or subsets of the sequences."""

    file: ExtraFile
    rows: pd.DataFrame
    tables: Sequence[Table]


@dataclass(frozen=True)
class Report:
    title: str
    verdicts: Sequence[summary.Conclusion]
    method: str
    scope: str
    cautions: Sequence[str]
    sections: Sequence[Table | RenderedFigure]
    cases: Table
    scans: RenderedFigure  # On a separate page, so that the report can be shared without patients' scans.


def compare(
    folders: Sequence[Path],
    output: Path,
    *,
    reference: Path | None = None,
    folds: Sequence[int] | None = None,
    seeds: bool = False,
    allow_different_datasets: bool = False,
    rule: str | None = None,
) -> Path:
    """Compare cross-validated models with the first, and return the path of `report.html`.

    With `seeds`, folders whose names differ only in a final `_seedN` are repetitions of one model.

    Example:
        compare([Path("nnUNetTrainer__nnUNetPlans__2d"), Path("MMSCATrainer__nnUNetPlans__2d")], Path("report"))
    """
    files = OutputFiles(output / "cases.csv")
    files.require_free(["cases.csv", *_PAGES])
    models = read_cross_validations(folders, folds=folds, reference=reference, seeds=seeds, rule=rule)
    if not allow_different_datasets:
        require_same_dataset(models)
    files.write(render_report(score_models(models, output, seeds=seeds)))
    return output / "report.html"


def render_report(
    comparison: Comparison, extras: Sequence[ExtraResults] = (), *, record: JsonObject | None = None
) -> dict[str, bytes]:
    """Return the content of each of the report's files, by its path within the report's folder."""
    if (scores := experiments.gather_subsets(comparison)) is not None:
        extras = [*extras, ExtraResults("subsets.csv", scores, experiments.missing_sequences(scores, comparison.cases))]
    report = _build(comparison, [table for extra in extras for table in extra.tables], record or {})
    rows: dict[str, pd.DataFrame] = {"cases.csv": comparison.runs, **{extra.file: extra.rows for extra in extras}}
    rendered = [each for each in (*report.sections, report.scans) if isinstance(each, RenderedFigure)]
    templates = _templates()
    return (
        {name: to_csv(table).encode() for name, table in rows.items()}
        | {f"figures/{each.name}.{kind}": getattr(each, kind) for each in rendered for kind in ("svg", "pdf")}
        | {name: templates.get_template(name).render(report=report).encode() for name in _PAGES}
    )


def _build(comparison: Comparison, extras: Sequence[Table], record: JsonObject) -> Report:
    with figures.figure_style():
        sections = [
            experiments.ablation(comparison),
            experiments.rivals(comparison),
            experiments.seeds(comparison),
            *extras,
            experiments.few_labels(comparison),
            experiments.label_efficiency(comparison),
            figures.dice_against_time(comparison),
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
            figures.learning_curves(comparison),
            figures.precision_and_recall_by_epoch(comparison),
            figures.precision_recall_curves(comparison),
            tables.costs(comparison),
            tables.settings(comparison),
            tables.provenance(comparison, record),
        ]
        scans = figures.overlays(comparison)
    return Report(
        title=f"Cross-validation on {comparison.baseline.folder.plans['dataset_name']}",
        verdicts=summary.verdicts(comparison),
        method=summary.method(comparison),
        scope=summary.scope(comparison),
        cautions=summary.cautions(comparison),
        sections=[
            each for each in sections if isinstance(each, RenderedFigure) or (isinstance(each, Table) and each.rows)
        ],
        cases=tables.per_case(comparison),
        scans=scans,
    )


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("nnunet_mmmsca.report"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"md": escape_markdown, "md_table": markdown_table, "tex": escape_latex}
    templates.tests["table"] = lambda section: isinstance(section, Table)
    return templates
