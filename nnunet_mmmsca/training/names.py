"""Which trainers take part in which of the paper's experiments. Only names, so that torch is not needed."""

from collections.abc import Sequence

PRETRAINER = "Pretrainer"  # Not for use with -tr: it does not segment.
CONTROL, FULL_MODEL, ROBUST = "FastUNetTrainer", "MMSCATrainer", "MMSCATrainer_robust"
ABLATION = {
    CONTROL: "none",
    "MMSCATrainer_noMSCA_noGAF": "stems",
    "MMSCATrainer_noMSCA": "stems, GAF",
    "MMSCATrainer_noGAF": "stems, MSCA",
    FULL_MODEL: "stems, MSCA, GAF",
}
RIVALS = (
    "UNetPlusPlusTrainer",
    "AttentionUNetTrainer",
    "SegNetTrainer",
    "HCATrainer",
    "SwinUNETRTrainer",
    "TransBTSTrainer",
)
TRAINER_SETS = {
    "ablation": tuple(ABLATION),
    "rivals": ("StockTrainer", FULL_MODEL, "MMSCATrainer_paper", CONTROL, *RIVALS),
}


def expand_sets(names: Sequence[str]) -> list[str]:
    """Replace each set's name with its trainers. A trainer that is in several of the sets is listed once."""
    return list(dict.fromkeys(trainer for name in names for trainer in TRAINER_SETS.get(name, [name])))
