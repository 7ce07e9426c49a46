"""Dice against the share of the labels, from scratch and after pre-training."""

import re
from collections import Counter

import pandas as pd

from nnunet_mmmsca.report.comparison import MEAN, Comparison
from nnunet_mmmsca.report.drawing import Picture, add_legend, colours, panels
from nnunet_mmmsca.report.experiments import against
from nnunet_mmmsca.report.tables import Table, fixed

_BUDGET = re.compile(r"_labels[\d.]+|_pretrained")


def table(comparison: Comparison) -> Table:
    models = _models(comparison)
    named = {(each.trainer, each.share, each.pretrained): each.name for each in models.itertuples()}
    pairs = [
        {name: other for key, name in named.items() if (other := named.get(peer(*key))) not in (None, name)}
        for peer in (lambda t, share, _: (t, share, False), lambda t, _, pretrained: (t, 1, pretrained))
    ]
    rows = [
        [str(trainer), "pre-trained" if pretrained else "from scratch", _percent(share)]
        + fixed(comparison.by_case(name, "dice").mean())
        + [against(comparison, name, each.get(name, name), among=len(each) + 1) for each in pairs]
        for (trainer, share, pretrained), name in named.items()
    ]
    return Table(
        "Few labels",
        "Each model had the labels of that share of a fold's training patients, and the same schedule. Pre-training "
        "saw all of the fold's training scans and no label. Intervals hold 95% across their column.",
        ["Model", "Start", "Labels", *comparison.regions, MEAN, "Against from scratch", "Against all labels"],
        rows,
        text_columns=2,
    )


def curve(comparison: Comparison) -> Picture | None:
    models = _models(comparison)
    if len(shares := sorted(set(models["share"]))) < 2:
        return None
    figure, axes = panels(columns := [MEAN, *comparison.regions])
    lines = models.groupby(models["trainer"] + models["pretrained"].map({True: ", pre-trained", False: ""}), sort=False)
    colour = colours([str(label) for label, _ in lines])
    for label, own in lines:
        dice = pd.DataFrame(
            {m.share: comparison.by_case(m.name, "dice").mean() for m in own.itertuples()}
        ).T.sort_index()
        for panel, column in zip(axes, columns, strict=True):
            panel.plot(dice[column], "o-", color=colour[str(label)], markersize=4, linewidth=1.2)
    for panel in axes:
        panel.set(xscale="log", xlabel="Share of the labels")
        panel.set_xticks(shares, map(_percent, shares))
        panel.minorticks_off()
    axes[0].set_ylabel("Dice")
    add_legend(figure, colour)
    return Picture.of(figure, "label_efficiency", "Label efficiency", "The mean over cases. The table has intervals.")


def _models(comparison: Comparison) -> pd.DataFrame:
    """Empty unless one of them had fewer labels or was pre-trained."""
    kinds = {model.name: _BUDGET.sub("", model.folder.name) for model in comparison.models}
    trainers = Counter(kind.partition("__")[0] for kind in set(kinds.values()))

    def label(kind: str) -> str:
        """The trainer's name, unless it has several configurations."""
        trainer = kind.partition("__")[0]
        return trainer if trainers[trainer] == 1 else kind

    models = pd.DataFrame(
        {
            "name": model.name,
            "trainer": label(kinds[model.name]),
            "share": model.label_fraction,
            "pretrained": bool(model.setting("pretrained")),
        }
        for model in comparison.models
        if not model.is_ensemble
    )
    return models if (models["share"] < 1).any() or models["pretrained"].any() else models[:0]


def _percent(share: float) -> str:
    return f"{100 * share:g}%"
