"""From results folders to `report.html`, `report.md` and `cases.csv`."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from nnunet_mmmsca.files import write_text
from nnunet_mmmsca.report import escaping
from nnunet_mmmsca.report.content import build_report
from nnunet_mmmsca.report.models import read_models, shared_folds
from nnunet_mmmsca.report.scoring import score_models


def compare(
    folders: Sequence[Path], output: Path, *, reference: Path | None = None, folds: Sequence[int] | None = None
) -> Path:
    """Compare cross-validated models with the first, and return the path of `report.html`.

    Example:
        compare([Path("nnUNetTrainer__nnUNetPlans__2d"), Path("MMSCATrainer__nnUNetPlans__2d")], Path("report"))
    """
    models = read_models(folders)
    folds = shared_folds(models, folds)
    scores = score_models(models, folds, reference=reference)
    report = build_report(models, folds, scores)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("nnunet_mmmsca.report"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["md"] = escaping.markdown
    output.mkdir(parents=True, exist_ok=True)
    write_text(output / "cases.csv", escaping.to_csv(scores))
    for name in ("report.md", "report.html"):
        write_text(output / name, templates.get_template(name).render(report=report))
    return output / "report.html"
