"""One function per command. Heavy imports are deferred to these functions, so that `--help` answers at once."""

import importlib
from argparse import Namespace
from dataclasses import fields

from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.errors import MMSCAError, raise_if_any
from nnunet_mmmsca.nnunet.config import RunConfig
from nnunet_mmmsca.study.cluster import Cluster
from nnunet_mmmsca.study.options import PAPER_GRID, StudyOptions
from nnunet_mmmsca.utils.files import JsonObject
from nnunet_mmmsca.utils.machine import fast_imports


def study(arguments: Namespace) -> None:
    if [arguments.demo, bool(arguments.sources), arguments.dataset_id is not None].count(True) != 1:
        raise MMSCAError("Give either BraTS folders or --demo, or -d for a dataset in nnU-Net's folders.")
    if arguments.demo:
        arguments.preset = arguments.preset or "tiny"
    for name, values in PAPER_GRID.items() if arguments.grid else ():
        setattr(arguments, name, getattr(arguments, name) or values)
    arguments.conversion = _from_arguments(ConversionOptions, arguments)
    options = _from_arguments(StudyOptions, arguments)
    cluster_options = {field.name: value for field in fields(Cluster) if (value := getattr(arguments, field.name))}
    if cluster_options and not arguments.slurm:
        raise MMSCAError(f"--{next(iter(cluster_options))} goes with --slurm.")
    cluster = Cluster(**cluster_options)

    with fast_imports():
        from nnunet_mmmsca.study.study import demo_source, run_study, submit_study

    data = [demo_source(arguments.output)] if arguments.demo else arguments.sources or arguments.dataset_id
    study = (data, arguments.output, options)
    print(submit_study(*study, cluster) if arguments.slurm else run_study(*study))


def status(arguments: Namespace) -> None:
    from nnunet_mmmsca.study.status import describe_status

    print(describe_status(arguments.folder))


def convert(arguments: Namespace) -> None:
    with fast_imports():
        from nnunet_mmmsca.brats.convert import convert

    options = _from_arguments(ConversionOptions, arguments)
    print(
        convert(arguments.sources, arguments.dataset_id, labels=arguments.labels, name=arguments.name, options=options)
    )


def configure(arguments: Namespace) -> None:
    config = _from_arguments(RunConfig, arguments)

    with fast_imports():
        from nnunet_mmmsca.nnunet.plans import configure

    rest = {name: getattr(arguments, name) for name in ("plans", "configuration", "preset", "epochs")}
    print(configure(arguments.dataset_id, config, **rest))


def pretrain(arguments: Namespace) -> None:
    with fast_imports():
        from nnunet_mmmsca.study.pretrain import pretrain

    print(pretrain(**_options(arguments)))


def adapt(arguments: Namespace) -> None:
    with fast_imports():
        from nnunet_mmmsca.study.adapt import adapt

    print(adapt(**_options(arguments)))


def predict(arguments: Namespace) -> None:
    sequences = {name: path for name in map(str.lower, CHANNELS) if (path := getattr(arguments, name))}
    if bool(sequences) == bool(arguments.sources):
        raise MMSCAError("Give either SRC, or one case's --t1, --t1ce, --t2 and --flair.")
    if arguments.name and not sequences:
        raise MMSCAError("--name goes with --t1, --t1ce, --t2 and --flair.")
    if missing := [path for path in (*arguments.sources, *sequences.values()) if not path.exists()]:
        raise MMSCAError(f"{missing[0]} does not exist.")

    with fast_imports():
        from nnunet_mmmsca import Segmenter
        from nnunet_mmmsca.inference.predict import predict

    settings = (
        "folds",
        "checkpoint",
        "device",
        "mirror",
        "tiles",
        "exhaustive",
        "passes",
        "postprocess",
        "allow_unprepared",
    )
    segmenter = Segmenter(arguments.models, **{name: getattr(arguments, name) for name in settings})
    sources = sequences or arguments.sources
    predict(
        segmenter,
        sources,
        arguments.output,
        name=arguments.name,
        edition=arguments.edition,
        extras=arguments.extras,
        submission=arguments.submission,
    )
    print(arguments.output)


def postprocess(arguments: Namespace) -> None:
    with fast_imports():
        from nnunet_mmmsca.postprocessing.learning import learn_thresholds

    for model in arguments.models:
        print(model, learn_thresholds(model, reference=arguments.reference, rule=arguments.rule), sep="\n")


def export(arguments: Namespace) -> None:
    with fast_imports():
        from nnunet_mmmsca.inference.export import export

    print(export(**_options(arguments)))


def evaluate(arguments: Namespace) -> None:
    with fast_imports():
        from nnunet_mmmsca.scoring.evaluate import evaluate, summarise

    print(summarise(evaluate(**_options(arguments))), arguments.output, sep="\n")


def compare(arguments: Namespace) -> None:
    with fast_imports():
        from nnunet_mmmsca.report.compare import compare

    print(
        compare(
            arguments.models,
            arguments.output,
            reference=arguments.reference,
            folds=arguments.folds,
            seeds=arguments.seeds,
            rule=arguments.rule,
            names=arguments.names,
            allow_different_datasets=arguments.allow_different_datasets,
        )
    )


def bench(arguments: Namespace) -> None:
    name = {"models": "predict", "adapt": "accuracy"}.get(arguments.subject, arguments.subject)
    module = importlib.import_module(f"nnunet_mmmsca.bench.{name}")
    print(getattr(module, f"bench_{arguments.subject}")(**_options(arguments)))


def doctor(arguments: Namespace) -> None:
    with fast_imports():
        from nnunet_mmmsca.cli.doctor import diagnose

        diagnosis = diagnose()
    print("\n".join(f"{subject:<21}{fact}" for subject, fact in diagnosis.facts.items()), flush=True)
    raise_if_any(diagnosis.problems)
    if arguments.trainer:
        from nnunet_mmmsca.study.trainer_check import check_trainer

        for passed in check_trainer(arguments.trainer):
            print(f"{arguments.trainer}: {passed}", flush=True)
    print("No problems found.")


def _from_arguments[Options: (ConversionOptions, RunConfig, StudyOptions)](
    kind: type[Options], arguments: Namespace
) -> Options:
    """Make a dataclass from the flags that have its fields' names."""
    return kind(**{field.name: getattr(arguments, field.name) for field in fields(kind) if field.name in arguments})


def _options(arguments: Namespace) -> JsonObject:
    return {name: value for name, value in vars(arguments).items() if name not in ("run", "subject")}
