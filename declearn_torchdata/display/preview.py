"""One self-contained HTML page of a batch."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..batching.plan import BatchPlan
from ..columns.tree import children, is_branch, unstack
from ..dataset import TorchDataset, plan_of
from ..errors import DataError, OptionError, whole_number
from ..schema.encode import fields_of
from ..schema.fields import Field
from ..sources.adapt import as_source
from ..sources.base import spread_indices
from ..sources.labels import folder_names_at
from . import cells

MAX_SAMPLES = 1000
_MAX_COLUMNS = 40
_STYLE = """<style>
.dt-preview{font:14px system-ui,sans-serif;color:#1c2430;background:#fff;padding:12px}
.dt-preview p{margin:0 0 10px}
.dt-preview small{display:block;color:#667085}
.dt-preview .scroll{overflow-x:auto}
.dt-preview table{border-collapse:collapse;font-variant-numeric:tabular-nums}
.dt-preview td,.dt-preview th{padding:4px 10px;text-align:right;border-bottom:1px solid #e4e7ec}
.dt-preview th{background:#f4f6f8}
.dt-preview .cards{display:flex;flex-wrap:wrap;gap:12px}
.dt-preview figure{margin:0;padding:8px;border:1px solid #e4e7ec;border-radius:6px;max-width:400px}
.dt-preview img{width:192px;image-rendering:pixelated}
.dt-preview i{display:inline-block;width:12px;height:12px;margin:0 4px 0 12px;border-radius:2px}
</style>"""

Sample = dict[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Preview:
    """Shows itself in a notebook."""

    _body: str

    def _repr_html_(self) -> str:
        return f'{_STYLE}<div class="dt-preview">{self._body}</div>'

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page. It holds the data that it shows."""
        head = '<!doctype html><html lang="en"><meta charset="utf-8"><title>Data preview</title>'
        Path(path).write_text(f"{head}{self._repr_html_()}</html>", encoding="utf-8")


def preview(data: Any, n: int = 24) -> Preview:
    """Make a page that shows some samples, spread over the dataset, before any padding.

    Images appear with their masks overlaid, signals as small plots, and the rest as a table. The
    page holds the data that it shows, so keep it as private as the data.

    Parameters
    ----------
    data:
        Give a `TorchDataset` to see what it serves, or any other dataset to see its raw samples.
    n:
        The number of samples to show, up to 1,000.

    Returns
    -------
    The result shows itself in a notebook, and its `save(path)` writes it as one HTML file.

    Examples
    --------
    >>> from pathlib import Path
    >>> dt.preview(torch.rand(100, 3, 16, 16), n=4).save("preview.html")
    >>> Path("preview.html").read_text().count("<img")
    4
    """
    if whole_number("n", n) > MAX_SAMPLES:
        raise OptionError(f"A preview shows at most {MAX_SAMPLES} samples, not {n}.")
    plan = plan_of(data) if isinstance(data, TorchDataset) else None
    source = as_source(data) if plan is None else plan.source
    if not len(source):
        raise DataError("The dataset is empty: there is nothing to show.")
    indices = spread_indices(len(source), n)
    rows = source.rows(indices) if plan is None else _served(plan, indices)
    samples = [dict(_entries(row, plan)) for row in rows]
    folder = None if plan else folder_names_at(source, (1,))
    class_names = plan.class_names if plan else list(folder.names if folder else ())
    for sample in samples:
        _name_label(sample, _label_title(plan), class_names)
    pictured = any(cells.as_image(value) is not None for value in samples[0].values())
    body = _cards(indices, samples, class_names) if pictured else _table(indices, samples)
    return Preview(f"<p>{len(indices)} of {len(source):,} samples</p>{body}")


def _served(plan: BatchPlan, indices: np.ndarray) -> list[Any]:
    if plan.collator.user_fn is not None:
        return unstack(plan.read_seeded(indices, 0), len(indices))
    return unstack(plan.encoded(indices), len(indices))


def _label_title(plan: BatchPlan | None) -> str:
    layout = plan and plan.schema.y
    return str(layout.name) if isinstance(layout, Field) else "y"


def _entries(row: Any, plan: BatchPlan | None) -> Iterator[tuple[str, Any]]:
    """Yield a sample's values by title, with a matrix spread over its features."""
    fields = plan and plan.schema
    if isinstance(row, dict):
        yield from _flat("", row)
    elif fields and fields.x and plan and plan.collator.user_fn is None:
        for layout, part in zip((fields.x, fields.y, fields.w), row, strict=False):
            several = isinstance(layout, list)
            for entry, value in zip(layout, part, strict=True) if several else [(layout, part)]:  # type: ignore[arg-type]
                yield from _named(entry, cells.as_array(value))
    else:
        for position, part in enumerate(row if isinstance(row, tuple) else (row,)):
            if part is not None:
                yield from _flat("xyw"[position] if position < 3 else str(position), part)


def _named(entry: Any, value: Any) -> Iterator[tuple[str, Any]]:
    fields = fields_of(entry)
    if isinstance(entry, Field):
        yield str(entry.name), value
    elif len(fields) > _MAX_COLUMNS:
        yield f"{fields[0].name} to {fields[-1].name}", value
    elif fields:
        names = [name for field in fields for name in field.feature_names]
        yield from zip(names, map(np.asarray, value), strict=True)


def _flat(title: str, value: Any) -> Iterator[tuple[str, Any]]:
    value = cells.as_array(value)
    if not is_branch(value):
        yield title, value
        return
    for key, part in children(value):
        yield from _flat(f"{title}[{key}]" if title else str(key), part)


def _name_label(sample: Sample, title: str, class_names: list[Any]) -> None:
    label = np.asarray(sample.get(title, ""))
    if label.ndim == 0 and label.dtype.kind in "iu" and 0 <= label < len(class_names):
        sample[title] = f"{label} ({class_names[int(label)]})"


def _cell(value: Any) -> str:
    return cells.plot(value) if cells.is_signal(value) else cells.text(value)


def _table(indices: np.ndarray, samples: list[Sample]) -> str:
    titles = list(dict.fromkeys(title for sample in samples for title in sample))
    note = ""
    if len(titles) > _MAX_COLUMNS + 2:
        note = f"<small>{len(titles) - _MAX_COLUMNS - 2} more columns are not shown.</small>"
        titles = titles[:_MAX_COLUMNS] + titles[-2:]
    head = "".join(f"<th>{cells.text(title)}</th>" for title in ["#", *titles])
    rows = "".join(
        f"<tr><th>{index}</th>{''.join(f'<td>{_cell(sample.get(t))}</td>' for t in titles)}</tr>"
        for index, sample in zip(indices, samples, strict=True)
    )
    return f'<div class="scroll"><table><tr>{head}</tr>{rows}</table></div>{note}'


def _cards(indices: np.ndarray, samples: list[Sample], class_names: list[Any]) -> str:
    mask_ids: set[int] = set()
    cards = []
    for index, sample in zip(indices, samples, strict=True):
        waiting, pictures, captions = list(sample.items())[:_MAX_COLUMNS], [], []
        while waiting:
            title, value = waiting.pop(0)
            if (image := cells.as_image(value)) is None:
                captions.append(f"<div>{cells.text(title)}: {_cell(value)}</div>")
                continue
            found = next(
                (i for i, (_, v) in enumerate(waiting) if cells.is_mask_of(v, image)), None
            )
            mask = None if found is None else waiting.pop(found)[1]
            mask_ids.update(() if mask is None else map(int, np.unique(mask)))
            pictures.append(cells.picture(image, mask))
            captions.append(f"<small>{cells.text(title)}: {value.shape}, {value.dtype}</small>")
        caption = f"<figcaption>{''.join(captions)}<small>sample {index}</small></figcaption>"
        cards.append(f"<figure>{' '.join(pictures)}{caption}</figure>")
    names = dict(enumerate(class_names))
    keys = "".join(
        f'<i style="background:rgb{cells.colour(i)}"></i>{cells.text(names.get(i, i))}'
        for i in sorted(mask_ids)
    )
    legend = f'<p class="legend">Mask legend:{keys}</p>' if keys else ""
    return f'{legend}<div class="cards">{"".join(cards)}</div>'
