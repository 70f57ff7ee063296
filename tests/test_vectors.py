"""Vectors in the built-in models, and the encoders that make them of images and texts."""

import hashlib
import json
import re
import shutil
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
import transformers
from huggingface_hub import constants as hub
from PIL import Image
from safetensors.torch import load_file, save_file

import declearn_torchdata as dt
from declearn_torchdata.encoders import embedding
from declearn_torchdata.encoders.folder import pinned
from declearn_torchdata.privacy.core.rows import Rows
from declearn_torchdata.study.draft.file import draft
from declearn_torchdata.study.export import Export, encode
from declearn_torchdata.study.file import read_study
from declearn_torchdata.study.finished_model import finished_model, predictor_of

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "chest", "pain", "sleeps", "well", "and"]
SCAN = {"image": True, "encoder": "eyes", "size": [16, 16]}
NOTE = {"text": True, "encoder": "words"}
SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=4, intermediate_size=1024, **SMALL)
    transformers.ViTModel(config).save_pretrained(folder / "eyes")
    transformers.ViTImageProcessorPil(size=16).save_pretrained(folder / "eyes")
    config = transformers.BertConfig(vocab_size=10, max_position_embeddings=34, **SMALL)
    transformers.BertModel(config).save_pretrained(folder / "words")
    (folder / "words/vocab.txt").write_text("\n".join(WORDS))
    return folder


@pytest.fixture(autouse=True)
def here(encoders, tmp_path, monkeypatch):
    shutil.copytree(encoders, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DECLEARN_TORCHDATA_CACHE", "cache")


def export(count):
    """There are few different files and notes, since each is embedded once."""
    rng = np.random.default_rng(0)
    for number, pixels in enumerate(rng.integers(0, 128, (8, 16, 16), np.uint8)):
        Image.fromarray(pixels + 127 * (number % 2)).save(f"{number}.png")
    files, hurts = rng.integers(0, 8, count), rng.integers(0, 2, count)
    notes = [["sleeps well", "chest pain"][one] + " and" * rng.integers(6) for one in hurts]
    scans = [f"{number}.png" for number in files]
    return pd.DataFrame({"scan": scans, "note": notes, "ill": hurts & files % 2})


def served(rows, **x):
    data = dt.TorchDataset(rows, schema=dt.Schema({"x": x}))
    return next(data.generate_batches(len(rows), drop_remainder=False))[0]


def write_study(x, path="study.toml", **more):
    schema = {"x": x, "y": {"ill": {"classes": [0, 1]}}}
    study = {"name": "a", "sites": ["lyon"], "schema": schema, "privacy": {"epsilon": 3}}
    Path(path).write_text(tomli_w.dumps(study | {"training": {"rounds": 1}} | more))
    return path


def change_json(path, **keys):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | keys))


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_a_vector_far_from_zero_is_learnt_beside_a_table(kind):
    rng = np.random.default_rng(0)
    hidden, age = rng.normal(size=(2400, 24)), rng.uniform(20, 80, 2400)
    ill = (hidden[:, :4].sum(axis=1) + (age - 50) / 9 > 0).astype(int)
    rows = {"v": 1000 * (hidden + 5), "age": age, "sex": rng.choice(["f", "m"], 2400), "ill": ill}
    rows["v"][-1] = np.nan
    x = {"v": {"shape": [24], "missing": "fill"}, "age": {"range": [0, 100]}}
    study = write_study(x | {"sex": {"categories": ["f", "m"]}}, model={"kind": kind})
    run = dt.run_study(study, {"lyon": {name: values[:2000] for name, values in rows.items()}})
    new = {name: values[2000:] for name, values in rows.items()}
    found = run.predict(new)
    assert (found.prediction == new["ill"]).mean() > 0.88  # either part alone gives 0.75

    # A site that validates the model finds the same outputs.
    weights = {name: values.numpy() for name, values in run.module.state_dict().items()}
    network = predictor_of(finished_model(run._study, weights))
    columns = encode(run._study.schema, Export(new)).columns
    logits = network.outputs(Rows(columns, np.arange(400), np.ones(400, int)))[0]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), found.p_1, atol=2e-3)


