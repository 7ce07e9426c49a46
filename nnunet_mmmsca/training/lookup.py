"""Finding a trainer as nnU-Net does, and building and measuring its network."""

import importlib
import inspect
import io
import sys
import traceback
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nnunet_mmmsca import discovery
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.nnunet.loading import require_known_network
from nnunet_mmmsca.training import trainers
from nnunet_mmmsca.training.names import ABLATION, CONTROL, ROBUST
from nnunet_mmmsca.utils.files import JsonObject, write_bytes

_NETWORK_ATTRIBUTES = ("build_network_architecture", "build_network", "msca", "gaf", "stand_ins")


class UnknownTrainerError(MMSCAError):
    """No installed trainer has this name."""


def find_trainer(name: str) -> type[nnUNetTrainer]:
    return getattr(trainers, name) if name in trainers.__all__ else search_as_nnunet(name)


def search_as_nnunet(name: str) -> type[nnUNetTrainer]:
    """Find a trainer with nnU-Net's own search, which imports every trainer and takes a second."""
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # From other trainers, which the search imports.
            return recursive_find_trainer_class_by_name(name)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise UnknownTrainerError(
            f"nnU-Net finds no trainer {name!r}. For your own, add its file's folder to {discovery.VARIABLE}, or give "
            f"a study FILE.py:{name}. Ours are {', '.join(trainers.__all__)}."
        ) from error


def load_trainer(file: str | Path, name: str) -> type[nnUNetTrainer]:
    """Import a trainer from the user's own file, which may import the modules beside it."""
    file = Path(file)
    if not file.is_file() or file.suffix != ".py":
        raise MMSCAError(f"{file} is not a Python file.")
    if name in trainers.__all__ or name == "nnUNetTrainer" or "__" in name:
        raise MMSCAError(f"Give {name} in {file} a name that no installed trainer has, without a double underscore.")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # Also for the loader processes that nnU-Net spawns.
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(file.stem)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f" in line {lines[-1]}" if lines else ""
        raise MMSCAError(f"Importing {file} failed{place} with {type(error).__name__}: {error}") from error
    if module.__file__ != str(file):
        raise MMSCAError(f"Python already has a module called {file.stem}. Rename {file}.")
    if not (isinstance(trainer := getattr(module, name, None), type) and issubclass(trainer, nnUNetTrainer)):
        raise MMSCAError(f"{file} has no class {name} that derives from EngineTrainer or nnUNetTrainer.")
    return trainer


def link_trainer(file: Path, name: str, *, folder: Path) -> None:
    """Write a module through which nnU-Net finds the trainer. It would import every file in the user's own folder."""
    folder.mkdir(exist_ok=True)
    source = f"from {__name__} import load_trainer\n\n{name} = load_trainer({str(file)!a}, {name!r})\n"
    write_bytes(folder / f"load_{name}.py", source.encode())


def trainer_with_same_network(trainer: type) -> str | None:
    """Return the name of our U-Net trainer that builds the same network as this one, or None."""

    def builds(kind: type) -> list[object]:
        return [inspect.getattr_static(kind, key, None) for key in _NETWORK_ATTRIBUTES]

    if builds(trainer)[0] is builds(nnUNetTrainer)[0]:
        return CONTROL
    return next((name for name in (*ABLATION, ROBUST) if builds(find_trainer(name)) == builds(trainer)), None)


def planned_network(
    trainer: type[nnUNetTrainer], plans: PlansManager, configuration: ConfigurationManager, dataset: JsonObject
) -> nn.Module:
    """Build the trainer's network as nnU-Net's predictor does, without deep supervision."""
    channels = determine_num_input_channels(plans, configuration, dataset)
    heads = plans.get_label_manager(dataset).num_segmentation_heads
    return trainer.build_network_architecture(plans, configuration, channels, heads, False)


def network_size(trainer: str, plans: JsonObject, configuration: str, dataset: JsonObject) -> tuple[int, int]:
    """Return the parameter count, and the FLOPs of the convolutions and matrix products for one patch.

    Nothing is computed or allocated, and no checkpoint is opened.
    """
    network, batch = _meta_network(trainer, plans, configuration, dataset)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(batch[:1])
    return sum(parameter.numel() for parameter in network.parameters()), counter.get_total_flops()


def training_bytes(trainer: str, plans: JsonObject, configuration: str, dataset: JsonObject) -> int:
    """Return the bytes that a float32 forward pass of one planned batch saves for backward, weights included."""
    network, batch = _meta_network(trainer, plans, configuration, dataset)
    kept: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        kept[id(storage)] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network(batch)
    return sum(storage.nbytes() for storage in kept.values())


def _meta_network(
    trainer: str, plans: JsonObject, configuration: str, dataset: JsonObject
) -> tuple[torch.nn.Module, torch.Tensor]:
    manager = PlansManager(plans)
    planned = manager.get_configuration(configuration)
    require_known_network(planned)
    channels = determine_num_input_channels(manager, planned, dataset)
    with torch.device("meta"):
        batch = torch.empty(planned.configuration.get("batch_size", 1), channels, *planned.patch_size)
        return planned_network(find_trainer(trainer), manager, planned, dataset).to("meta"), batch
