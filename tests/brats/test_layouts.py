"""Copies that exist in the wild give the same dataset as a clean one."""

import json
import shutil
import tarfile
import zipfile

import nibabel
import numpy as np
import pandas as pd
import pytest
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient

from nnunet_mmmsca.brats.phantoms import write_phantom

from downloads import SUFFIXES, as_decathlon, in_world, move, reorient, uncompress
from helpers import rewrite, snapshot, voxels

CASES = ("BraTS20_Training_354", "BraTS20_Training_355")
FORMS = {}


def form(change):
    """`change` rearranges a clean download, and may return what to name in its place."""
    FORMS[change.__name__] = change
    return change


def files(source):
    return sorted(source.rglob("*.nii.gz"))


def parts(path):
    return path.name.removesuffix(".nii.gz").rpartition("_")[::2]


@form
def uncompressed_in_capitals(source):
    for path in map(uncompress, files(source)):
        path.rename(path.with_name(path.name.upper()))


@form
def mixed_letter_case(source):
    for path in files(source)[::2]:
        path.rename(path.with_name(path.name.lower().replace("t2", "T2")))


@form
def grades_doubled_folders_spaces_and_accents(source):
    for case, grade in zip(CASES, ("HGG", "LGG"), strict=True):
        move(source / case, source / "données é" / "MICCAI" / "MICCAI" / grade / case / case)


@form
def everything_twice(source):
    for case in CASES:
        shutil.copytree(source / case, source / "again" / case)


@form
def with_unlabelled_cases(source):
    for folder, name in ((source, "BraTS20_Validation_001"), (source / "ValidationData", "BraTS2021_00001")):
        next(write_phantom(folder, name, seed=9).glob("*seg*")).unlink()


@form
def macos_files(source):
    for path in files(source):
        path.with_name("._" + path.name).write_bytes(b"\0\5\26\7")
    shutil.copytree(source / CASES[0], source / "__MACOSX" / "BraTS20_Training_001")


@form
def a_zip(source):
    macos_files(source)
    return [shutil.make_archive(source.parent / "brats 2020", "zip", source)]


@form
def a_tar_and_a_compressed_one(source):
    return [
        shutil.make_archive(source.parent / c, kind, source / c)
        for c, kind in zip(CASES, ("tar", "gztar"), strict=True)
    ]


@form
def a_tar_within_a_zip(source):
    shutil.make_archive(source / "Training_Data", "tar", source, CASES[0])
    shutil.rmtree(source / CASES[0])
    return [shutil.make_archive(source.parent / "kaggle", "zip", source)]


@form
def a_processed_set_beside_the_originals(source):
    for path in files(source):
        shutil.copy(path, path.with_name("{}_n4_{}.nii.gz".format(*parts(path))))


@form
def flat(source):
    for path in files(source):
        move(path, source / path.name)


@form
def a_folder_for_each_sequence(source):
    for path in files(source):
        move(path, source / parts(path)[1].upper() / path.name)


@form
def a_folder_for_each_sequence_without_suffixes(source):
    for path in files(source):
        move(path, source / parts(path)[1].replace("seg", "masks") / f"{parts(path)[0]}.nii.gz")


@form
def bare_names(source):
    for path in files(source):
        path.rename(path.with_name(parts(path)[1].replace("t1ce", "t1c").replace("flair", "T2_FLAIR") + ".nii.gz"))


@form
def kaggles_case_355(source):
    uncompress(source / CASES[1] / f"{CASES[1]}_seg.nii.gz").rename(source / CASES[1] / "W39_1998.09.19_Segm.nii")


@form
def a_folder_in_place_of_a_file(source):
    for suffix, inner in (("flair", "00000057_brain_flair.nii"), ("t1ce", "00000057_brain_t1.nii")):
        path = uncompress(source / CASES[0] / f"{CASES[0]}_{suffix}.nii.gz")
        move(path.rename(source / inner), path / inner)


@form
def strays(source):
    wrong, case = source / CASES[1] / f"{CASES[1]}_seg.nii.gz", CASES[0]
    for name in ("mask", f"{case}_flair_bet", f"{case}_n4_t1", case, f"{case}_pred_seg", "old_seg", f"{case}_t1_old"):
        for folder in (source, source / case) if name != f"{case}_n4_t1" else (source / case,):
            shutil.copy(wrong, folder / f"{name}.nii.gz")


@form
def float_labels_and_a_fourth_axis(source):
    for path in files(source):
        rewrite(path, np.float64 if "seg" in path.name else lambda array: array[..., None])


@form
def ras_and_las(source):
    for index, path in enumerate(files(source)):
        reorient(path, "RAS" if index < 5 or index % 2 else "LAS")


