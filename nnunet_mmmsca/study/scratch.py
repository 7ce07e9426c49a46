"""Training on cases outside any dataset, in a scratch workspace that is kept until the training has finished."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nnunet_mmmsca.brats.cases import Case
from nnunet_mmmsca.brats.dataset_json import ABSENT_KEY, PATIENTS_KEY, UNPREPARED_KEY
from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.inference.model import Preprocessing
from nnunet_mmmsca.nnunet.plans import Experiment
from nnunet_mmmsca.postprocessing.thresholds import THRESHOLDS_KEY
from nnunet_mmmsca.study.workspace import DATASET, Workspace
from nnunet_mmmsca.utils.cache import format_1_digest
from nnunet_mmmsca.utils.files import JsonObject, atomic_folder, read_json, write_json
from nnunet_mmmsca.utils.parallel import map_cases

_PLANS, _CASES = "nnUNetPlans", "cases"
_DATASET_SPECIFIC_KEYS = ("inherits_from", "next_stage", "label_fraction", "pretrained", "set_aside", "patience")
_MAX_AT_ONCE = 4  # Cases preprocessed in parallel. Each needs several float copies in memory.


def scratch_for(output: Path) -> Path:
    return output.absolute().with_name(output.absolute().name + ".unfinished")


def require_free_output(output: Path) -> None:
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise MMSCAError(f"{output} exists, and would be overwritten. Choose another -o.")


def require_named_sequences(planned: Preprocessing) -> None:
    if unnamed := [channel for channel in planned.channels if channel not in CHANNELS]:
        raise MMSCAError(f"Its dataset.json does not say which of {', '.join(CHANNELS)} {unnamed[0]} is.")
    if planned.configuration.previous_stage_name:
        raise MMSCAError("The second stage of a cascade cannot be trained by itself.")


@contextmanager
def scratch_experiment(
    output: Path,
    planned: Preprocessing,
    cases: Sequence[Case],
    save: Callable[[Case, Path], None],
    *,
    name: str,
    entries: JsonObject,
    origin: str,
) -> Iterator[tuple[Workspace, Experiment]]:
    """Yield a workspace whose configuration `name` is the planned one plus `entries`. Folds train on all `cases`.

    A rerun continues if it has the same cases, plans and `origin`. The scratch folder is removed on success.
    """
    inherited = {
        key: value for key, value in planned.configuration.configuration.items() if key not in _DATASET_SPECIFIC_KEYS
    }
    plans = {key: value for key, value in planned.plans.plans.items() if key != THRESHOLDS_KEY}
    plans |= {"dataset_name": DATASET, "plans_name": _PLANS}
    plans["configurations"] = {name: inherited | {"data_identifier": _CASES, **entries}}
    dataset = {
        key: value for key, value in planned.dataset.items() if key not in (PATIENTS_KEY, ABSENT_KEY, UNPREPARED_KEY)
    }
    files, schemes = map_cases(Case.digest, cases, title="Checking"), ", ".join(_as_text(c.scheme) for c in cases)
    digest = format_1_digest(f"({plans}, {dataset}, ({files}, [{schemes}]), '{origin}')")
    workspace = Workspace(scratch_for(output))
    folder = workspace.preprocessed
    with workspace.locked(), _removed_unless_begun(workspace):
        if folder.exists() and read_json(folder / "digest.json") != digest:
            raise MMSCAError(f"{workspace.root} holds a training of other cases or settings. Finish or remove it.")
        if not folder.exists():
            with atomic_folder(folder) as staged:
                (staged / _CASES).mkdir()
                map_cases(lambda c: save(c, staged / _CASES / c.name), cases, title="Preprocessing", limit=_MAX_AT_ONCE)
                write_json(staged / f"{_PLANS}.json", plans)
                write_json(staged / "dataset.json", dataset | {"numTraining": len(cases)})
                write_json(staged / "dataset_fingerprint.json", {})  # nnU-Net only copies it.
                write_json(staged / "digest.json", digest)
                (staged / workspace.preprocessing_record(_CASES).name).touch()
        yield workspace, Experiment.read(folder / f"{_PLANS}.json", name)
    shutil.rmtree(workspace.root)


@contextmanager
def _removed_unless_begun(workspace: Workspace) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if not workspace.preprocessed.exists():
            shutil.rmtree(workspace.root)
        raise


def _as_text(scheme: LabelScheme | None) -> str:
    """Write a label scheme as format 1 did for its digest, so that an unfinished training continues."""
    if scheme is None:
        return "None"
    return (
        f"Scheme(name={scheme.name!r}, labels={scheme.labels}, regions={scheme.regions}, ignored={scheme.ignored}, "
        f"painted={scheme.regions_class_order})"
    )
