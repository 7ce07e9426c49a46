"""Safe loading of an untrusted model. nnU-Net itself unpickles checkpoints, and calls whatever the plans name."""

import inspect
import math
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.normalization import default_normalization_schemes as normalisations
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.preprocessing.resampling.utils import recursive_find_resampling_fn_by_name
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.utils.files import JsonObject

_NETWORKS = {
    f"dynamic_network_architectures.architectures.{name}"
    for name in (
        "unet.PlainConvUNet",
        "unet.ResidualEncoderUNet",
        "unet.ResidualUNet",
        "residual_unet.ResidualEncoderUNet",  # What nnU-Net makes of plans from before 2.3.
    )
}
_LAYERS = {
    f"{module}.{name}"
    for name, layer in vars(torch.nn).items()
    if isinstance(layer, type) and issubclass(layer, torch.nn.Module) and ".modules." in layer.__module__
    for module in ("torch.nn", layer.__module__)
} | {f"dynamic_network_architectures.building_blocks.residual.{name}" for name in ("BasicBlockD", "BottleneckD")}

# nnU-Net logs its losses as NumPy scalars, which NumPy 1 and 2 pickle under different names.
_MAKE_SCALAR: Any = np.float32(0).__reduce__()[0]
_NUMPY_SCALARS: list[Any] = [
    *((_MAKE_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(code)) for code in "?efdbhilq"),
]


def read_checkpoint(path: Path) -> JsonObject:
    """Load a checkpoint without running code. Tensors are memory-mapped, so the optimiser's are never read."""
    try:
        with torch.serialization.safe_globals(_NUMPY_SCALARS):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise MMSCAError(
            f"{path} holds more than tensors and numbers. Loading it could run code, so it is refused."
        ) from error
    except (RuntimeError, EOFError, OSError) as error:
        raise MMSCAError(f"{path} is not a whole checkpoint: {str(error).splitlines()[0]}") from error


def require_known_network(configuration: ConfigurationManager) -> None:
    _require(configuration.network_arch_class_name in _NETWORKS, configuration.network_arch_class_name)
    for key in configuration.network_arch_init_kwargs_req_import:
        name = configuration.network_arch_init_kwargs[key]
        _require(name is None or name in _LAYERS, name)


def require_known_steps(plans: PlansManager, configuration: ConfigurationManager) -> None:
    """Refuse unknown processing steps. nnU-Net searches only its own modules, but accepts any name they import."""
    _require(_is_subclass(plans.label_manager_class, LabelManager), plans.plans.get("label_manager"))
    _require(_is_subclass(configuration.preprocessor_class, DefaultPreprocessor), configuration.preprocessor_name)
    for name in configuration.normalization_schemes:
        cls = recursive_find_python_class(str(Path(normalisations.__file__).parent), name, normalisations.__package__)
        _require(_is_subclass(cls, normalisations.ImageNormalization), name)
    for step in ("data", "seg", "probabilities"):
        func = recursive_find_resampling_fn_by_name(name := configuration.configuration[f"resampling_fn_{step}"])
        _require(inspect.isfunction(func) and func.__module__.startswith("nnunetv2.preprocessing.resampling."), name)


def require_valid_geometry(configuration: ConfigurationManager) -> None:
    for key in ("spacing", "patch_size"):
        if not all(
            type(size) in (int, float) and 0 < size < math.inf for size in configuration.configuration.get(key, ())
        ):
            raise MMSCAError(f"The {key} in the plans must be above 0, not {configuration.configuration[key]}.")


def _is_subclass(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _require(known: bool, name: object) -> None:
    if not known:
        raise MMSCAError(f"its plans would import {name}, which is not a known layer, network or processing step")
