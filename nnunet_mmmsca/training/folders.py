"""nnU-Net's Trainer__plans__configuration folders."""

from pathlib import Path

from nnunet_mmmsca.errors import MMSCAError, listed

_FILES = ("dataset.json", "plans.json")
_BELOW = ("*__*", "Dataset*/*__*", "nnUNet_results/Dataset*/*__*")


def require_model(folder: Path) -> None:
    """The error names the models that the user may have meant."""
    if _is_model(folder):
        return
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    fault = "is not an nnU-Net model" if nearest == folder else "does not exist"
    if nearby := [str(each) for pattern in _BELOW for each in nearest.glob(pattern) if _is_model(each)]:
        raise MMSCAError(f"{folder} {fault}. There are: {listed(nearby, most=10)}")
    raise MMSCAError(
        f"{folder} {fault}. Name the Trainer__plans__configuration folder, which holds {', '.join(_FILES)} and fold_0."
    )


def _is_model(folder: Path) -> bool:
    return all((folder / file).is_file() for file in _FILES)
