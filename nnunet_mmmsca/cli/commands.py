"""Each command is one call. Imports wait until here, so that `--help` answers at once."""

from argparse import Namespace
from dataclasses import fields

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


def compare(arguments: Namespace) -> None:
    from nnunet_mmmsca.report.compare import compare

    print(compare(arguments.models, arguments.output, reference=arguments.reference, folds=arguments.folds))


def bench(arguments: Namespace) -> None:
    from nnunet_mmmsca.bench.train import bench_train

    print(bench_train(**{name: value for name, value in vars(arguments).items() if name not in ("run", "subject")}))


def doctor(arguments: Namespace) -> None:
    from nnunet_mmmsca.cli.doctor import diagnose

    diagnosis = diagnose()
    print("\n".join(f"{subject:<21}{fact}" for subject, fact in diagnosis.facts.items()), flush=True)
    raise_if_any(diagnosis.problems)
    print("No problems found.")
