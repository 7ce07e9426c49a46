"""The designs that `run.py` trains. Those that the package does not have are defined here."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import nn

from nnunet_mmmsca.brats.editions import CHANNELS, SUBSETS
from nnunet_mmmsca.inference.logits import TILE_STEP
from nnunet_mmmsca.network.gaf import GAF
from nnunet_mmmsca.nnunet.config import RunConfig
from nnunet_mmmsca.training import trainers
from nnunet_mmmsca.training.engine.optimizers import warmup_poly_lr
from nnunet_mmmsca.training.pretraining import Pretrainer
from nnunet_mmmsca.training.trainers import MMSCATrainer, zero_other_sequences

PRESENT = {name: np.isin(CHANNELS, kept) for name, kept in SUBSETS.items()}
ALL_FOUR = " ".join(CHANNELS)
LABELLED_PATIENTS = 5  # A tenth of a fold's training patients.


class TunedSGD(MMSCATrainer):
    """SGD with momentum 0.9 and Muon's warm-up."""

    def train_step(self, batch):
        steps = self.num_epochs * self.num_iterations_per_epoch
        rate = warmup_poly_lr(self.initial_lr, step=self._steps, steps=steps)
        self.optimizer.param_groups[0].update(lr=rate, momentum=0.9)
        return super().train_step(batch)


class GateTowardsDecoder(MMSCATrainer):
    bias = 2.0

    @classmethod
    def build_network(cls, spec):
        network = super().build_network(spec)
        for gate in (module for module in network.modules() if isinstance(module, GAF)):
            nn.init.constant_(gate.from_decoder.bias, cls.bias)
        return network


class GateTowardsEncoder(GateTowardsDecoder):
    bias = -2.0


class BottleneckMSCA(MMSCATrainer):
    @classmethod
    def build_network(cls, spec):
        network = super().build_network(spec)
        for level in range(len(network.encoder.contexts) - 1):
            network.encoder.contexts[level] = nn.Identity()
        return network


class Dropping(MMSCATrainer):
    """Keeps all four sequences in `complete_share` of the patches, and else draws a subset by its `weights`."""

    stand_ins = True
    complete_share = 0.25
    weights: ClassVar = {name: 1 for name in SUBSETS if name != ALL_FOUR}

    def train_step(self, batch):
        chances = np.array(list(self.weights.values())) * (1 - self.complete_share) / sum(self.weights.values())
        drawn = np.random.choice([*self.weights, ALL_FOUR], len(batch["data"]), p=[*chances, self.complete_share])
        return super().train_step(batch | {"data": zero_other_sequences(batch["data"], [PRESENT[n] for n in drawn])})


def specialist(subset):
    return type("Specialist", (Dropping,), {"stand_ins": False, "complete_share": 0, "weights": {subset: 1}})


class ConditionedNorm(nn.Module):
    """A norm with a further scale and shift for each subset. The network sets `subset`, one-hot, before it runs."""

    def __init__(self, norm):
        super().__init__()
        self.norm, self.changes = norm, nn.Parameter(torch.zeros(2 ** len(CHANNELS) * 2 * norm.num_features))

    def forward(self, features):
        changes = self.subset @ self.changes.view(2 ** len(CHANNELS), -1)
        scale, shift = changes[..., None, None, None].to(features.dtype).chunk(2, dim=1)
        return torch.addcmul(shift, self.norm(features), 1 + scale)


class ConditionedNorms(Dropping):
    complete_share = 0.5

    @classmethod
    def build_network(cls, spec):
        network = super().build_network(spec)
        blocks = [module for module in network.modules() if isinstance(module, ConvDropoutNormReLU)]
        for block in blocks:
            block.all_modules[1] = ConditionedNorm(block.norm)

        def set_subset(_, inputs):
            numbers = torch.arange(2 ** len(CHANNELS), device=inputs[0].device)
            number = (inputs[0].flatten(2).any(dim=2) * 2 ** numbers[: len(CHANNELS)]).sum(dim=1, keepdim=True)
            subset = (number == numbers).float()
            for block in blocks:
                block.all_modules[1].subset = subset

        network.register_forward_pre_hook(set_subset)
        return network


