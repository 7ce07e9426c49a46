"""`mmsca doctor`: check the installation."""

import os
import platform
import shutil
import sys
import sysconfig
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from nnunet_mmmsca import discovery
from nnunet_mmmsca.nnunet.folders import NNUNET_FOLDERS
from nnunet_mmmsca.utils.machine import usable_cores

DISTRIBUTION = "nnunet-mmmsca"


@dataclass
class Diagnosis:
    facts: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def diagnose() -> Diagnosis:
    """Say which nnU-Net is in use, whether it finds our trainers, and what is wrong."""
    diagnosis = Diagnosis()
    diagnosis.facts["Python"] = f"{platform.python_version()} at {sys.executable}"
    diagnosis.facts[DISTRIBUTION] = f"{metadata.version(DISTRIBUTION)} at {Path(__file__).parents[1]}"
    for check in (_versions, _nnunet, _device, _trainers, _folders):
        try:
            check(diagnosis)
        except Exception as error:  # A broken installation can raise anything, and reporting it is the job.
            diagnosis.problems.append(f"The {check.__name__[1:]} check failed with {type(error).__name__}: {error}")
    return diagnosis


def _versions(diagnosis: Diagnosis) -> None:
    for requirement in map(Requirement, metadata.requires(DISTRIBUTION) or []):
        if requirement.marker is None:
            version = metadata.version(requirement.name)
            if not requirement.specifier.contains(version, prereleases=True):
                diagnosis.problems.append(f"{requirement.name} is {version}. Install '{requirement}'.")


def _nnunet(diagnosis: Diagnosis) -> None:
    import nnunetv2

    diagnosis.facts["nnU-Net"] = f"{metadata.version('nnunetv2')} at {nnunetv2.__path__[0]}"
    command = shutil.which("nnUNetv2_train")
    scripts = Path(sysconfig.get_path("scripts"))
    diagnosis.facts["nnUNetv2_train"] = command or f"not on PATH; activate the environment, or look in {scripts}"
    if command and (expected := shutil.which("nnUNetv2_train", path=scripts)) and not Path(command).samefile(expected):
        diagnosis.facts["nnUNetv2_train"] += f" (not this environment's {expected}; another may not find our trainers)"


def _device(diagnosis: Diagnosis) -> None:
    import torch

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    diagnosis.facts["torch"] = torch.__version__
    diagnosis.facts["GPU"] = ", ".join(gpus) or "none; give nnU-Net's commands -device cpu"
    diagnosis.facts["CPU cores"] = str(usable_cores())


def _trainers(diagnosis: Diagnosis) -> None:
    from nnunet_mmmsca.training import trainers
    from nnunet_mmmsca.training.lookup import search_as_nnunet

    if discovery.SEARCH_PATH not in os.environ.get(discovery.VARIABLE, "").split(os.pathsep):
        diagnosis.facts["Trainers"] = "not found"
        diagnosis.problems.append(
            f"Python did not run nnunet_mmmsca.pth at start-up, so nnU-Net cannot find our trainers. Reinstall "
            f"{DISTRIBUTION} with pip, or set {discovery.VARIABLE}={discovery.SEARCH_PATH}"
        )
        return
    resolved = {name: search_as_nnunet(name) for name in trainers.__all__}
    ours = [name for name, trainer in resolved.items() if trainer is getattr(trainers, name)]
    diagnosis.facts["Trainers"] = ", ".join(ours)
    diagnosis.problems += [
        f"nnU-Net finds another {name} first, in the module {trainer.__module__}. Remove or rename it."
        for name, trainer in resolved.items()
        if name not in ours
    ]


def _folders(diagnosis: Diagnosis) -> None:
    for name in NNUNET_FOLDERS:
        value = os.environ.get(name)
        diagnosis.facts[name] = value or "not set; nnU-Net's own commands need it, mmsca study does not"
        if value and Path(value).exists() and not Path(value).is_dir():
            diagnosis.problems.append(f"{name} is {value}, which is not a folder.")