def test_a_study_of_images_and_notes_predicts_and_checks_its_encoders_again():
    rows = export(1500)
    dt.run_study(write_study({"scan": SCAN, "note": NOTE}), {"lyon": rows}, out="run")
    assert (dt.predict("run", rows).prediction == rows.ill).mean() > 0.95
    assert "a text, embedded by the encoder" in Path("run/report.html").read_text()
    change_json("eyes/preprocessor_config.json", image_mean=[0, 0, 0])
    with pytest.raises(ValueError, match="is not the one that the schema or the run states"):
        dt.predict("run", rows)


def test_vectors_are_the_librarys_and_a_long_note_counts_whole():
    rows = export(4)
    scans, notes = served(rows, scan=SCAN, note=NOTE)
    prepare = transformers.AutoImageProcessor.from_pretrained("eyes", backend="pil")
    pixels = prepare([Image.open(path).convert("RGB") for path in rows.scan], return_tensors="pt")
    states = transformers.AutoModel.from_pretrained("eyes")(**pixels).last_hidden_state
    torch.testing.assert_close(scans, states[:, 0].detach())
    tokens = transformers.AutoTokenizer.from_pretrained("words")(rows.note[0], return_tensors="pt")
    states = transformers.AutoModel.from_pretrained("words")(**tokens).last_hidden_state
    torch.testing.assert_close(notes[0], states[0].mean(0).detach())
    long = served(pd.DataFrame({"note": ["and " * 99 + end for end in WORDS[6:8]]}), note=NOTE)
    assert not torch.equal(*long)


def test_a_row_has_the_same_bits_whoever_else_is_there_and_on_any_number_of_threads():
    rows = export(30)
    together = served(rows, scan=SCAN, note=NOTE)
    for picked, threads in [([3], 1), (list(range(29, 0, -1)), 3)]:
        shutil.rmtree("cache")
        torch.set_num_threads(threads)
        try:
            apart = served(rows.iloc[picked], scan=SCAN, note=NOTE)
            assert torch.get_num_threads() == threads
        finally:
            torch.set_num_threads(1)
        assert all(torch.equal(a, b[picked]) for a, b in zip(apart, together, strict=True))


def test_the_cache_is_private_spares_the_encoder_and_sees_a_changed_file(monkeypatch):
    rows = export(8)
    first = served(rows, scan=SCAN)
    assert {path.stat().st_mode & 0o077 for path in Path("cache").rglob("*")} == {0}
    with monkeypatch.context() as patch:
        patch.delattr(embedding, "Encoder")
        assert torch.equal(served(rows, scan=SCAN), first)
    Image.new("L", (16, 16)).save(rows.scan[0])
    changed = (served(rows, scan=SCAN) != first).any(axis=1)
    assert changed.tolist() == (rows.scan == rows.scan[0]).tolist()


@pytest.mark.parametrize(
    ("name", "entry", "cells", "said"),
    [
        ("scan", SCAN, ["0.png", "words/vocab.txt", "gone.png", ""], "has no file that can be"),
        ("note", NOTE, ["pain", " \r\n", None, ""], "has no text"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_read_follows_the_missing_rule(name, entry, cells, said):
    export(1)
    rows = pd.DataFrame({name: cells})
    with pytest.raises(ValueError, match=said):
        served(rows, **{name: entry})
    kept, filled = (served(rows, **{name: entry | {"missing": way}}) for way in ("drop", "fill"))
    assert torch.equal(filled, torch.cat([kept, torch.zeros(3, 64)]))


def test_the_terms_follow_the_files_and_not_their_place():
    def terms():
        return read_study(write_study({"note": NOTE | {"encoder": "copy"}})).terms()

    shutil.copytree("words", "copy")
    seen = [read_study(write_study({"note": NOTE})).terms()]
    assert terms() == seen[0]
    weights = load_file("words/model.safetensors")
    weights["embeddings.LayerNorm.bias"][0] += 1e-6
    for change in (
        lambda: save_file(weights, "copy/model.safetensors"),
        lambda: change_json("copy/config.json", hidden_act="relu"),
        lambda: Path("copy/vocab.txt").write_text("\n".join(WORDS[::-1])),
        lambda: Path("copy/tokenizer_config.json").write_text('{"do_lower_case": false}'),
    ):
        change()
        assert terms() not in seen
        seen.append(terms())


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda: Path("words/model.safetensors").rename("words/pytorch_model.bin"), "can run code"),
        (lambda: change_json("words/config.json", auto_map={"AutoModel": "a.B"}), "other code"),
        (lambda: change_json("words/config.json", model_type="big_bird"), "Name one of"),
        (lambda: change_json("words/config.json", num_hidden_layers=2), "has no weights for"),
        (lambda: Path("words/model.safetensors").write_bytes(b"cut"), "cannot be used"),
        (lambda: shutil.rmtree("words"), "is no folder"),
    ],
)
def test_an_unfit_encoder_is_refused(spoil, said):
    spoil()
    with pytest.raises((ValueError, OSError), match=said):
        served(export(2), note=NOTE)


