"""The data and the plan that a benchmark uses when it is given none."""

import logging

from nnunet_mmmsca.brats.editions import BRATS_SHAPE
from nnunet_mmmsca.brats.phantoms import write_phantoms
from nnunet_mmmsca.brats.sources import read_source
from nnunet_mmmsca.brats.splits import FOLDS
from nnunet_mmmsca.study import prepare
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.workspace import Workspace

log = logging.getLogger(__name__)


def plan_on_phantoms(workspace: Workspace, options: StudyOptions) -> prepare.Experiment:
    """The workspace must be claimed."""
    log.info("Generating %d cases of BraTS size.", FOLDS)
    write_phantoms(workspace.root / "phantoms", count=FOLDS, shape=BRATS_SHAPE)
    prepare.convert_once(workspace, [read_source(workspace.root / "phantoms")], options)
    return prepare.plan_once(workspace, options)
