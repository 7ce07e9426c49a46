"""What a study was made from, and whether its results still stand for that."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mmmsca.brats.records import SOURCES_FILE
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json, read_whole_json, write_json
from nnunet_mmmsca.machine import PACKAGES, describe_software
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.runs import Run
from nnunet_mmmsca.study.workspace import Workspace

FORMAT = 1


def write_record(workspace: Workspace, runs: Sequence[Run], options: StudyOptions) -> dict[str, Any]:
    """Refuses results that were trained on other folds or with other plans than those in the folder now."""
    sources = {case: entry["sha256"] for case, entry in read_json(workspace.raw / SOURCES_FILE).items()}
    splits = workspace.preprocessed / "splits_final.json"
    record: dict[str, Any] = {
        "format": FORMAT,
        "data_sha256": _digest(sources),
        "splits_sha256": _digest([{side: sorted(cases) for side, cases in fold.items()} for fold in read_json(splits)]),
        "settings": _changed(asdict(options), asdict(StudyOptions())) | {"trainers": list(options.trainers)},
        "software": describe_software(*PACKAGES),
    }
    earlier = read_whole_json(file := workspace.root / "study.json") or record
    if earlier["splits_sha256"] != record["splits_sha256"] and any(workspace.results.glob("*/*/checkpoint_*.pth")):
        raise MMSCAError(
            f"{splits} has changed since the study's models were trained. Restore it, or choose another -o."
        )
    for model in dict.fromkeys(each.model for run in runs for each in (run, run.pretraining) if each):
        _require_same_plans(model, workspace)
    write_json(file, record)
    return record


def _require_same_plans(model: Path, workspace: Workspace) -> None:
    """nnU-Net copies the plans and dataset.json into a model's folder when a fold starts."""
    _, plans, name = model.name.split("__")
    trained = [read_whole_json(model / file) for file in ("plans.json", "dataset.json")]
    if None in trained or not any(model.glob("fold_*/checkpoint_*.pth")):
        return
    current = [read_json(workspace.preprocessed / file) for file in (f"{plans}.json", "dataset.json")]
    before, now = (
        PlansManager(planned).get_configuration(name).configuration | {"labels": dataset["labels"]}
        for planned, dataset in (trained, current)
    )
    if changed := sorted((_changed(before, now) | _changed(now, before)).keys() - {"inherits_from"}):
        raise MMSCAError(
            f"{model} was trained with another {', '.join(changed)} than {workspace.preprocessed} now has. "
            "Restore that, and give the new settings a configuration of their own for -c."
        )


def _changed(values: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    """As JSON holds them. Of a path only its name is kept, because a report is passed on."""
    values, others = (json.loads(json.dumps(each, default=lambda path: path.name)) for each in (values, others))
    return {key: value for key, value in values.items() if value != others.get(key)}


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
