"""The span test on tokens, from DAGER (Petrov et al., 2024).

A projection's gradient ``ΔᵀA`` is a combination of the vectors ``A`` (tokens × width) that it was applied to. While
there are fewer tokens than the vectors are long, only true ones lie in its span. We take the vectors where the model
itself makes them, so LayerNorm and residual sums need no treatment. Under noise we first damp the directions that all
tokens share.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.analysis.estimate import GradientEstimate
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.low_rank import decompose
from fedsim.attacks.tracing.intercept import DROPOUTS, Call, intercept
from fedsim.core.products import quicker
from fedsim.core.spaces import TextSpace

MAX_SITES = 12
"""The most groups of projections whose spans are tried."""
FAINT_SCORE = -3.0
"""The best that a true vector is expected to score in a faint span."""
DEEP_SCORE = -12.0
"""The same in a span that reaches down to the rounding."""
ABOVE_ROUNDING = 3.0
"""A direction belongs to such a span if it is this many times as strong as a middling one of the rounding."""
FAINT = 12
"""The number of directions that a faint span gains for each text."""
COMMON = 64
"""The most directions that are damped under noise."""
CHUNK = 4096
"""The most tokens in one forward pass."""
_ROWS, _LENGTH = 3, 5


@dataclass(frozen=True)
class ProjectionSpan:
    """The span of the vectors that one or more projections take, such as attention's query, key and value."""

    number: int
    """The index of the first such projection, in the order of the model's calls."""
    name: str
    local: bool
    """Whether a vector depends only on its own token and position."""
    basis: Tensor
    clean: bool
    best: float
    """The best that a true vector is expected to score."""
    common: tuple[Tensor, Tensor] | None = None
    """The directions that all vectors share, and how much of each is taken away. It is set only under noise."""
    scales: Tensor | None = None
    """The factor on each feature, where the span is of the scaled vectors."""

    def damped(self, vectors: Tensor) -> Tensor:
        vectors = vectors if self.scales is None else vectors * self.scales
        return vectors - vectors @ self.common[0] * self.common[1] @ self.common[0].T if self.common else vectors

    def spanning(self, rows: Tensor) -> "ProjectionSpan":
        return replace(self, basis=torch.linalg.qr(rows.T)[0].T)

    def outside(self, vectors: Tensor) -> Tensor:
        """Return the log of the share of each vector's energy that lies outside the span."""
        vectors = self.damped(vectors)
        rest = vectors - vectors @ self.basis.T @ self.basis
        return (rest.square().sum(-1) / (vectors.square().sum(-1) + 1e-30) + 1e-12).log()


class Enough(Exception):
    """Ends a forward pass."""


