"""``report.html``: one file that loads nothing and runs no script."""

import functools
from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedsim.core.gallery import Pairs
from fedsim.core.results import PolicyResult, Results
from fedsim.core.spaces import Space, TableSpace
from fedsim.report import words
from fedsim.report.pictures import accuracy_chart, pictures, png_uri


def render(results: Results, gallery: Mapping[str, Pairs]) -> str:
    templates = Environment(
        loader=PackageLoader("fedsim.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "percent": words.percent,
        "quality": functools.partial(words.quality, measure=results.measure),
    }
    return templates.get_template("report.html").render(
        results=results,
        words=words,
        chart=accuracy_chart(results),
        samples={name: _samples(pairs, results.data.space) for name, pairs in gallery.items()},
        columns=_columns,
    )


def _samples(pairs: Pairs, space: Space) -> list[dict[str, Any]]:
    truths: list[Any]
    guesses: list[Any]
    if isinstance(space, TableSpace) and pairs.cells is not None:
        truths = space.decode(pairs.truth)
        rows = zip(space.decode(space.snap(pairs.guess)), pairs.cells.tolist(), strict=True)
        guesses = [list(zip(cells, right, strict=True)) for cells, right in rows]
    else:
        truths = [png_uri(image) for image in pictures(pairs.truth, space)]
        guesses = [png_uri(image) for image in pictures(pairs.guess, space, like=pairs.truth)]
    samples = zip(truths, guesses, pairs.quality.tolist(), pairs.recovered.tolist(), strict=True)
    return [dict(zip(("truth", "guess", "quality", "recovered"), sample, strict=True)) for sample in samples]


def _columns(policy: PolicyResult, field: str) -> list[float]:
    """Each column's accuracy over the samples behind `recovered`."""
    attempts = policy.worst_attempts()
    shares = [[share * a.samples for share in getattr(a.score, field).values()] for a in attempts]
    return [sum(column) / sum(a.samples for a in attempts) for column in zip(*shares, strict=True)]
