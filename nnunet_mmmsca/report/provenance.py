"""What the results were made from, and on."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from nnunet_mmmsca.machine import read_setups
from nnunet_mmmsca.report.comparison import Comparison
from nnunet_mmmsca.report.tables import Table


def table(comparison: Comparison, record: Mapping[str, Any]) -> Table:
    """`record` is a study's, if there is one."""
    models = [model for repeats in comparison.repeats.values() for model in repeats if not model.is_ensemble]
    runs = [read_setups(model.folder / f"fold_{fold}") for model in models for fold in comparison.folds]
    rows = []
    if record:
        settings = "; ".join(
            f"{key} {json.dumps(value, ensure_ascii=False)}" for key, value in record["settings"].items()
        )
        rows += [["Data", record["data_sha256"]], ["Splits", record["splits_sha256"]], ["Settings", settings]]
        rows += [["Report made with", record["software"]]]
    for key, title in (("software", "Trained with"), ("hardware", "Trained on")) if record or any(runs) else ():
        uses = Counter(value for setups in runs for value in sorted({s[key] for s in setups}) or ["Not recorded"])
        rows += [[title, f"{value} ({count} of {len(runs)} runs)"] for value, count in uses.items()]
    caption = "The SHA-256 of the data covers the name and the files of every case." if record else ""
    return Table("Provenance", caption, ["Subject", "Record"], rows, text_columns=2)
