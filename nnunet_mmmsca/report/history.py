"""Each model's epochs, as a table."""

from collections.abc import Sequence

import pandas as pd

from nnunet_mmmsca.report.models import Model
from nnunet_mmmsca.training.logs import MEASURES, read_epochs


def read_history(model: Model, folds: Sequence[int]) -> pd.DataFrame:
    """One row per fold and epoch, with the `hours` trained so far. A measure that was not logged is NaN."""
    rows = [
        {"fold": fold, "epoch": epoch + 1, **values}
        for fold in folds
        for epoch, values in read_epochs(model.folder / f"fold_{fold}").items()
    ]
    history = pd.DataFrame(rows, columns=["fold", "epoch", *MEASURES.values()], dtype=float)
    return history.assign(hours=history.groupby("fold")["seconds"].cumsum() / 3600)
