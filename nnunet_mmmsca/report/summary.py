"""The report's summary: the verdicts, the method and data behind them, and the cautions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nnunet_mmmsca.brats.dataset_json import ABSENT_KEY, MAPPED_KEY, UNPREPARED_KEY, read_conversion
from nnunet_mmmsca.brats.patients import HIDDEN_VISITS, MAPPING_ADVICE, find_leaks
from nnunet_mmmsca.brats.splits import FOLDS
from nnunet_mmmsca.errors import format_names
from nnunet_mmmsca.nnunet.config import Schedule
from nnunet_mmmsca.report.comparison import Comparison
from nnunet_mmmsca.scoring.cross_validation import CrossValidation
from nnunet_mmmsca.scoring.statistics import MAX_SEEDS, Difference, format_difference
from nnunet_mmmsca.utils.tables import format_shape

_HEADLINES = {
    "better": "{model} is better than {baseline}.",
    "worse": "{model} is worse than {baseline}.",
    "equivalent": "{model} is equivalent to {baseline}, within half a Dice point.",
    "undecided": "{model} against {baseline} is undecided.",
}


@dataclass(frozen=True)
class Conclusion:
    kind: str
    headline: str
    evidence: str


def verdicts(comparison: Comparison) -> list[Conclusion]:
    result, baseline = [], comparison.names[0]
    for name, (*_, difference) in comparison.differences.items():
        regions = ", ".join(comparison.mean_regions)
        evidence = f"The difference in mean Dice ({regions}) is {format_difference(difference, ' points')}."
        headline = _HEADLINES[difference.verdict].format(model=name, baseline=baseline)
        if len(comparison.folds) * min(len(comparison.repeats[each]) for each in (name, baseline)) == 1:
            if difference.mean > 0:
                scored = "higher than"
            elif difference.mean < 0:
                scored = "lower than"
            else:
                scored = "the same as"
            headline = f"This run of {name} scored {scored} {baseline}'s."
            evidence += (
                " One run is no verdict on a method, because two runs of one model differ too. Add folds or seeds."
            )
        elif math.isnan(difference.low):
            evidence += " There are too few patients for an interval."
        elif difference.verdict in ("better", "worse"):
            least = 100 * min(abs(difference.low), abs(difference.high))
            evidence += f" So it is {difference.verdict} by at least {least:.1f} points, allowing for chance."
        elif difference.verdict == "undecided":
            evidence += f" The interval allows a tie, and also a gap of more than half a point. {_outlook(difference)}"
        result.append(Conclusion(difference.verdict, headline, evidence))
    return result


def _outlook(difference: Difference) -> str:
    if difference.seeds_to_settle:
        return f"If this difference holds, about {difference.seeds_to_settle} seeds of each would probably settle it."
    return f"Even {MAX_SEEDS} seeds of each would probably not settle it on these patients."


def method(comparison: Comparison) -> str:
    if not (count := len(comparison.gains)):
        return ""
    parts = ["A point is 0.01 Dice."]
    if not all(math.isnan(by_region[-1].low) for by_region in comparison.differences.values()):
        units = "the folds, seeds and patients" if "seed" in comparison.runs else "the folds, each of which is one run"
        widened = f", widened to {100 - 5 / count:.3g}% because {count} models are compared with the baseline"
        parts.append(
            f"In brackets is the paired 95% t-interval over {units}{widened if count > 1 else ''}; "
            "it alone decides the verdict. Models are equivalent if it lies within ±0.5 points."
        )
    if "seed" in comparison.runs:
        parts.append("Scores are means over the seeds. Curves and pictures are the first seed's.")
    return " ".join(parts)


def scope(comparison: Comparison) -> str:
    baseline, cases = comparison.baseline, comparison.cases
    patients = cases["patient"].nunique()
    scans = f"{len(cases)} scans of " if len(cases) > patients else ""
    has_stock = any(name.startswith("StockTrainer") for name in comparison.names)
    stock = " StockTrainer is nnU-Net's own network and training." if has_stock else ""
    shorter = "".join(
        f" By design, {model.name} trains for {model.share_of_steps:.0%} of the schedule's steps."
        for model in comparison.models
        if model.share_of_steps < 1
    )
    spacing = format_shape(baseline.folder.plans["original_median_spacing_after_transp"])
    return (
        f"{scans}{patients} {'phantoms' if baseline.folder.dataset.get('synthetic') else 'patients'} at "
        f"{spacing} mm, in {_format_folds(comparison.folds)}. "
        f"Each was segmented by the one fold that did not train on it.{stock}{shorter}"
    )


def cautions(comparison: Comparison) -> list[str]:
    """Return a sentence for each thing that limits what the report shows."""
    return [*_data_cautions(comparison), *_training_cautions(comparison.models)]


def _data_cautions(comparison: Comparison) -> Iterator[str]:
    models, baseline, cases = comparison.models, comparison.baseline, set(comparison.cases.index)
    if any(model.folder.dataset.get("synthetic") for model in models):
        yield "The data is synthetic. These scores show that the pipeline runs, and nothing about real scans."
    hidden = {edition.name for edition in HIDDEN_VISITS} & set(comparison.cases["edition"])
    if hidden and not baseline.folder.dataset.get(MAPPED_KEY):
        yield MAPPING_ADVICE
    if baseline.splits and (leaked := find_leaks(baseline.splits, baseline.recorded_patients)):
        yield f"The folds leak patients, in {len(leaked)} places, which inflates the scores. {leaked[0]}"
    if baseline.raw_dataset and (skipped := read_conversion(baseline.raw_dataset)["skipped"]):
        yield f"The conversion skipped {len(skipped)} bad cases: {format_names(skipped, limit=5)}."
    if absent := baseline.folder.dataset.get(ABSENT_KEY, {}).keys() & cases:
        yield f"{len(absent)} cases lack a sequence, and every model was given zeros for it."
    if unprepared := baseline.folder.dataset.get(UNPREPARED_KEY, {}).keys() & cases:
        yield f"{len(unprepared)} cases have their skull or misaligned sequences: {format_names(unprepared, limit=5)}."
    if len({model.trained_on for model in models}) > 1:
        datasets = "; ".join(f"{model.name} on {model.trained_on}" for model in models)
        yield f"The models were trained on different datasets, which may explain any difference: {datasets}."
    expected = {*range(len(baseline.splits) if baseline.splits else FOLDS), *(f for m in models for f in m.finished)}
    if missing := sorted(expected - set(comparison.folds)):
        unfinished = [model.name for model in models if not model.finished.keys() >= set(missing)]
        reason = f" Unfinished: {', '.join(unfinished)}." if 0 < len(unfinished) < len(models) else ""
        yield f"This cross-validation is incomplete: it leaves out {_format_folds(missing)}.{reason}"


def _training_cautions(models: Sequence[CrossValidation]) -> Iterator[str]:
    steps = sorted({schedule.steps for model in models for schedule in model.schedules})
    full_steps = sorted({schedule.steps / model.share_of_steps for model in models for schedule in model.schedules})
    if full_steps and full_steps[-1] > 1.01 * full_steps[0] + max(map(_rounding, models)):
        yield f"The schedules are unequal, from {steps[0]:,} to {steps[-1]:,} training steps."
    for model in models:
        logged = model.history.groupby("fold")["epoch"].max()
        if (
            model.schedules
            and (early := logged[logged < min(schedule.num_epochs for schedule in model.schedules)]).size
        ):
            yield f"The log of {model.name} ends before its schedule in {_format_folds([int(f) for f in early.index])}."
    aside = [model.name for model in models if any(fold.set_aside_loss() is not None for fold in model.fold_folders)]
    if 0 < len(aside) < len(models):
        yield f"Only {', '.join(aside)} set some training patients aside, and so trained on fewer."
    if steps and steps[-1] < Schedule().steps:
        yield (
            f"The schedule is short: {steps[-1]:,} training steps, where nnU-Net's own has {Schedule().steps:,}. "
            "Fully trained models may rank differently."
        )


def _rounding(model: CrossValidation) -> float:
    """Return how many steps a shortened schedule may lose by rounding each epoch to a whole number of steps."""
    epochs = max((schedule.num_epochs for schedule in model.schedules), default=0)
    return epochs / model.share_of_steps if model.share_of_steps < 1 else 0


def _format_folds(folds: Sequence[int]) -> str:
    return f"fold{'s' if len(folds) > 1 else ''} {', '.join(map(str, folds))}"
