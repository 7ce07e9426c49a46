"""`mmsca predict` and `Segmenter`."""

import os
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch

from nnunet_mmmsca import Segmenter
from nnunet_mmmsca.brats.phantoms import write_phantom
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.inference.predict import predict as predict_all
from nnunet_mmmsca.nnunet.folders import ModelFolder
from nnunet_mmmsca.postprocessing.thresholds import Thresholds

from downloads import SUFFIXES, as_decathlon, as_nnunet, in_world, move, reorient, reoriented
from helpers import edit, rewrite, run, snapshot, voxels

CASE, OTHER, NEW = "BraTS2021_00100", "BraTS2021_00101", "BraTS-GLI-00100-000"
TO_2021 = np.array([0, 2, 1, 4], np.uint8)


def add_fold(model, fold):
    """Other weights that still segment."""
    checkpoint = torch.load(model / "fold_0/checkpoint_final.pth", weights_only=False)
    for name, weight in checkpoint["network_weights"].items():
        if "seg_layers" in name:
            weight += 0.2 * weight.abs().mean() * torch.randn_like(weight)
    (model / f"fold_{fold}").mkdir(exist_ok=True)
    torch.save(checkpoint, model / f"fold_{fold}/checkpoint_final.pth")


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.mark.parametrize(
    ("trainer", "reader"),
    [
        ("MMSCATrainer", None),
        *(
            pytest.param("StockTrainer", reader, marks=pytest.mark.slow)
            for reader in ("SimpleITKIO", "SimpleITKIOWithReorient")
        ),
    ],
)
def test_tiles_give_the_stock_commands_mask_with_folds_and_mirroring(
    mmsca, copy_model, case, tmp_path, trainer, reader
):
    add_fold(model := copy_model(trainer), 1)
    if reader:
        edit(model / "plans.json", lambda plans: plans.update(image_reader_writer=reader))
    for path in case.iterdir():
        reorient(path, "RSA")
    scans = as_nnunet(case, tmp_path / "scans")
    flags = ("-m", model, "-f", 0, 1, "-device", "cpu")
    run("nnUNetv2_predict_from_modelfolder", "-i", scans, "-o", tmp_path / "stock", *flags, "-npp", 1, "-nps", 1)
    stock = TO_2021[voxels(tmp_path / "stock" / f"{CASE}.nii.gz")]
    mmsca("predict", scans, "-o", tmp_path / "tiles", *flags, "--tiles")
    assert stock.any() and np.array_equal(voxels(tmp_path / "tiles" / f"{CASE}.nii.gz"), stock)
    if not reader:
        mmsca("predict", scans, "-o", tmp_path / "fast", *flags)
        assert (voxels(tmp_path / "fast" / f"{CASE}.nii.gz") != stock).sum() < 0.02 * np.count_nonzero(stock)


def test_masks_mean_what_their_edition_means_and_evaluate_knows_it(mmsca, predict, case, tmp_path):
    write_phantom(tmp_path / "in", NEW, seed=100)
    out = predict(tmp_path / "in")
    old, new, truth = (voxels(p) for p in (out / f"{CASE}.nii.gz", out / f"{NEW}.nii.gz", case / f"{CASE}_seg.nii.gz"))
    assert np.array_equal(np.minimum(old, 3), new) and old.dtype == np.uint8
    assert dice(old == 2, truth == 2) > 0.5 and dice(old == 4, truth == 4) > 0.5
    assert np.array_equal(voxels(predict(case, "--edition", "2023", to="2023") / f"{CASE}.nii.gz"), new)
    mmsca("evaluate", tmp_path / "in", out, "-o", tmp_path / "scores.csv")
    scores = pd.read_csv(tmp_path / "scores.csv").pivot(index="case", columns="region")
    assert scores["dice"]["ED"].tolist() == pytest.approx([dice(old == 2, truth == 2)] * 2)
    volumes = pd.read_csv(out / "volumes.csv").set_index("case")
    assert volumes["TC_ml"][CASE] == pytest.approx(np.isin(old, (1, 4)).sum() * 6**3 / 1000)
    assert volumes["ET_ml"].tolist() == pytest.approx(scores["predicted_ml"]["ET"].tolist())


