"""``report.html``: one file that loads nothing and runs no script."""

import functools
from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedsim.core.errors import abridge
from fedsim.core.gallery import Pairs
from fedsim.core.observation import Reconstruction
from fedsim.core.results import Attempt, Results, View
from fedsim.core.spaces import Space, TableSpace
from fedsim.report import words
from fedsim.report.adoption import adoption
from fedsim.report.charts import accuracy_chart, frontier, frontier_chart
from fedsim.report.frames import samples_frame
from fedsim.report.pictures import pictures, png_uri


def render(results: Results, gallery: Mapping[str, Pairs] | None) -> str:
    """Without a `gallery` the page is redacted: of the data it quotes only the names of columns and sites."""
    templates = _templates()
    templates.filters["quality"] = functools.partial(words.quality, measure=results.measure)
    return templates.get_template("report.html").render(
        adoption=adoption(results),
        accuracy=words.accuracy(results),
        results=results,
        words=words,
        abridge=abridge,
        redacted=gallery is None,
        frontier=frontier(results),
        frontier_chart=frontier_chart(results),
        accuracy_chart=accuracy_chart(results),
        samples={name: _samples(pairs, results) for name, pairs in (gallery or {}).items()},
        columns=_columns,
        site_share=_site_share,
        most_exposed=functools.partial(_most_exposed, lower_is_nearer=results.measure.name == "Relative error"),
    )


def render_gallery(results: Results, gallery: Mapping[str, Pairs]) -> str:
    samples = {name: _samples(pairs, results) for name, pairs in gallery.items()}
    return (
        _templates().get_template("gallery.html").render(samples=samples, space=results.data.space, rows=[], guesses=[])
    )


def render_guesses(guess: Reconstruction, space: Space) -> str:
    rows, guesses = [], []
    if len(space.shape) == 1:
        frame = samples_frame(guess, space)
        rows = [list(frame.columns), *frame.astype(str).to_numpy().tolist()]
    else:
        guesses = list(zip(map(png_uri, pictures(guess.inputs, space)), space.name_labels(guess.labels), strict=True))
    return _templates().get_template("gallery.html").render(samples={}, rows=rows, guesses=guesses)


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("fedsim.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["percent"] = words.percent
    return templates


def _samples(pairs: Pairs, results: Results) -> list[dict[str, Any]]:
    space = results.data.space
    truths: list[Any]
    guesses: list[Any]
    if isinstance(space, TableSpace) and pairs.cells is not None:
        truths = space.decode(pairs.truth)
        rows = zip(space.decode(space.snap(pairs.guess)), pairs.cells.tolist(), strict=True)
        guesses = [list(zip(cells, right, strict=True)) for cells, right in rows]
    else:
        truths = [png_uri(image) for image in pictures(pairs.truth, space)]
        guesses = [png_uri(image) for image in pictures(pairs.guess, space, like=pairs.truth)]
    qualities = [words.quality(value, results.measure) for value in pairs.quality.tolist()]
    samples = zip(truths, guesses, qualities, pairs.recovered.tolist(), strict=True)
    return [dict(zip(("truth", "guess", "quality", "recovered"), sample, strict=True)) for sample in samples]


def _columns(view: View, field: str) -> list[float]:
    """Each column's accuracy over the samples behind `recovered`."""
    attempts = view.worst_attempts()
    shares = [[share * a.samples for share in getattr(a.score, field).values()] for a in attempts]
    return [sum(column) / sum(a.samples for a in attempts) for column in zip(*shares, strict=True)]


def _site_share(view: View, site: str) -> float | None:
    """The most that any attack recovered of the site's samples in one update."""
    counts = [attempt.sites[site] for attempt in view.attempts if site in attempt.sites]
    return max((recovered / samples for recovered, samples in counts), default=None)


def _most_exposed(view: View, *, lower_is_nearer: bool) -> Attempt | None:
    scored = [(attempt.score, attempt) for attempt in view.attempts if attempt.score]
    sign = -1 if lower_is_nearer else 1
    return max(scored, key=lambda pair: (pair[0].recovered > 0, sign * pair[0].most_exposed))[1] if scored else None