@form
def other_codes_and_rounding_noise(source):
    random = np.random.default_rng(0)
    for index, path in enumerate(files(source)):
        reorient(path, "RAS")
        affine = nibabel.load(path).affine + np.pad(random.normal(0, 2e-5, (3, 4)), [(0, 1), (0, 0)])
        image = nibabel.Nifti1Image(voxels(path), affine)
        image.set_qform(affine, code=index % 3)
        image.set_sform(affine, code=0 if index % 3 == 1 else 2)
        nibabel.save(image, path)


@form
def a_csv_of_paths(source):
    rows = [["My cases"], [], ["FLAIR", "Subject ID", "T1", "T1c", "T2", "Mask", "age"]]
    for number, case in enumerate(CASES):
        names = {suffix: f"scans\\{number} é;{index}.nii.gz" for index, suffix in enumerate((*SUFFIXES, "seg"))}
        for suffix, name in names.items():
            move(source / case / f"{case}_{suffix}.nii.gz", source / name.replace("\\", "/"))
        rows.append([f'"{cell}"' for cell in (names.pop("flair"), case, *names.values(), "61,5")])
    (source / "cases.csv").write_text("\r\n".join(map(";".join, rows)), "utf-8-sig")
    return [source / "cases.csv"]


@form
def an_nnunet_dataset_with_its_own_order_and_labels(source):
    order = {"flair": "FLAIR", "t2": "T2", "t1": "T1", "t1ce": "T1c"}
    for path in files(source):
        case, suffix = parts(path)
        if suffix == "seg":
            rewrite(move(path, source / "labelsTr" / f"{case}.nii.gz"), lambda mask: np.uint8([0, 3, 1, 0, 2])[mask])
        else:
            move(path, source / "imagesTr" / f"{case}_000{list(order).index(suffix)}.nii.gz")
    labels = {"background": 0, "edema": 1, "enhancing": 2, "necrosis": 3}
    (source / "dataset.json").write_text(
        json.dumps({"channel_names": dict(enumerate(order.values())), "labels": labels})
    )


@pytest.fixture
def source(tmp_path):
    for seed, case in enumerate(CASES):
        write_phantom(tmp_path / "download", case, seed=seed)
    return tmp_path / "download"


def assert_converted(dataset, name, clean):
    """Against the download itself, by what each channel and region means."""
    described = json.loads((dataset / "dataset.json").read_text())
    images = [dataset / "imagesTr" / f"{name}_000{channel}.nii.gz" for channel in range(4)]
    assert list(described["channel_names"].values()) == ["T1", "T1ce", "T2", "Flair"]
    for suffix, image in zip(SUFFIXES, images, strict=True):
        assert np.array_equal(in_world(image), in_world(clean / f"{clean.name}_{suffix}.nii.gz"))
    labels, mask = in_world(dataset / "labelsTr" / f"{name}.nii.gz"), in_world(clean / f"{clean.name}_seg.nii.gz")
    for region, values in {"whole tumor": [1, 2, 4], "tumor core": [1, 4], "enhancing tumor": [4]}.items():
        assert np.array_equal(np.isin(labels, described["labels"][region]), np.isin(mask, values))
    NibabelIOWithReorient().read_images([*images, dataset / "labelsTr" / f"{name}.nii.gz"])


@pytest.mark.parametrize("change", FORMS.values(), ids=FORMS)
def test_a_copy_converts_and_scores_as_the_clean_download(mmsca, convert, source, tmp_path, change):
    clean = shutil.copytree(source, tmp_path / "clean")
    sources = change(source) or [source]
    before = snapshot(source)
    dataset = convert(*sources)
    assert sorted(path.name for path in (dataset / "labelsTr").iterdir()) == [f"{case}.nii.gz" for case in CASES]
    for case in CASES:
        assert_converted(dataset, case, clean / case)
    assert snapshot(source) == before and list(dataset.parent.iterdir()) == [dataset]
    if len(sources) == 1:
        mmsca("evaluate", *sources, dataset / "labelsTr", "-o", tmp_path / "scores.csv")
        assert pd.read_csv(tmp_path / "scores.csv")["dice"].tolist() == [1] * 10


def test_the_grid_of_2024(convert, tmp_path):
    case = write_phantom(tmp_path / "in", CASES[0], seed=0, shape=(46, 55, 46))
    for path in files(case):
        rewrite(path, lambda array: array.repeat(4, 0).repeat(4, 1).repeat(4, 2)[1:-1, 1:-1, 1:-1], affine=np.eye(4))
    assert voxels(path).shape == (182, 218, 182)
    assert_converted(convert(case), CASES[0], case)


@pytest.mark.parametrize("order", [None, {"t1": "T1w", "t2": "T2w", "t1ce": "t1gd", "flair": "FLAIR"}])
def test_the_decathlon_with_and_without_its_dataset_json(convert, source, tmp_path, order):
    as_decathlon(source / CASES[0], task := tmp_path / "Task01", "BRATS_001", **{"order": order} if order else {})
    shutil.copytree(task / "imagesTr", task / "imagesTs")
    (task / "imagesTs/BRATS_001.nii.gz").rename(task / "imagesTs/BRATS_485.nii.gz")
    if order:
        labels = dict(enumerate(["background", "edema", "non-enhancing tumor", "enhancing tumour"]))
        (task / "dataset.json").write_text(json.dumps({"modality": dict(enumerate(order.values())), "labels": labels}))
    assert_converted(convert(task), "BRATS_001", source / CASES[0])


