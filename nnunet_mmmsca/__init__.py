"""MM-MSCA-AF for nnU-Net v2. Every Python start-up imports this module, so each name is imported on first use."""

__version__ = "0.3.0"
__all__ = [
    "ConversionOptions",
    "EngineTrainer",
    "MMSCAError",
    "MMSCANet",
    "MMSCATrainer",
    "NetworkSpec",
    "Results",
    "RunConfig",
    "Segmenter",
    "StudyOptions",
    "compare",
    "convert",
    "evaluate",
    "load_network",
    "predict",
    "run_study",
]

_MODULES = {
    "ConversionOptions": "brats.options",
    "EngineTrainer": "training.engine.trainer",
    "MMSCAError": "errors",
    "MMSCANet": "network.unet",
    "MMSCATrainer": "training.trainers",
    "NetworkSpec": "training.engine.trainer",
    "Results": "report.compare",
    "RunConfig": "nnunet.config",
    "Segmenter": "inference.segmenter",
    "StudyOptions": "study.options",
    "compare": "report.compare",
    "convert": "brats.convert",
    "evaluate": "scoring.evaluate",
    "load_network": "inference.model",
    "predict": "inference.predict",
    "run_study": "study.study",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nnunet_mmmsca.brats.convert import convert
    from nnunet_mmmsca.brats.options import ConversionOptions
    from nnunet_mmmsca.errors import MMSCAError
    from nnunet_mmmsca.inference.model import load_network
    from nnunet_mmmsca.inference.predict import predict
    from nnunet_mmmsca.inference.segmenter import Segmenter
    from nnunet_mmmsca.network.unet import MMSCANet
    from nnunet_mmmsca.nnunet.config import RunConfig
    from nnunet_mmmsca.report.compare import Results, compare
    from nnunet_mmmsca.scoring.evaluate import evaluate
    from nnunet_mmmsca.study.options import StudyOptions
    from nnunet_mmmsca.study.study import run_study
    from nnunet_mmmsca.training.engine.trainer import EngineTrainer, NetworkSpec
    from nnunet_mmmsca.training.trainers import MMSCATrainer
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        from nnunet_mmmsca.discovery import tune_torch

        tune_torch()
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