@pytest.mark.parametrize("reader", ["NibabelIOWithReorient", "SimpleITKIO"])
def test_lps_ras_and_coronal_storage_give_one_mask_in_world_space(model, case, device, reader):
    edit(model / "plans.json", lambda plans: plans.update(image_reader_writer=reader))
    segmenter, masks = Segmenter(model, device=device.type, mirror=False), []
    for axes in ("LPS", "RAS", "LSP"):
        images = {name: reoriented(nibabel.load(case / f"{CASE}_{name}.nii.gz"), axes) for name in SUFFIXES}
        masks.append(segmenter(**images, edition="2021"))
        assert masks[-1].shape == images["t1"].shape and np.array_equal(masks[-1].affine, images["t1"].affine)
    assert in_world(masks[0]).any() and all(np.array_equal(in_world(mask), in_world(masks[0])) for mask in masks)


def test_every_way_to_name_a_case_gives_the_same_mask(predict, model, case, tmp_path):
    expected = voxels(predict(case) / f"{CASE}.nii.gz")
    files = {name: case / f"{CASE}_{name}.nii.gz" for name in SUFFIXES}
    flags = [part for name, file in files.items() for part in (f"--{name}", file)]
    archive = shutil.make_archive(tmp_path / "download", "zip", case.parent)
    for index, arguments in enumerate([flags, [as_nnunet(case, tmp_path / "scans")], [archive]]):
        assert np.array_equal(voxels(predict(*arguments, to=str(index)) / f"{CASE}.nii.gz"), expected)
    as_decathlon(case, tmp_path / "Task01", "BRATS_001")
    assert np.array_equal(TO_2021[voxels(predict(tmp_path / "Task01", to="4d") / "BRATS_001.nii.gz")], expected)
    segmenter = Segmenter(str(model), mirror=False, device="cpu")
    assert all(np.array_equal(mask.dataobj, expected) for mask in (segmenter(str(case)), segmenter(**files)))


def test_the_channel_order_comes_from_the_model(predict, copy_model, case, tmp_path):
    expected, model = voxels(predict(case) / f"{CASE}.nii.gz"), copy_model(to="reversed")
    names = dict(enumerate(["FLAIR", "t2w", "T1Gd", "t1n"]))
    edit(model / "dataset.json", lambda dataset: dataset.update(channel_names=names))
    numbered = as_nnunet(case, tmp_path / "scans")
    for suffix, other in zip(SUFFIXES, SUFFIXES[::-1], strict=True):
        move(case / f"{CASE}_{suffix}.nii.gz", tmp_path / "swapped" / f"{CASE}_{other}.nii.gz")
    for source in (numbered, tmp_path / "swapped"):
        assert np.array_equal(voxels(predict(source, models=[model], to="again") / f"{CASE}.nii.gz"), expected)


def test_an_ensemble_averages_probabilities_and_maps_where_its_members_differ(predict, model, copy_model, case):
    models = [model, copy_model("StockTrainer")]
    extras = ("--save_probabilities", "--disagreement", "--overlay")
    alone = [predict(case, extras[0], models=[each], to=each.name) for each in models]
    both = predict(case, *extras, models=models)
    mean = np.mean([voxels(each / f"probabilities/{CASE}.nii.gz") for each in alone], axis=0)
    np.testing.assert_allclose(voxels(both / f"probabilities/{CASE}.nii.gz"), mean, atol=1e-6)
    mask = voxels(both / f"{CASE}.nii.gz")
    assert np.array_equal(mask == 4, mean[..., 2] > 0.5) and np.array_equal(mask > 0, (mean > 0.5).any(axis=-1))
    differing = sum(50 * (voxels(each / f"{CASE}.nii.gz") != mask) for each in alone)
    assert differing.any() and np.array_equal(voxels(both / f"disagreement/{CASE}.nii.gz"), differing)
    assert (both / f"overlays/{CASE}.png").read_bytes().startswith(b"\x89PNG")
    assert "at least two folds" in predict(case, "--disagreement", fails=True)