def test_a_hospitals_own_names_need_their_labels_stated(convert, source, tmp_path):
    case = source / CASES[0]
    (tmp_path / "own/Müller 1").mkdir(parents=True)
    for path in files(case):
        shutil.copy(path, tmp_path / "own/Müller 1" / f"{parts(path)[1]}.nii.gz")
    assert "--edition" in convert(tmp_path / "own", "--skip-bad", fails=True)
    assert_converted(convert(tmp_path / "own", "--edition", "2021"), "Müller 1", case)
    rewrite(tmp_path / "own/Müller 1/seg.nii.gz", lambda mask: mask * 10)
    flags = ("--label-map", "auto", "--label-map", "40=enhancing, 20=Edema, 10=necrosis")
    pooled = convert(source / CASES[1], tmp_path / "own", *flags)
    assert_converted(pooled, "Müller 1", case)
    assert_converted(pooled, CASES[1], source / CASES[1])
    assert "once for each" in convert(source / CASES[1], tmp_path / "own", *flags[2:], fails=True)
    (tmp_path / "own/Müller 2").mkdir()
    assert "Müller 2 has no scan" in convert(tmp_path / "own", *flags[2:], fails=True)
    assert "'1=tumour'" in convert(tmp_path / "own", "--label-map", "1=tumour", fails=True)


def test_a_download_beside_its_converted_copy_keeps_its_labels(convert, source):
    copy = shutil.copytree(convert(source), source.parent / "copy")
    for sources in ((source, copy), (copy, source)):
        assert_converted(convert(*sources), CASES[0], source / CASES[0])


def test_a_declared_tissue_that_brats_lacks_is_not_erased(convert, source):
    copy = shutil.copytree(convert(source, "--labels", "classes"), source.parent / "copy")
    described = json.loads((copy / "dataset.json").read_text())
    (copy / "dataset.json").write_text(json.dumps(described | {"labels": described["labels"] | {"haemorrhage": 4}}))
    assert "--label-map" in convert(copy, fails=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2", "no header"),
        ("case,t1,t1n\n", "mean the same"),
        ("case,t1,t1ce,t2,flair,seg\n../up,a,b,c,d,e", "line 2"),
        ("case,t1,t1ce,t2,flair,seg\nx,a,1,b,c,d,e", "more cells"),
        ("case,t1,t1ce,t2,flair,seg\nx,a,,c,d,e", "missing"),
        ("case,t1,t1ce,t2,flair,seg\nx,gone.nii,b,c,d,e", "gone.nii cannot be read"),
    ],
)
def test_a_bad_csv_is_refused_with_the_cause(convert, tmp_path, text, cause):
    (tmp_path / "cases.csv").write_text(text)
    assert cause in convert(tmp_path / "cases.csv", "--edition", "2021", fails=True)


@pytest.mark.parametrize("name", ["../escaped.nii", "a/../../../escaped.nii", "..\\escaped.nii", "{tmp}/escaped.nii"])
def test_an_archive_cannot_write_outside_its_folder(convert, tmp_path, name):
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr(name.format(tmp=tmp_path), "x")
    assert "outside its own folder" in convert(tmp_path / "bad.zip", fails=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["bad.zip"]


def test_a_link_in_an_archive_is_not_followed(convert, source, tmp_path):
    with tarfile.open(tmp_path / "bad.tar", "w") as archive:
        link = tarfile.TarInfo("folder")
        link.type, link.linkname = tarfile.SYMTYPE, str(source)
        archive.addfile(link)
        archive.add(files(source)[0], "folder/escaped.nii.gz")
    convert(tmp_path / "bad.tar", fails=True)
    assert not list(tmp_path.rglob("escaped*"))


def test_an_archive_cannot_expand_without_limit(convert, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_BZIP2) as archive, archive.open("a.nii", "w") as file:
        for _ in range(270):
            file.write(bytes(2**20))
    assert "expands to more than" in convert(tmp_path / "bomb.zip", fails=True)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_unfinished_download_is_refused_even_if_it_ends_between_cases(convert, source, tmp_path, kind):
    archive = tmp_path / shutil.make_archive(tmp_path / "part", kind, source)
    end = archive.stat().st_size // 2
    if kind == "tar":
        with tarfile.open(archive) as tar:
            end = tar.getmember(f"./{CASES[1]}").offset
    archive.write_bytes(archive.read_bytes()[:end])
    assert "cannot be unpacked" in convert(archive, "--skip-bad", fails=True)
