import collections
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
from PIL import Image
from test_volumes import BODY, picture, write_nifti, write_series
from typer.testing import CliRunner

import declearn_torchdata as dt
from declearn_torchdata.cli.main import app
from declearn_torchdata.cohort import files
from declearn_torchdata.errors import DataError, OptionError

GREY = np.uint8([[0, 51, 102], [153, 204, 255]])
IMAGE = {"image": True, "size": [2, 3], "mode": "L"}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("site/scans").mkdir(parents=True)
    Image.fromarray(GREY).save("site/scans/a.png")


@pytest.fixture
def reads(monkeypatch):
    counts, read = collections.Counter(), files.read_file

    def counting(path, rule):
        counts[path.name] += 1
        return read(path, rule)

    monkeypatch.setattr(files, "read_file", counting)
    return counts


def dataset(paths, rule=IMAGE, **more):
    pd.DataFrame({"scan": paths, "n": range(len(paths))}).to_csv("site/t.csv", index=False)
    schema = dt.Schema({"x": {"scan": rule | more}, "y": {"n": {}}})
    return dt.TorchDataset(dt.read_table("site/t.csv"), schema=schema)


def inputs(data):
    return next(data.generate_batches(100, drop_remainder=False))[0]


def test_paths_start_at_the_tables_file_or_else_at_the_working_folder():
    paths = ["scans/a.png", "scans\\a.png", " .\\scans\\a.png", Path("site/scans/a.png").resolve()]
    assert np.allclose(inputs(dataset(paths)), np.tile(GREY / 255, (4, 1, 1, 1)))
    data = dt.TorchDataset({"scan": ["site/scans/a.png"]}, schema=dt.Schema({"x": {"scan": IMAGE}}))
    assert np.allclose(inputs(data), GREY / 255)
    colour = inputs(dataset(paths[:1], {"image": True, "size": [4, 5]}, centre=0.5, scale=0.5))
    assert torch.allclose(colour[0], dt.decode_image(paths[3], size=(4, 5)) / 127.5 - 1, atol=1e-6)


def test_a_linked_table_has_a_folder_of_its_own():
    Path("site/scans.csv").write_text("pid,file,day\n1,gone.png,2\n1,scans/a.png,1\n")
    rule = IMAGE | {"table": "scans", "column": "file", "take": "first", "order": "day"}
    schema = dt.Schema({"person": "pid", "x": {"scan": rule}})
    tables = {"scans": dt.read_table("site/scans.csv")}
    assert np.allclose(
        inputs(dt.TorchDataset({"pid": [1]}, schema=schema, tables=tables)), GREY / 255
    )


def test_one_picture_in_every_form():
    wide, sagittal = GREY.astype(np.uint16) * 4, [0, 1, 0, 0, 0, -1]
    Image.fromarray(wide).save("site/wide.png")
    picture("site/plain", GREY, ImagePositionPatient=[0, 0, 0], ImageOrientationPatient=sagittal)
    picture("site/inverse.dcm", 255 - GREY, "MONOCHROME1")
    picture("site/rgb.dcm", np.dstack([GREY] * 3), "RGB")
    picture("site/ct.dcm", wide + 1024, RescaleSlope=1, RescaleIntercept=-1024)
    narrow, others = ["scans/a.png", "plain", "inverse.dcm", "rgb.dcm"], ["wide.png", "ct.dcm"]
    assert np.allclose(inputs(dataset(narrow)), GREY / 255)
    assert np.allclose(inputs(dataset(narrow + others, window=[0, 1020])), GREY / 255)
    for path in [*narrow[:2], narrow[3]]:
        found = inputs(dataset([path], window=[51, 204]))
        assert np.allclose(found, [[0, 0, 1 / 3], [2 / 3, 1, 1]])
    for path in others:
        with pytest.raises(DataError, match=f"{path}.* window = .* in the schema"):
            dataset([path])


@pytest.mark.filterwarnings("ignore")
def test_fitting_leaves_out_what_is_filled():
    schema = dt.Schema({"x": {"scan": IMAGE | {"range": [0, 1], "missing": "fill"}}})
    found = schema.fit({"scan": ["site/scans/a.png", "gone.png"]}).to_dict()["x"]["scan"]
    assert (found["centre"], found["scale"]) == pytest.approx((0.5, GREY.std() / 255))


