"""Write reference/api.md from the public signatures and docstrings: run `make reference`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import declearn_torchdata as dt

PAGE = Path(__file__).parent / "reference/api.md"
KEPT_FROM = "\n## Errors\n"  # from here on, the page is edited directly
TOPICS = {
    "Batches": ["TorchDataset", "Pad", "collate_with_padding", "PoissonSampler", "preview"],
    "Schemas": ["Schema"],
    "Sources": [
        "read_table",
        "list_files",
        "image_folder",
        "decode_image",
        "decode_mask",
        "decode_volume",
    ],
    "Pipes": ["Pipe"],
    "Privacy": ["PrivateTrainer", "Ledger", "KeywordModule", "make_private"],
    "Federation": [
        "PrivateClient",
        "InspectingServer",
        "simulate",
        "compare_specs",
        "FairnessDataset",
    ],
    "Studies": ["run_study", "load_run", "predict"],
}
INTRODUCTION = """\
# API reference

<!-- `make reference` writes everything above "Errors". To change it, edit the docstrings. -->

Only the names on this page are public, and `help(name)` shows the same text. Each example makes its
own data, and runs in an empty folder after these two imports:

```pycon
>>> import torch
>>> import declearn_torchdata as dt
```"""
_WIDTH = 100


def members(name: str) -> Iterator[tuple[str, Any]]:
    """Yield a public name, and then each public method and property that its class defines."""
    public = getattr(dt, name)
    yield name, public
    for attribute in vars(public) if inspect.isclass(public) else ():
        member = getattr(public, attribute)
        if not attribute.startswith("_") and (callable(member) or isinstance(member, property)):
            yield f"{name}.{attribute}", member


def signature(title: str, member: Any) -> str:
    parameters = inspect.signature(member).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r"'(\w[\w-]*|[.*])'", r'"\1"', f"{title}{inspect.Signature(bare)}")


def page() -> str:
    parts = [INTRODUCTION, _contents()]
    for topic, names in TOPICS.items():
        parts.append(f"## {topic}")
        parts += [text for name in names for found in members(name) for text in _entry(*found)]
    old = PAGE.read_text(encoding="utf-8")
    return "\n\n".join(parts) + "\n" + old[old.index(KEPT_FROM) :]


def _link(heading: str, text: str) -> str:
    return f"[{text}](#{heading.lower().replace('.', '').replace(' ', '-')})"


def _contents() -> str:
    rows = ["| Topic | Name | What it does |", "|---|---|---|"]
    for topic, names in TOPICS.items():
        for name in names:
            summary = getattr(dt, name).__doc__.splitlines()[0]
            first = _link(topic, topic) if name == names[0] else ""
            rows.append(f"| {first} | {_link(name, f'`{name}`')} | {summary} |")
    errors, formats = _link("Errors", "errors"), _link("Stored formats", "stored formats")
    return "\n".join(rows) + f"\n\nThe page ends with the {errors} and the {formats}."


def _entry(title: str, member: Any) -> Iterator[str]:
    is_member = "." in title
    yield f"{'####' if is_member else '###'} {title}"
    if callable(member):
        lines = textwrap.wrap(
            signature(title, member), _WIDTH, subsequent_indent="    ", break_on_hyphens=False
        )
        yield "\n".join(["```text", *lines, "```"])
    text, *sections = re.split(r"\n\n(\w+)\n-{3,}\n", inspect.cleandoc(member.__doc__))
    yield _with_links(text)
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        if heading == "Examples":
            yield f"```pycon\n{body}\n```"
        elif heading == "Returns":
            yield _with_links(body)
        else:
            yield f"**{heading}**\n\n{_with_links(_bullets(body))}"
    if not is_member and (inner := [title for title, _ in members(title)][1:]):
        yield "**Members:** " + ", ".join(_link(t, f"`{t.partition('.')[2]}`") for t in inner)


def _bullets(body: str) -> str:
    """Turn each line of names, with the indented text under it, into an item of a list."""

    def item(found: re.Match[str]) -> str:
        return "- " + ", ".join(f"`{name}`" for name in found[1].split(", ")) + ": "

    return re.sub(r"^(\S.*):\n +", item, body, flags=re.M).replace("\n    ", "\n  ")


def _with_links(text: str) -> str:
    return re.sub(r"docs/([\w/-]+\.md)", r"[\1](../\1)", text)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
