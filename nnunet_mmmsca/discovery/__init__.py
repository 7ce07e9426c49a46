"""Shows nnU-Net where our trainers are.

nnU-Net has no entry points: it searches its own package, then the folders in `nnUNet_extTrainer`.
`nnunet_mmmsca.pth` calls `register` at every Python start-up, so this module uses only `os` and `sys`.
"""

import os
import sys

VARIABLE = "nnUNet_extTrainer"
SEARCH_PATH = os.path.join(os.path.dirname(__file__), "search_path")  # noqa: PTH118, PTH120
TUNING = {"GOMP_SPINCOUNT": "2000", "THP_MEM_ALLOC_ENABLE": "1"}


def register() -> None:
    """Append our folder to the search path, after the user's own folders."""
    folders = [folder for folder in os.environ.get(VARIABLE, "").split(os.pathsep) if folder]
    if SEARCH_PATH not in folders:
        os.environ[VARIABLE] = os.pathsep.join([*folders, SEARCH_PATH])
    command = " ".join(sys.orig_argv[1:])
    if "nnUNetv2_train" in command and " -tr " in command and " -tr nnUNetTrainer" not in command:
        tune_torch()


def tune_torch() -> None:
    """Set what must be set before torch loads, unless the user has.

    OpenMP's threads spin for milliseconds while they wait, which on shared cores starves the one that they wait for.
    Huge pages spare the kernel most of the work of handing out each step's feature maps.
    """
    for name, value in TUNING.items():
        if name != "GOMP_SPINCOUNT" or "OMP_WAIT_POLICY" not in os.environ:
            os.environ.setdefault(name, value)


def untuned_environment() -> dict[str, str]:
    """Return the environment without what `tune_torch` sets, so that a benchmark runs nnU-Net as it comes."""
    return {name: value for name, value in os.environ.items() if TUNING.get(name) != value}
