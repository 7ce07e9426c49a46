"""A run's settings, in the plans and in a folder's name."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_mmmsca.nnunet.config import OPTIMIZERS, RunConfig
from nnunet_mmmsca.nnunet.folders import Fold, ModelFolder

configs = st.builds(
    RunConfig,
    optimizer=st.sampled_from([None, *OPTIMIZERS]),
    initial_lr=st.sampled_from([None, 1e-7, 0.01, 3]),
    patches_per_update=st.sampled_from([None, 16]),
    label_fraction=st.sampled_from([1, 0.1, 0.25]),
    pretrained=st.booleans(),
    seed=st.sampled_from([None, 0, 12]),
)


@pytest.mark.parametrize(
    ("settings", "suffix"),
    [
        ({"label_fraction": 1.0, "pretrained": False}, ""),
        ({"seed": 0, "optimizer": "adamw", "initial_lr": 1e-5, "patches_per_update": 8}, "_adamw_lr1e-05_batch8_seed0"),
        ({"set_aside": 0.1, "patience": 20}, "_aside0.1_patience20"),
        ({"label_fraction": 0.1, "pretrained": True, "seed": 2}, "_labels0.1_pretrained_seed2"),
        ({"pretrains": "MMSCATrainer_noGAF", "seed": 1}, "_forMMSCATrainer_noGAF_seed1"),
    ],
)
def test_suffixes_are_those_of_format_1(settings, suffix):
    assert RunConfig(**settings).suffix == suffix


@given(configs, configs)
def test_settings_come_back_from_the_plans_and_only_equal_ones_share_a_name(one, other):
    assert RunConfig.from_plans(one.to_plans() | {"patch_size": [8, 8]}) == one
    assert (one.suffix == other.suffix) == (one == other)


@given(configs, st.sets(st.sampled_from(["label_fraction", "pretrained", "seed"])))
def test_a_name_without_some_settings_is_that_of_the_others(config, dropped):
    rest = RunConfig.from_plans({key: value for key, value in config.to_plans().items() if key not in dropped})
    assert RunConfig.strip_suffix(f"2d{config.suffix}", *dropped) == f"2d{rest.suffix}"


@pytest.mark.parametrize("name", [0, 12, "all"])
def test_a_fold_is_found_by_the_name_of_its_run(tmp_path, name):
    fold = ModelFolder.named(tmp_path, "MMSCATrainer_fast", "nnUNetPlans", "2d_seed1").fold(name)
    assert fold.run_name == f"MMSCATrainer_fast__nnUNetPlans__2d_seed1__fold_{name}"
    model = Fold.of_run(tmp_path, fold.run_name).model
    assert (model.trainer, model.plans_name, model.configuration_name) == (
        "MMSCATrainer_fast",
        "nnUNetPlans",
        "2d_seed1",
    )
    assert model.fold(fold.name) == fold and fold.name == name and not fold.is_finished