class ActivationProbe:
    """Runs the first layers of the model on texts that the attacker makes up."""

    def __init__(self, estimate: GradientEstimate) -> None:
        space = estimate.space
        assert isinstance(space, TextSpace)
        self.estimate, self.space, self.model = estimate, space, estimate.model
        self.words = torch.tensor([n for n, token in enumerate(space.tokens) if token], device=estimate.device)
        self._names = {id(p): key for key, p in self.model.named_parameters() if key in estimate.gradient}
        self.table: str | None = None
        self.places: str | None = None
        """The keys of the embeddings of the tokens, and of their positions."""
        probe = self.random(1, min(_LENGTH, *space.shape)).repeat(_ROWS, 1)
        probe[1, 0], probe[2, -1] = (self.words[self.words != token][0] for token in (probe[0, 0], probe[0, -1]))
        self._padded = False
        try:
            calls = self._projections(probe, None)
        except (RuntimeError, IndexError):  # it takes only texts of the full length
            self._padded = True
            calls = self._projections(probe, None)
        self.causal = all(_same(vectors[0, :-1], vectors[2, :-1]) for _, vectors, _ in calls if vectors is not None)
        self._calls = calls

    def random(self, count: int, length: int) -> Tensor:
        return self.words[torch.randint(len(self.words), (count, length))]

    def tokens_in_table(self, deadline: Deadline) -> Tensor | None:
        """Return the tokens whose rows of the embedding have a gradient, and so occur, or None if none shows."""
        if (gradient := self.estimate.gradient.get(self.table or "")) is None:
            return None
        sizes = gradient[self.words].norm(dim=1)
        usual = 0.0 if (sizes == 0).any() else sizes.median() + 6 * (sizes - sizes.median()).abs().median()
        tokens = self.words[sizes > usual]
        deadline.note(f"The embedding's gradient shows {len(tokens)} different token(s).")
        return tokens if len(tokens) else None

    def sites(self, *, faint: bool = False) -> Iterator[ProjectionSpan]:
        """Yield the spans that leave something out. Each costs a decomposition, so they come one by one.

        With `faint`, a span also gets the next directions, in which the texts with tiny deltas lie among the rounding.
        """
        groups: dict[int, list[int]] = {}
        for number, (_, vectors, _) in enumerate(self._calls):
            if vectors is not None:
                groups.setdefault(vectors.data_ptr(), []).append(number)
        for numbers in list(groups.values())[:MAX_SITES]:
            name, vectors, _ = self._calls[numbers[0]]
            assert vectors is not None
            calls, gradient = (self._calls[number] for number in numbers), self.estimate.gradient
            matrix = torch.cat([gradient[key].T if turned else gradient[key] for key, _, turned in calls])
            spectrum = decompose(matrix, min(matrix.shape) // 2 * faint)
            if 0 < spectrum.rank < spectrum.capacity - 2:
                basis, rank, scales, best = spectrum.basis, spectrum.rank, None, -math.inf
                if spectrum.clean and (deep := _down_to_rounding(matrix, rank, spectrum.capacity)):
                    (basis, rank, scales), best = deep, DEEP_SCORE
                basis = basis[: rank + faint * min(FAINT * self.estimate.samples, (spectrum.capacity - rank) // 3)]
                local = _same(vectors[0, 1:], vectors[1, 1:])  # a wrong token that passes there is weeded out later
                best = FAINT_SCORE if faint else best / 2 if local else best
                site = ProjectionSpan(numbers[0], name, local, basis.float(), spectrum.clean, best, scales=scales)
                yield site if site.clean else self._fair(site)

    def _fair(self, site: ProjectionSpan) -> ProjectionSpan:
        """Damp what is common to all tokens. A rough span holds that, and so would favour the most ordinary ones."""
        (vectors,) = self.vectors(self.random(96, min(10, *self.space.shape)), [site])
        _, values, axes = torch.svd_lowrank(vectors.flatten(0, 1), min(COMMON, vectors.shape[2] // 4))
        site = replace(site, common=(axes, 1 - values[-1] / values))
        return site.spanning(site.damped(site.basis))

    def vectors(self, texts: Tensor, sites: Sequence[ProjectionSpan], *, shared: int = 0) -> list[Tensor]:
        """Return each site's vectors, as texts × positions × width.

        In a causal model, the first `shared` tokens are run only once.
        """
        calls = self._projections(texts, max(site.number for site in sites), shared)
        return [vectors for site in sites if (vectors := calls[site.number][1]) is not None]

    def outside(self, texts: Tensor, sites: Sequence[ProjectionSpan], *, last: bool = False) -> Tensor:
        """Return each token's score, as texts × positions, averaged over the sites.

        With `last`, only the last token is scored, in which alone the texts differ.
        """
        shared, scores = (texts.shape[1] - 1) * last, []
        for chunk in texts.split(max(1, CHUNK // texts.shape[1])):
            found = zip(sites, self.vectors(chunk, sites, shared=shared), strict=True)
            scores.append(torch.stack([site.outside(vectors[:, shared:]) for site, vectors in found]).mean(0))
        return torch.cat(scores)

    @torch.no_grad()
    def _projections(self, texts: Tensor, last: int | None, shared: int = 0) -> list[tuple[str, Tensor | None, bool]]:
        """Return a record of each projection that the model calls, up to number `last`.

        It holds the weight's name, the input if that has a row for each token, and whether the weight is transposed.
        """
        given = F.pad(texts, (0, self.space.shape[0] - texts.shape[1]), value=self.space.pad) if self._padded else texts
        calls, shape = list[tuple[str, Tensor | None, bool]](), given.shape

        def handle(call: Call) -> Any:
            if call.name in DROPOUTS:
                return call.input
            if call.name == "embedding" and last is None:
                table, ids = sorted(call.args[:2], key=lambda tensor: not tensor.is_floating_point())
                key = next((key for key, own in self.model.named_parameters() if own is table), None)
                if ids.shape == shape and torch.equal(ids, given):
                    self.table = self.table or key
                elif ids.flatten()[: texts.shape[1]].diff().eq(1).all():
                    self.places = self.places or key
            if not (places := PROJECTIONS.get(call.name)) or len(call.args) <= max(places[:2]):
                return call()
            inputs, weight = call.args[places[0]], call.args[places[1]]
            rows = by_text(inputs, shape, steps_first=call.name.startswith("multi_head"))
            if id(weight) in self._names:
                calls.append((self._names[id(weight)], rows if rows is None else rows[:, : texts.shape[1]], places[2]))
                if len(calls) - 1 == last:
                    raise Enough
            if shared and rows is not None and rows.is_contiguous() and call.name in ("linear", "addmm"):
                return once(call, places[0], rows, shared)
            return call()

        with contextlib.suppress(Enough):
            intercept(self.model, given, handle)
        return calls


PROJECTIONS = {
    "linear": (0, 1, False),
    "addmm": (1, 2, True),
    "matmul": (0, 1, True),
    "multi_head_attention_forward": (0, 5, False),
}
"""The places of the input and of the weight among a call's arguments, and whether the weight is inputs × outputs."""


def _down_to_rounding(matrix: Tensor, rank: int, capacity: int) -> tuple[Tensor, int, Tensor] | None:
    """Return a basis, its rank and the features' scales, if more than `rank` directions stand out from the rounding.

    The texts that a model is sure of lie there, far below the others. Rounding errors grow with the entries, so the
    rows and the columns are first scaled alike, which makes their floor flat.
    """
    rows = F.normalize(matrix.double(), eps=1e-300)
    scales = 1 / (rows.norm(dim=0) + 1e-3 * rows.norm(dim=0).mean())
    triangle = torch.linalg.qr(F.normalize(rows * scales, eps=1e-300), mode="r").R
    _, values, basis = torch.linalg.svd(triangle, full_matrices=False)
    deeper = int((values > ABOVE_ROUNDING * values[(rank + capacity) // 2]).sum())
    return (basis, deeper, scales.float()) if deeper > rank else None


def by_text(inputs: Tensor, shape: torch.Size, *, steps_first: bool) -> Tensor | None:
    if inputs.shape[:-1].numel() != shape.numel():
        return None
    turned = inputs.ndim == 3 and (steps_first or inputs.shape[:2] != shape)
    return inputs.transpose(0, 1) if turned else inputs.reshape(*shape, -1)


def once(call: Call, place: int, rows: Tensor, shared: int) -> Tensor:
    """Make a projection's call, with the first `shared` positions of the `rows` worked out for one text only."""

    def project(part: Tensor) -> Tensor:
        args = (*call.args[:place], part.flatten(0, 1), *call.args[place + 1 :])
        outputs: Tensor = quicker(call.function, args, call.kwargs)
        return outputs.view(*part.shape[:2], -1).expand(len(rows), -1, -1)

    outputs = torch.cat([project(rows[:1, :shared]), project(rows[:, shared:])], 1)
    return outputs.view(*call.args[place].shape[:-1], -1)


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, atol=1e-5)