def test_a_model_of_classes_joins_one_of_regions(model, copy_model, case):
    classes = copy_model(to="classes")
    labels = {"background": 0, "enhancing": 1, "edema": 2, "necrosis": 3}
    edit(classes / "dataset.json", lambda dataset: (dataset.update(labels=labels), dataset.pop("regions_class_order")))
    checkpoint = torch.load(file := classes / "fold_0/checkpoint_final.pth", weights_only=False)
    sums = torch.tensor([[0.0, 0, 0], [1, 1, 1], [1, 0, 0], [1, 1, 0]])  # Of the logits of WT, TC and ET.
    for name, weight in checkpoint["network_weights"].items():
        if "seg_layers" in name:
            checkpoint["network_weights"][name] = torch.tensordot(sums, weight, 1)
    torch.save(checkpoint, file)
    first, *others = (np.asarray(Segmenter(m, mirror=False)(case).dataobj) for m in (model, classes, [model, classes]))
    assert all(dice(mask == label, first == label) > 0.9 for mask in others for label in (2, 4))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (os.remove, "is missing"),
        (lambda path: rewrite(path, lambda image: image * 0), "is blank"),
        (lambda path: rewrite(path, lambda image: np.where(image > 600, np.nan, image)), "NaN"),
        (lambda path: rewrite(path, affine=np.eye(4)), "affines differ"),
        (lambda path: path.write_bytes(path.read_bytes()[:-6]), "cannot be read"),
        (lambda path: shutil.copy(path.with_name(f"{CASE}_t1.nii.gz"), path), "the same image"),
    ],
)
def test_a_bad_case_is_named_and_the_others_finish(predict, case, tmp_path, spoil, cause):
    write_phantom(case.parent, OTHER, seed=101)
    spoil(case / f"{CASE}_t2.nii.gz")
    message = predict(case.parent, fails=True)
    assert cause in message and f"{CASE}_t2.nii.gz" in message
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == [f"{OTHER}.nii.gz", "volumes.csv"]


def test_a_rerun_skips_only_what_the_same_scans_model_and_settings_made(predict, model, case):
    mask = predict(case) / f"{CASE}.nii.gz"

    def remade(*flags):
        before = mask.stat().st_mtime_ns
        predict(case, *flags)
        return mask.stat().st_mtime_ns != before

    assert [remade(), remade("--tiles"), remade("--tiles"), remade("--overlay"), remade()] == [0, 1, 0, 1, 0]
    add_fold(model, 0)
    assert remade() and not (mask.parent / f"overlays/{CASE}.png").exists()
    Thresholds(enhancing_mm3=100).store(ModelFolder(model))
    assert remade() and remade("--no-postprocessing")
    rewrite(case / f"{CASE}_t2.nii.gz", lambda image: image * 2)
    assert remade("--no-postprocessing")
    mask.write_bytes(mask.read_bytes()[:-20])
    assert remade("--no-postprocessing")


def test_another_models_mask_is_kept_and_the_models_are_named(mmsca, predict, model, case, tmp_path):
    first = (predict(case) / f"{CASE}.nii.gz").read_bytes()
    add_fold(model, 1)
    out = predict(case)
    assert f"Model: {model}. Folds: 0, 1." in mmsca.log and f"Kept in {out / 'replaced'}" in mmsca.log
    assert (out / f"replaced/1/{CASE}.nii.gz").read_bytes() == first != (out / f"{CASE}.nii.gz").read_bytes()
    assert "Cases: 1." in mmsca("evaluate", case, out, "-o", tmp_path / "scores.csv")


def test_patients_whose_files_have_the_same_names_do_not_replace_each_other(predict, case, tmp_path):
    flags = [
        [
            part
            for name in SUFFIXES
            for part in (f"--{name}", move(each / f"{each.name}_{name}.nii.gz", each / f"input/{name}.nii.gz"))
        ]
        for each in (case, write_phantom(case.parent, OTHER, seed=101))
    ]
    (tmp_path / "out").mkdir()
    (tmp_path / "out/volumes.csv").write_text("my own")
    predict(*flags[0])
    assert "--name" in predict(*flags[1], fails=True)
    assert pd.read_csv(predict(*flags[1], "--name", "second") / "volumes.csv")["case"].tolist() == ["input", "second"]
    assert (tmp_path / "out/replaced/1/volumes.csv").read_text() == "my own"


def test_predictions_within_a_download_are_not_taken_for_its_labels(predict, convert, case):
    (write_phantom(case.parent / "validation", OTHER, seed=101) / f"{OTHER}_seg.nii.gz").unlink()
    for _ in range(2):
        predict(case.parent, to="in/masks")
    assert [path.name for path in (convert(case.parent) / "labelsTr").iterdir()] == [f"{CASE}.nii.gz"]


