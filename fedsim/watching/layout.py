"""How the arguments of a model's call are read as records."""

import gc
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fedsim.core.errors import InputError
from fedsim.core.spaces import Argument, JointSpace, Space, TextSpace, real_arrays
from fedsim.data.arguments import flattened
from fedsim.models.arguments import has_embeddings
from fedsim.models.pretrained import text_space
from fedsim.watching.hooks import Pass

MIN_TOKENS = 8
"""With no tokenizer, fewer whole numbers than this are a row of ids, and no text."""
_BESIDE_TEXT = ("labels", "attention_mask", "token_type_ids", "position_ids")
"""These arguments follow from a text, or are no input."""


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    """The shape of one record. That of a text is the first batch's."""
    text: TextSpace | None = None
    """The tokens, if the records are texts."""
    arguments: tuple[Argument, ...] = ()
    """The model's arguments, if there are several or they hold ids. A record is then one row of all their numbers."""

    @classmethod
    def of(cls, seen: Pass, tokenizer: Any) -> "Layout":
        first, *others = _inputs(seen)
        if not (others or first.is_floating_point()) and first.ndim == 2:
            tokenizer = tokenizer or _living_tokenizer()
            if tokenizer is not None or "attention_mask" in seen.kwargs or first.shape[1] >= MIN_TOKENS:
                return cls(tuple(first.shape[1:]), _tokens(seen, tokenizer))
        if others or (not first.is_floating_point() and has_embeddings(seen.model)):
            names = [None] * len(seen.args) + [key for key, own in seen.kwargs.items() if _is_input(key, own)]
            found = flattened([first, *others])[1]
            arguments = tuple(own.model_copy(update={"name": name}) for own, name in zip(found, names, strict=False))
            return cls((sum(own.width for own in arguments),), arguments=arguments)
        loaded = max(seen.batch.tensors, key=Tensor.numel) if seen.batch else first
        if first.ndim == 2 and loaded.ndim == 4 and loaded.numel() == first.numel():
            assert seen.start
            seen.start.register_forward_pre_hook(_flatten)
            return cls(tuple(loaded.shape[1:]))
        return cls(tuple(first.shape[1:]) or (1,))

    def rows(self, seen: Pass) -> Tensor | list[Tensor] | None:
        """Return the records of a pass, or None if it took something else. Texts have no padding."""
        if not (given := _inputs(seen)) or not len(first := given[0]) or (self.text and first.is_floating_point()):
            return None
        if self.arguments:
            alike = [own.shape for own in given] == [(len(first), *own.shape) for own in self.arguments]
            return torch.cat([own.reshape(len(own), -1).float() for own in given], 1) if alike else None
        if not self.text:
            return self.shaped(first)
        if not isinstance(mask := seen.kwargs.get("attention_mask"), Tensor) or mask.shape != first.shape:
            mask = (first != self.text.pad).flip(1).cumsum(1).flip(1)
        return [row[own] for row, own in zip(first.long(), mask.bool(), strict=True)]

    def shaped(self, values: Tensor) -> Tensor | None:
        """Return a batch of real numbers in the records' shape, or None if it has another size."""
        fits = values.ndim and values.shape[1:].numel() == math.prod(self.shape)
        return values.detach().cpu().float().reshape(len(values), *self.shape) if fits else None

    def first_space(self, rows: Tensor | Sequence[Tensor]) -> Space:
        """Return a space that says no more than it takes to run the model on these `rows`."""
        if self.text:
            return self.text.model_copy(update={"shape": (max(*self.shape, *map(len, rows)),)})
        plain = real_arrays(self.shape)
        return JointSpace(parts=(plain,), arguments=self.arguments) if self.arguments else plain

    def stack(self, rows: Tensor | Sequence[Tensor], space: Space) -> Tensor:
        if not self.text:
            return rows if isinstance(rows, Tensor) else torch.stack(list(rows))
        longest = torch.zeros(space.shape, dtype=torch.long)
        return pad_sequence([*rows, longest], batch_first=True, padding_value=self.text.pad)[:-1]


def _inputs(seen: Pass) -> list[Tensor]:
    named = (own for key, own in seen.kwargs.items() if _is_input(key, own))
    found = [own for own in (*seen.args, *named) if isinstance(own, Tensor) and own.ndim]
    if len(seen.args) == len(found) == 2 and not found[0].is_floating_point() and _is_mask(*found):
        seen.kwargs["attention_mask"], seen.args = found.pop(), seen.args[:1]
    return found


def _is_input(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and name not in _BESIDE_TEXT


def _is_mask(tokens: Tensor, other: Tensor) -> bool:
    return tokens.ndim == 2 and other.shape == tokens.shape and bool(((other == 0) | (other == 1)).all())


def _flatten(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    return args[0].flatten(1)


def _tokens(seen: Pass, tokenizer: Any) -> TextSpace:
    """Return the tokenizer's space, or else one in which each token is written as its number."""
    if tokenizer is not None:
        return text_space(tokenizer, 1)
    table = next((own for own in seen.model.modules() if isinstance(own, nn.Embedding)), None)
    if table is None:
        raise InputError(
            f"{type(seen.model).__name__} takes whole numbers, but has no nn.Embedding to look them up in."
        )
    pad = getattr(getattr(seen.model, "config", None), "pad_token_id", None) or table.padding_idx or 0
    tokens = tuple(f" {number}" * (number != pad) for number in range(table.num_embeddings))
    return TextSpace(name="ids", shape=(1,), tokens=tokens, pad=pad)


def _living_tokenizer() -> Any:
    """Return a tokenizer that was made before it could be watched, if there is just one."""
    kind = getattr(sys.modules.get("transformers.tokenization_utils_base"), "PreTrainedTokenizerBase", None)
    found = [own for own in gc.get_objects() if issubclass(type(own), kind)] if kind else []
    return found[0] if len(found) == 1 else None