class Mirror(BaseHTTPRequestHandler):
    """Serves the folders here as models of one commit. It lists no files."""

    COMMIT = "c0" * 20

    def do_GET(self):
        found = re.fullmatch(rf"/lab/(\w+)/resolve/(?:main|{self.COMMIT})/(.+)", self.path)
        if not (found and (file := Path(*found.groups())).is_file()):
            return self.send_error(404)
        content = file.read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    do_HEAD = do_GET


def test_a_named_encoder_comes_from_a_mirror_and_then_needs_no_network(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        address = f"http://127.0.0.1:{mirror.server_port}"
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(hub, "ENDPOINT", address)
        monkeypatch.setattr(hub, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(hub, "HF_HUB_CACHE", str(Path("hub").absolute()))
        monkeypatch.setattr(hub, "HF_HUB_OFFLINE", False)
        threading.Thread(target=mirror.serve_forever, args=[0.01], daemon=True).start()
        fields = pinned({"x": {"local": NOTE, "named": NOTE | {"encoder": "lab/words"}}})["x"]
        with pytest.raises(OSError, match="could not be fetched"):
            pinned({"x": {"note": NOTE | {"encoder": "lab/absent"}}})
        mirror.shutdown()
    assert fields["named"] == fields["local"] | {"encoder": f"lab/words@{Mirror.COMMIT}"}
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    assert torch.equal(*(served(export(2), note=entry) for entry in fields.values()))


@pytest.mark.parametrize(
    ("library", "encoder"), [("transformers", "words"), ("huggingface_hub", "lab/words")]
)
def test_the_extra_is_named_when_it_is_absent(monkeypatch, library, encoder):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ValueError, match=r"declearn-torchdata\[encoders\]"):
        served(export(2), note=NOTE | {"encoder": encoder})


@pytest.mark.parametrize(
    ("entry", "kind", "said"),
    [
        ({"text": True}, "linear", "text needs encoder"),
        ({"encoder": "words"}, "linear", "encoder needs image or text"),
        (NOTE | {"missing": "flag"}, "linear", "has no flag"),
        (NOTE, "trees", "trees take single values"),
        ({"image": True, "size": [8, 8]}, "mlp", "Give an image an encoder"),
    ],
)
def test_a_wrong_field_is_refused(entry, kind, said):
    with pytest.raises(ValueError, match=said):
        read_study(write_study({"note": entry}, model={"kind": kind}))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_draft_gives_images_and_notes_an_encoder():
    rows = export(60).assign(note=[f"Slept well for {n} nights in a row" for n in range(60)])
    x = tomllib.loads(draft(dt.Pipe(rows), "ill", name="a"))["schema"]["x"]
    assert x["scan"].keys() >= {"image", "encoder"} and x["note"].keys() >= {"text", "encoder"}
    text = draft(dt.Pipe(rows.assign(sex=["f", "m"] * 30)), "ill", name="a")
    assert "# scan = { image = true, encoder" in text and "# note = { text = true, encoder" in text


def test_a_picture_too_thin_to_enlarge_follows_the_missing_rule():
    rows = export(2).assign(scan=["0.png", "thin.png"])
    Image.new("L", (1, 30_000)).save("thin.png")
    with pytest.warns(UserWarning) as said:
        found = served(rows, scan={"image": True, "encoder": "eyes", "missing": "fill"})
    assert found.any(axis=1).tolist() == [True, False]
    assert any("too thin" in str(one.message) for one in said)