def test_volumes():
    write_series(Path("site/007"))
    write_nifti("site/v.nii.gz")
    rule, paths = {"volume": True, "size": [5, 4, 3]}, ["007", "v.nii.gz"]
    assert np.array_equal(inputs(dataset(paths, rule)), [[BODY]] * 2)
    assert np.allclose(inputs(dataset(paths, rule, window=[0, 30])), (BODY / 30).clip(0, 1))
    for voxels, cause in [(np.stack([BODY] * 2, -1), "2 channels"), (BODY * np.nan, "NaN")]:
        write_nifti("site/v.nii.gz", voxels)
        with pytest.raises(DataError, match=f"line 3 .*v.nii.gz.* {cause}"):
            dataset(paths, rule)
    with pytest.raises(OptionError, match="size"):
        dataset(paths, rule, size=[4096] * 3)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (None, "cell is empty"),
        ("gone.png", "no file at .*gone.png"),
        ("scans", "no file at .*scans"),
        ("t.csv", "t.csv.* cannot be decoded"),
        ("loop.dcm", "loop.dcm.* 2 frames"),
    ],
)
def test_a_file_that_cannot_be_read_is_missing(path, cause):
    picture("site/loop.dcm", np.stack([GREY, GREY]))
    paths, told = ["scans/a.png", path], f"line 3 .*{cause}"
    with pytest.raises(DataError, match=told) as error:
        dataset(paths)
    assert "line 3" not in repr(error.value)
    with pytest.warns(UserWarning) as said:
        assert len(inputs(dataset(paths, missing="drop"))) == 1
        filled = inputs(dataset(paths, missing="fill", range=[0, 1]))
    assert np.allclose(filled[0], GREY / 127.5 - 1, atol=1e-6) and not filled[1].any()
    assert sum("line 3" in str(one.message) for one in said) == 2 * bool(path)


@pytest.mark.filterwarnings("ignore")
def test_files_are_kept_up_to_a_limit_and_else_read_for_each_batch(reads, monkeypatch):
    monkeypatch.setattr(files, "_KEPT_BYTES", GREY.size)
    Image.fromarray(GREY).save("site/b.png")
    data = dataset(["scans/a.png", "b.png", "gone.png", "scans/a.png"], missing="fill")
    assert reads == {"a.png": 1, "b.png": 1, "gone.png": 1}
    batch = inputs(data)
    assert reads == {"a.png": 1, "b.png": 2, "gone.png": 1}
    assert torch.equal(inputs(pickle.loads(pickle.dumps(data))), batch)


@pytest.mark.filterwarnings("ignore")
def test_a_study_of_images(reads):
    labels = np.arange(60) % 2
    for row, label in enumerate(labels):
        Image.fromarray(GREY * np.uint8(label)).save(f"site/scans/{row}.png")
    paths = [f"scans\\{row}.png" for row in range(59)] + ["gone.png"]
    pd.DataFrame({"scan": paths, "ill": labels}).to_csv("site/t.csv", index=False)
    Path("models.py").write_text(
        "from torch import nn\ndef make(): return nn.Sequential(nn.Flatten(), nn.Linear(6, 1))\n"
    )
    schema = {"x": {"scan": IMAGE | {"missing": "drop"}}, "y": {"ill": {"classes": [0, 1]}}}
    study = {"name": "s", "sites": ["a"], "schema": schema, "privacy": {"epsilon": 8}}
    study |= {"model": {"factory": "models.py:make"}, "training": {"rounds": 1}}
    Path("study.toml").write_text(tomli_w.dumps(study))

    def run(command):
        reads.clear()
        result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    assert "59 rows" in run("inspect site/t.csv --study study.toml")
    assert set(reads.values()) == {1}
    run("simulate site/t.csv --study study.toml --out run")
    assert set(reads.values()) == {1}
    run("predict run site/t.csv --out scores.csv")
    assert set(reads.values()) == {1}
    scores = pd.read_csv("scores.csv", skip_blank_lines=False)["p_1"].round(5)
    assert scores.isna().tolist() == [False] * 59 + [True]
    assert scores.groupby(labels).nunique().tolist() == [1, 1] and scores[0] != scores[1]