def test_one_fold_may_be_given_as_a_number(model):
    add_fold(model, 1)
    assert [len(Segmenter(model, folds=folds).models[0].networks) for folds in (0, None)] == [1, 2]


def test_inputs_are_never_overwritten(predict, case, tmp_path):
    as_decathlon(case, tmp_path / "Task01", "BRATS_001")
    before = snapshot(tmp_path / "Task01")
    for source, folder in (("Task01/imagesTr", "imagesTr"), ("Task01", "imagesTr"), ("Task01", "labelsTr")):
        assert "one of the inputs" in predict(tmp_path / source, to=f"Task01/{folder}", fails=True)
    assert snapshot(tmp_path / "Task01") == before


def test_a_checkpoint_cannot_run_code(model, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = model / "fold_0/checkpoint_final.pth"
    torch.save(torch.load(file, weights_only=False) | {"logging": Payload()}, file)
    with pytest.raises(MMSCAError, match="could run code"):
        Segmenter(model)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("network_class_name", "planted.Network"),
        ("nonlin", "planted.Layer"),
        ("nonlin", "torch.nn.modules.module.torch.fx.GraphModule"),
        ("resampling_fn_data", "deepcopy"),
        ("preprocessor_name", "load_pickle"),
        ("label_manager", "join"),
    ],
)
def test_plans_can_name_only_what_is_known(model, tmp_path, monkeypatch, key, name):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)

    def plant(entry):
        if isinstance(entry, dict):
            entry |= {key: name} if key in entry else {}
            list(map(plant, entry.values()))

    edit(model / "plans.json", plant)
    with pytest.raises(MMSCAError, match=f"would import {name}"):
        Segmenter(model)
    assert not (tmp_path / "ran").exists()


def test_a_model_that_cannot_serve_is_refused_with_the_reason(predict, model, case):
    assert "fold_3" in predict(case, "-f", 3, fails=True)
    assert "not an nnU-Net model" in predict(case, models=[model / "fold_0"], fails=True)
    assert "also needs t1ce and flair" in predict("--t1", case, "--t2", case, fails=True)
    edit(model / "dataset.json", lambda dataset: dataset.update(labels={"background": 0, "liver": 1}))
    assert "do not fit" in predict(case, fails=True)
    (model / "fold_0/checkpoint_final.pth").write_bytes(b"PK")
    assert "not a whole checkpoint" in predict(case, fails=True)


def test_a_prediction_that_is_trained_on_keeps_its_tissues_or_is_refused(predict, convert, case):
    dataset, written = convert(case), predict(case, "--edition", "2023") / f"{CASE}.nii.gz"
    label, expected = dataset / f"labelsTr/{CASE}.nii.gz", np.array([0, 2, 1, 3])[voxels(written)]
    shutil.copy(written, label)
    assert (expected == 1).any() and np.array_equal(voxels(convert(dataset) / "labelsTr" / label.name), expected)
    image = nibabel.load(written)
    nibabel.save(nibabel.Nifti1Image(expected.astype(np.uint8), image.affine, image.header), label)
    assert "edited since" in convert(dataset, fails=True)
    again = convert(dataset, "--label-map", "1=oedema,2=necrosis,3=enhancing")
    assert np.array_equal(voxels(again / "labelsTr" / label.name), expected)


def test_asking_for_another_extra_keeps_the_earlier_ones(predict, case):
    before = snapshot(predict(case, "--save_probabilities") / "probabilities")
    out = predict(case, "--overlay")
    assert before and snapshot(out / "probabilities") == before and (out / f"overlays/{CASE}.png").exists()


def test_a_case_that_does_not_fit_the_device_stops_no_other(model, case, tmp_path):
    write_phantom(case.parent, OTHER, seed=101)
    segmenter = Segmenter(model, mirror=False, device="cpu")

    def fail(_, images):
        if images[0].shape == (1, 4, 16, 16, 16):  # A single tile is the last resort.
            hook.remove()
        raise torch.OutOfMemoryError

    hook = segmenter.models[0].networks[0].register_forward_pre_hook(fail)
    with pytest.raises(MMSCAError, match=f"{CASE}.* ran out of memory.*-device cpu"):
        predict_all(segmenter, [case.parent], tmp_path / "out")
    assert pd.read_csv(tmp_path / "out/volumes.csv")["case"].tolist() == [OTHER]
