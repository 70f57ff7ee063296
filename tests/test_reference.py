"""The reference is complete and current, and each example gives the output that it shows."""

import doctest
import inspect
import re
import subprocess

import build_reference as reference
import pytest
import torch
from typer.testing import CliRunner

import declearn_torchdata as dt
from declearn_torchdata import storage
from declearn_torchdata.cli.main import app

MEMBERS = dict(found for name in dt.__all__ for found in reference.members(name))
EXAMPLES = [title for title, member in MEMBERS.items() if ">>>" in (member.__doc__ or "")]
PAGE = reference.PAGE.read_text(encoding="utf-8")


def test_the_page_is_up_to_date():
    assert reference.page() == PAGE, "Run make reference."


def test_each_public_name_is_under_one_topic():
    listed = [name for names in reference.TOPICS.values() for name in names]
    assert sorted(listed) == sorted(dt.__all__)


def test_each_public_name_and_each_step_of_a_pipe_has_an_example():
    steps = dict(reference.members("Pipe"))
    assert {*dt.__all__, *steps} - set(EXAMPLES) == set()


def test_each_argument_is_described():
    lacking = []
    for title, member in MEMBERS.items():
        assert member.__doc__, title
        text = inspect.cleandoc(member.__doc__).partition("\nExamples\n")[0]
        named = re.findall(r"\w+", " ".join(re.findall(r"`\w+`|^\S.*:$", text, re.M)))
        arguments = inspect.signature(member).parameters if callable(member) else ()
        lacking += [(title, name) for name in arguments if name not in [*named, "self"]]
    assert lacking == []


def test_links_within_the_page_lead_to_one_heading():
    headings = re.findall(r"^#+ (.*)", PAGE, re.M)
    anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert [link for link in re.findall(r"\]\(#(.*?)\)", PAGE) if anchors.count(link) != 1] == []


def test_each_stored_format_is_listed_with_its_version():
    for kind, version in storage.VERSIONS.items():
        assert re.search(rf"/{kind}`[^|]*\| {version} \|", PAGE), kind


def run_command(words, *, run=subprocess.run, **options):
    """Run our own command in this process, which saves importing torch again."""
    if words[0] != "declearn-torchdata":
        return run(words, **options)
    result = CliRunner().invoke(app, words[1:])
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("title", EXAMPLES)
def test_example(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "run", run_command)
    names, report = {"dt": dt, "torch": torch}, []
    example = doctest.DocTestParser().get_doctest(MEMBERS[title].__doc__, names, title, None, 0)
    assert any(step.want for step in example.examples), "It shows no output."
    result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not result.failed, "".join(report)
