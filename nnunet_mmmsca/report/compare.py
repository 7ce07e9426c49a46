"""`mmsca compare`: score nnU-Net results folders, and write the report's files."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jinja2
import pandas as pd

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.report import experiments, figures, summary, tables
from nnunet_mmmsca.report.comparison import Comparison, score_models
from nnunet_mmmsca.report.figures import RenderedFigure
from nnunet_mmmsca.report.methods import Sentence, describe_methods
from nnunet_mmmsca.scoring.cross_validation import read_cross_validations, renamed, require_same_dataset
from nnunet_mmmsca.utils.files import JsonObject, PathLike, as_paths
from nnunet_mmmsca.utils.output_files import OutputFiles
from nnunet_mmmsca.utils.tables import Table, aligned, escape_latex, escape_markdown, markdown_table, to_csv

ExtraFile = Literal["grid.csv", "test.csv", "subsets.csv"]
log = logging.getLogger(__name__)

_PAGES = ("tables.tex", "methods.tex", "references.bib", "report.md", "report.html", "scans.html")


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
    methods: Sequence[Sentence]
    cautions: Sequence[str]
    sections: Sequence[Table | RenderedFigure]
    cases: Table
    scans: RenderedFigure  # On a separate page, so that the report can be shared without patients' scans.


@dataclass(frozen=True)
class Results:
    """A written report. It can be used as the path of `report.html`.

    Attributes:
        path: That of `report.html`.
        scores: One row for each model, seed, case and region, as in `cases.csv`.
        summary: One row for each model: its Dice by region, the `Mean` of those, and its `difference` from the
            baseline with the interval's `low` and `high`, the `p` and the `verdict`.
    """

    path: Path
    scores: pd.DataFrame
    summary: pd.DataFrame

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


def compare(
    folders: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    reference: PathLike | None = None,
    folds: Sequence[int] | None = None,
    seeds: bool = False,
    allow_different_datasets: bool = False,
    rule: str | None = None,
    names: Sequence[str] = (),
) -> Results:
    """Compare cross-validated models with the first, and write a report.

    Args:
        folders: nnU-Net's `Trainer__plans__configuration` folders.
        output: The report's folder.
        reference: The reference masks, if they have moved.
        folds: By default, those that every model has finished.
        seeds: Whether folders whose names differ only in a final `_seedN` are repetitions of one model.
        allow_different_datasets: Whether the models may have been trained on different cases or labels.
        rule: The year or edition whose scoring rule applies, in place of the data's own.
        names: What to call each model.

    Example:
        compare(["nnUNetTrainer__nnUNetPlans__2d", "MMSCATrainer__nnUNetPlans__2d"], "report").summary
    """
    files = OutputFiles((output := Path(output)) / "cases.csv")
    files.require_free(["cases.csv", *_PAGES])
    moved = Path(reference) if reference else None
    models = read_cross_validations(as_paths(folders), folds=folds, reference=moved, seeds=seeds, rule=rule)
    if not allow_different_datasets:
        require_same_dataset(models)
    if names:
        own = list(dict.fromkeys(model.name for model in models))
        if not len(set(names)) == len(names) == len(own):
            raise MMSCAError(f"--names needs a different name for each of {', '.join(own)}.")
        models = renamed(models, dict(zip(own, names, strict=True)))
    files.write(render_report(comparison := score_models(models, output, seeds=seeds)))
    return announce(comparison, output)


def announce(comparison: Comparison, folder: Path) -> Results:
    """Log the verdicts and the main table of the report in `folder`, and return its results."""
    table = tables.dice(comparison)
    verdicts = [f"{verdict.headline} {verdict.evidence}" for verdict in summary.verdicts(comparison)]
    lines = aligned([table.header, *table.rows])
    log.info("\n%s\n", "\n".join(["Dice, mean ± SD over cases:", *lines, "", *verdicts, *summary.cautions(comparison)]))
    rows = {name: comparison.by_case(name, "dice").mean().to_dict() for name in comparison.names}
    for name, (*_, gain) in comparison.differences.items():
        rows[name] |= {
            "difference": gain.mean,
            "low": gain.low,
            "high": gain.high,
            "p": gain.p,
            "verdict": gain.verdict,
        }
    return Results(folder / "report.html", comparison.runs, pd.DataFrame.from_dict(rows, orient="index"))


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
            tables.dice(comparison),
            tables.median_dice(comparison),
            experiments.ablation(comparison),
            experiments.rivals(comparison),
            experiments.seeds(comparison),
            *extras,
            experiments.few_labels(comparison),
            experiments.label_efficiency(comparison),
            figures.dice_against_time(comparison),
            tables.differences(comparison),
            figures.paired_differences(comparison),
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
        methods=list(describe_methods(comparison)),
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