class FewLabels(MMSCATrainer):
    """Trains on a few patients, drawn anew for each fold and seed, and on the others if they have `pseudo_labels`."""

    pseudo_labels: ClassVar = {}

    def labelled_and_unlabelled(self):
        cases = np.random.RandomState([self.config.seed, self.fold]).permutation(sorted(super().do_split()[0])).tolist()
        return cases[:LABELLED_PATIENTS], cases[LABELLED_PATIENTS:]

    def do_split(self):
        return [*self.labelled_and_unlabelled()[0], *self.pseudo_labels], super().do_split()[1]

    def _case_store(self):
        store = super()._case_store()
        load, pseudo_labels = store._dataset.load_case, self.pseudo_labels

        def load_case(case):
            image, labels, previous, properties = load(case)
            if case in pseudo_labels:
                labels = np.where(labels[:] < 0, labels[:], pseudo_labels[case])
                regions = (labels >= least for least in (1, 2, 3))
                properties["class_locations"] = dict(enumerate(map(np.argwhere, regions), start=1))
            return image, labels, previous, properties

        store._dataset.load_case = load_case
        return store


class Pasting(FewLabels):
    """Pastes the tumour of the batch's other patch into half of the patches."""

    def train_step(self, batch):
        data, targets = batch["data"], batch["target"]
        chosen = torch.rand(len(data), 1, 1, 1, 1, device=data.device) < 0.5
        masks = [target.roll(1, 0)[:, :1] & chosen for target in targets]
        pasted = [torch.where(mask, each.roll(1, 0), each) for mask, each in zip(masks, targets, strict=True)]
        return super().train_step({"data": torch.where(masks[0], data.roll(1, 0), data), "target": pasted})


class MuonPretrainer(Pretrainer):
    @classmethod
    def config_from_plans(cls, configuration):
        return RunConfig(optimizer="muon", seed=configuration["seed"])


@dataclass(frozen=True)
class Design:
    trainer: type
    steps: int
    settings: dict = field(default_factory=dict)
    subsets: tuple = (ALL_FOUR,)  # Of the sequences, to score.
    tile_step: float = TILE_STEP
    start: str | None = None  # The pre-training whose weights it starts from.
    teacher: str | None = None  # The model that labels the unlabelled scans.
    largest_only: bool = False  # Whether a pseudo-label keeps only its largest connected component.


MUON = {"optimizer": "muon"}
WIDE = MUON | {"patch_size": [40] * 3}
DESIGNS = {
    "none": Design(trainers.FastUNetTrainer, 450, MUON),
    "stems": Design(trainers.MMSCATrainer_noMSCA_noGAF, 450, MUON),
    "stems_GAF": Design(trainers.MMSCATrainer_noMSCA, 450, MUON),
    "stems_MSCA": Design(trainers.MMSCATrainer_noGAF, 450, MUON),
    "gate_to_decoder": Design(GateTowardsDecoder, 450, MUON),
    "gate_to_encoder": Design(GateTowardsEncoder, 450, MUON),
    "bottleneck_MSCA": Design(BottleneckMSCA, 450, MUON),
    "wide_stems": Design(trainers.MMSCATrainer_noMSCA_noGAF, 450, WIDE),
    "wide_all": Design(MMSCATrainer, 450, WIDE),
}
for steps in (450, 1800, 7200):
    DESIGNS[f"muon_{steps}"] = Design(MMSCATrainer, steps, MUON)
    DESIGNS[f"sgd_{steps}"] = Design(MMSCATrainer, steps)
    DESIGNS |= {f"sgd_lr{rate}_{steps}": Design(TunedSGD, steps, {"initial_lr": rate}) for rate in (0.03, 0.1, 0.3)}

DESIGNS["paper_batch2"] = Design(trainers.MMSCATrainer_paper, 1800)

# Scoring 15 subsets would cost more than the training, so these designs' tiles overlap as little as they can.
DESIGNS["ordinary"] = Design(MMSCATrainer, 1800, MUON, tile_step=1)
for name, kind in {"half": trainers.MMSCATrainer_robust, "quarter": Dropping, "norms": ConditionedNorms}.items():
    DESIGNS[f"robust_{name}_1800"] = Design(kind, 1800, MUON, tuple(SUBSETS), tile_step=1)
for subset in ("T1", "T1 T2 Flair"):
    DESIGNS[f"only_{subset.replace(' ', '_')}"] = Design(specialist(subset), 1800, MUON, (subset,), tile_step=1)

DESIGNS |= {
    "pretraining": Design(MuonPretrainer, 450, {"pretrains": "MMSCATrainer"}),
    "few_scratch": Design(FewLabels, 450, MUON),
    "few_pasted": Design(Pasting, 450, MUON),
    "few_pretrained_gently": Design(FewLabels, 450, MUON | {"initial_lr": 0.003}, start="pretraining"),
    "few_self_trained": Design(FewLabels, 450, MUON, teacher="few_scratch"),
    "few_self_trained_largest": Design(FewLabels, 450, MUON, teacher="few_scratch", largest_only=True),
}
