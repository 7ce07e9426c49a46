"""Each command is one call. Imports wait until here, so that `--help` answers at once."""

import importlib
from argparse import Namespace
from dataclasses import fields
from typing import Any

from nnunet_mmmsca.errors import MMSCAError, raise_if_any
from nnunet_mmmsca.study.options import StudyOptions


def study(arguments: Namespace) -> None:
    if arguments.demo == bool(arguments.sources):
        raise MMSCAError("Give either BraTS folders or --demo.")
    if arguments.demo:
        arguments.preset = arguments.preset or "tiny"
    options = StudyOptions(**{each.name: getattr(arguments, each.name) for each in fields(StudyOptions)})

    from nnunet_mmmsca.study.study import demo_source, run_study

    print(run_study(arguments.sources or [demo_source(arguments.output)], arguments.output, options))


def convert(arguments: Namespace) -> None:
    from nnunet_mmmsca.brats.convert import convert

    print(convert(arguments.sources, arguments.dataset_id, labels=arguments.labels, name=arguments.name))


def evaluate(arguments: Namespace) -> None:
    from nnunet_mmmsca.scoring.evaluate import evaluate, summarise

    print(summarise(evaluate(**_options(arguments))), arguments.output, sep="\n")


def compare(arguments: Namespace) -> None:
    from nnunet_mmmsca.report.compare import compare

    print(compare(arguments.models, arguments.output, reference=arguments.reference, folds=arguments.folds))


def bench(arguments: Namespace) -> None:
    module = importlib.import_module(f"nnunet_mmmsca.bench.{arguments.subject}")
    print(getattr(module, f"bench_{arguments.subject}")(**_options(arguments)))


def doctor(arguments: Namespace) -> None:
    from nnunet_mmmsca.cli.doctor import diagnose

    diagnosis = diagnose()
    print("\n".join(f"{subject:<21}{fact}" for subject, fact in diagnosis.facts.items()), flush=True)
    raise_if_any(diagnosis.problems)
    print("No problems found.")


def _options(arguments: Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name not in ("run", "subject")}
