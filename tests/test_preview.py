import base64
import re

import torch

import declearn_torchdata as dt


def test_a_table_stays_text_and_the_page_is_self_contained(tmp_path):
    table = {"<i>age</i>": [50, 61], "note": ["<script>alert(1)</script>", "é"]}
    dt.preview(table).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<td>61</td>" in page and "&lt;script&gt;" in page and "&lt;i&gt;age" in page
    assert "<script" not in page and "http" not in page


def test_a_served_table_shows_features_classes_and_signals():
    table = {"age": [50, 61], "ecg": [[0.5] * 20, [1.0, 2] * 300], "y": ["b", "a"]}
    data = dt.TorchDataset(table, dt.Pad(), x=[["age"], "ecg"], y="y", classes=["a", "b"])
    page = dt.preview(data)._repr_html_()
    assert page.count("<polyline") == 2 and "<th>age</th>" in page and "1 (b)" in page


def test_masks_are_overlaid_with_a_legend():
    mask = torch.zeros(16, 16).long()
    mask[8:] = 2
    data = dt.TorchDataset([(torch.zeros(3, 16, 16), mask)] * 30, classes=["sky", "road", "car"])
    page = dt.preview(data, n=5)._repr_html_()
    images = [dt.decode_image(base64.b64decode(text)) for text in re.findall('base64,(.*?)"', page)]
    assert len(images) == 5 and (images[0][:, 0, 0] != images[0][:, 15, 0]).any()
    assert "sky" in page and "car" in page and "road" not in page


def test_sparse_tensors_are_shown():
    assert "[0. 7.]" in dt.preview([torch.tensor([0.0, 7]).to_sparse()])._repr_html_()
