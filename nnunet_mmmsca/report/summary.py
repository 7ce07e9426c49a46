"""What a reader sees first: the verdicts, what they rest on, and what limits them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnunet_mmmsca.brats.editions import ABSENT_KEY, UNPREPARED_KEY
from nnunet_mmmsca.brats.patients import find_leaks
from nnunet_mmmsca.brats.records import read_conversion
from nnunet_mmmsca.errors import listed
from nnunet_mmmsca.evaluation.paired import MOST_SEEDS, Difference
from nnunet_mmmsca.files import read_json
from nnunet_mmmsca.report.comparison import Comparison
from nnunet_mmmsca.report.models import Model
from nnunet_mmmsca.report.references import raw_dataset, recorded_patients
from nnunet_mmmsca.training.schedule import Schedule
from nnunet_mmmsca.training.settings import SET_ASIDE_FILE

_HEADLINES = {
    "better": "{model} is better than {baseline}.",
    "worse": "{model} is worse than {baseline}.",
    "equivalent": "{model} is equivalent to {baseline}, within half a Dice point.",
    "undecided": "{model} against {baseline} is undecided.",
}


@dataclass(frozen=True)
class Verdict:
    kind: str
    headline: str
    evidence: str


def verdicts(comparison: Comparison) -> list[Verdict]:
    result, baseline = [], comparison.names[0]
    for name, (*_, difference) in comparison.differences.items():
        evidence = f"The difference in mean Dice ({', '.join(comparison.averaged)}) is {points(difference, ' points')}."
        headline = _HEADLINES[difference.verdict].format(model=name, baseline=baseline)
        if len(comparison.folds) * min(len(comparison.repeats[each]) for each in (name, baseline)) == 1:
            scored = "higher than" if difference.mean > 0 else "lower than" if difference.mean < 0 else "the same as"
            headline = f"This run of {name} scored {scored} {baseline}'s."
            evidence += (
                " One run is no verdict on a method, because two runs of one model differ too. Add folds or seeds."
            )
        elif math.isnan(difference.low):
            evidence += " There are too few patients for an interval."
        elif difference.verdict == "undecided":
            evidence += f" The interval allows a tie, and also a gap of more than half a point. {_outlook(difference)}"
        result.append(Verdict(difference.verdict, headline, evidence))
    return result


def _outlook(difference: Difference) -> str:
    if difference.seeds_to_settle:
        return f"If this difference holds, about {difference.seeds_to_settle} seeds of each would probably settle it."
    return f"Even {MOST_SEEDS} seeds of each would probably not settle it on these patients."


def method(comparison: Comparison) -> str:
    if not (count := len(comparison.gains)):
        return ""
    widened = f", widened to {100 - 5 / count:.3g}% because {count} models are compared with the baseline" * (count > 1)
    units = "the folds, seeds and patients" if "seed" in comparison.runs else "the folds, each of which is one run"
    interval = f" In brackets is the paired 95% t-interval over {units}{widened}; it alone decides the verdict."
    seeds = " Scores are means over the seeds. Curves and pictures are the first seed's." * ("seed" in comparison.runs)
    shown = not all(math.isnan(found[-1].low) for found in comparison.differences.values())
    return f"A point is 0.01 Dice.{interval * shown}{seeds}"


def scope(comparison: Comparison) -> str:
    baseline, cases = comparison.models[0], comparison.cases
    patients = cases["patient"].nunique()
    scans = f"{len(cases)} scans of " if len(cases) > patients else ""
    has_stock = any(name.startswith("StockTrainer") for name in comparison.names)
    stock = " StockTrainer is nnU-Net's own network and training." * has_stock
    shorter = "".join(
        f" By design, {model.name} trains for {model.share_of_steps:.0%} of the schedule's steps."
        for model in comparison.models
        if model.share_of_steps < 1
    )
    return (
        f"{scans}{patients} {'phantoms' if baseline.dataset.get('synthetic') else 'patients'} at "
        f"{sizes(baseline.plans['original_median_spacing_after_transp'])} mm, in {_folds(comparison.folds)}. "
        f"Each was segmented by the one fold that did not train on it.{stock}{shorter}"
    )


def cautions(comparison: Comparison) -> list[str]:
    models, folds, result = comparison.models, comparison.folds, []
    if any(model.dataset.get("synthetic") for model in models):
        result.append("The data is synthetic. These scores show that the pipeline runs, and nothing about real scans.")
    splits = [file for folder in models[0].sibling("nnUNet_preprocessed") for file in folder.glob("splits_final.json")]
    expected = len(read_json(splits[0])) if splits else 5
    if splits and (leaked := find_leaks(read_json(splits[0]), recorded_patients(models[0]))):
        result.append(f"The folds leak patients, in {len(leaked)} places, which inflates the scores. {leaked[0]}")
    if (raw := raw_dataset(models[0])) and (skipped := read_conversion(raw)["skipped"]):
        result.append(f"The conversion skipped {len(skipped)} bad cases: {listed(skipped, most=5)}.")
    if absent := models[0].dataset.get(ABSENT_KEY, {}).keys() & set(comparison.cases.index):
        result.append(f"{len(absent)} cases lack a sequence, and every model was given zeros for it.")
    if unprepared := models[0].dataset.get(UNPREPARED_KEY, {}).keys() & set(comparison.cases.index):
        result.append(
            f"{len(unprepared)} cases have their skull or misaligned sequences: {listed(unprepared, most=5)}."
        )
    if len({model.trained_on for model in models}) > 1:
        each = "; ".join(f"{model.name} on {model.trained_on}" for model in models)
        result.append(f"The models were trained on different datasets, which may explain any difference: {each}.")
    if missing := sorted({*range(expected), *(fold for model in models for fold in model.folds)} - set(folds)):
        unfinished = [model.name for model in models if not model.folds.keys() >= set(missing)]
        reason = f" Unfinished: {', '.join(unfinished)}." if 0 < len(unfinished) < len(models) else ""
        result.append(f"This cross-validation is incomplete: it leaves out {_folds(missing)}.{reason}")
    steps = sorted({schedule.steps for model in models for schedule in model.schedules(folds)})
    given = sorted({each.steps / model.share_of_steps for model in models for each in model.schedules(folds)})
    if given and given[-1] > 1.01 * given[0] + max(_rounding(model, folds) for model in models):
        result.append(f"The schedules are unequal, from {steps[0]:,} to {steps[-1]:,} training steps.")
    for model in models:
        ran, planned = comparison.histories[model.name].groupby("fold")["epoch"].max(), model.schedules(folds)
        if planned and (early := ran[ran < min(schedule.num_epochs for schedule in planned)]).size:
            result.append(
                f"The log of {model.name} ends before its schedule in {_folds([int(f) for f in early.index])}."
            )
    aside = [m.name for m in models if any((m.folder / f"fold_{fold}" / SET_ASIDE_FILE).exists() for fold in folds)]
    if 0 < len(aside) < len(models):
        result.append(f"Only {', '.join(aside)} set some training patients aside, and so trained on fewer.")
    if steps and steps[-1] < Schedule().steps:
        result.append(
            f"The schedule is short: {steps[-1]:,} training steps, where nnU-Net's own has {Schedule().steps:,}. "
            "Fully trained models may rank differently."
        )
    return result


def _rounding(model: Model, folds: Sequence[int]) -> float:
    """The steps of the schedule that a shorter one may lose, by giving each of its epochs a whole number."""
    epochs = max((schedule.num_epochs for schedule in model.schedules(folds)), default=0)
    return epochs / model.share_of_steps if model.share_of_steps < 1 else 0


def points(difference: Difference, unit: str = "") -> str:
    interval = f" ({signed(difference.low)} to {signed(difference.high)})"
    return signed(difference.mean) + unit + ("" if math.isnan(difference.low) else interval)


def signed(dice: float) -> str:
    return f"{100 * dice:+.2f}".replace("-", "−")


def sizes(values: Sequence[float]) -> str:
    return " × ".join(f"{round(value, 2):g}" for value in values)


def _folds(folds: Sequence[int]) -> str:
    return f"fold{'s' if len(folds) > 1 else ''} {', '.join(map(str, folds))}"
