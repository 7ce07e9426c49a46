"""Shows nnU-Net where our trainers are.

nnU-Net has no entry points: it searches its own package, then the folders in `nnUNet_extTrainer`.
`nnunet_mmmsca.pth` calls `register` at every Python start-up, so this module uses `os` alone.
"""

import os

VARIABLE = "nnUNet_extTrainer"
SEARCH_PATH = os.path.join(os.path.dirname(__file__), "search_path")  # noqa: PTH118, PTH120


def register() -> None:
    """Append our folder to the search path, after the user's own folders."""
    folders = [folder for folder in os.environ.get(VARIABLE, "").split(os.pathsep) if folder]
    if SEARCH_PATH not in folders:
        os.environ[VARIABLE] = os.pathsep.join([*folders, SEARCH_PATH])
