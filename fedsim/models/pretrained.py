"""Models and tokenizers of ``transformers``, by the name ``hf:NAME`` or ``hf:FOLDER``."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.core.columns import Tokens
from fedsim.core.errors import InputError, blame, suggest
from fedsim.core.plugins import HUB, import_extra
from fedsim.core.spaces import ImageSpace, Space, TextSpace
from fedsim.models.attention import trim

MAX_LENGTH = 128
"""The most tokens of a text, unless the user says otherwise."""
HEAD_SPREAD = 1e-3
"""The standard deviation of the new last layer's weights, as in DAGER (Petrov et al., 2024).

At the library's 0.02, GPT-2 often starts sure of one class. That class's texts then leave no gradient, and would seem
safe by the luck of a seed.
"""


def hub_model(
    name: str,
    space: Space,
    classes: int,
    /,
    *,
    library_defaults: bool = False,
    dropout: bool | None = None,
    lora: int | None = None,
    target_modules: list[str] | str | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    **config: Any,
) -> nn.Module:
    """A pretrained language model, or classifier of text or images. Other settings go to from_pretrained.

    With library_defaults, dropout is on and a classifier's new last layer is drawn as transformers draws it.
    """
    if not isinstance(space, TextSpace | ImageSpace):
        raise InputError(f"{name} takes text or images. For text, name its column in data.text.")
    if not lora and (target_modules or lora_alpha or lora_dropout):
        raise InputError("target_modules, lora_alpha and lora_dropout are settings of LoRA. Set lora to its rank.")
    safe = {"use_safetensors": True, "output_loading_info": True}
    if isinstance(space.target, Tokens):
        model, loading = _load("AutoModelForCausalLM", name, {"dtype": torch.float32} | config | safe)
    else:
        task = "Sequence" if isinstance(space, TextSpace) else "Image"
        settings = {"num_labels": classes, "ignore_mismatched_sizes": True, "dtype": torch.float32} | config
        model, loading = _load(f"AutoModelFor{task}Classification", name, settings | safe)
    keys = {*loading["missing_keys"], *(entry[0] for entry in loading["mismatched_keys"])}
    new = [weight for key, weight in model.named_parameters() if key in keys]
    if isinstance(space.target, Tokens):
        _check_causal(name, model)
    elif not library_defaults and "initializer_range" not in config:
        for head in [weight for weight in new if weight.ndim == 2][-1:]:
            nn.init.normal_(head, std=HEAD_SPREAD)
    if lora:
        _add_lora(
            model, r=lora, target_modules=target_modules, lora_alpha=lora_alpha or lora, lora_dropout=lora_dropout
        )
        for weight in new:
            weight.requires_grad_()
    trained: nn.Module = model.train(library_defaults if dropout is None else dropout)
    for key, layer in trained.named_modules():
        layer.training |= dropout is None and ".lora_dropout" in key
    return trained


@torch.no_grad()
def _check_causal(name: str, model: nn.Module) -> None:
    """Refuse an encoder, which transformers loads as a language model although it sees the token to predict."""
    first, second = model(torch.tensor([[1, 2], [1, 3]])).logits[:, 0]
    if not torch.allclose(first, second, rtol=1e-3, atol=1e-4):
        raise InputError(f"{name} sees the tokens that follow, so it cannot learn next_token. Choose a causal model.")


def _add_lora(model: nn.Module, **settings: Any) -> None:
    peft = import_extra("peft", "text", "LoRA")
    transposed = any(type(layer).__name__ == "Conv1D" for layer in model.modules())
    kinds = ("Linear", "Conv1D", "Conv2d", "Embedding")
    names = {key.rpartition(".")[2] for key, layer in model.named_modules() if type(layer).__name__ in kinds}
    listed = settings["target_modules"] if isinstance(settings["target_modules"], list) else []
    for wanted in listed:  # peft passes over a misspelt name, so long as another matches
        if not any(f".{key}".endswith(f".{wanted}") for key, _ in model.named_modules()):
            raise InputError(f"target_modules: the model has no {wanted!r}. {suggest(str(wanted), sorted(names))}")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # it corrects fan_in_fan_out for each layer
        peft.inject_adapter_in_model(peft.LoraConfig(fan_in_fan_out=transposed, **settings), model)


def load_tokenizer(name: str) -> Any:
    return _load("AutoTokenizer", name, {})


def text_space(tokenizer: Any, length: int) -> TextSpace:
    """Return the space of a tokenizer's texts.

    One with no padding token, such as GPT-2's, pads with its end of text.
    """
    pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if pad is None:
        raise InputError("The tokenizer has neither a padding token nor an end of text.")
    bare, whole = tokenizer("the", add_special_tokens=False)["input_ids"], tokenizer("the")["input_ids"]
    first, word = bare[0], bare[-1]
    special, before = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id} | {pad}, tokenizer.decode([word])
    texts = tokenizer.batch_decode([[word, n] for n in range(len(tokenizer))], clean_up_tokenization_spaces=False)
    tokens = tuple("" if number in special else text.removeprefix(before) for number, text in enumerate(texts))
    start, end = tuple(whole[: whole.index(first)]), tuple(whole[whole.index(first) + len(bare) :])
    return TextSpace(name="text", shape=(length,), tokens=tokens, pad=pad, start=start, end=end)


def mask_padding(model: nn.Module, space: TextSpace) -> None:
    """Let a model that takes an ``attention_mask`` be called with padded ids alone."""
    if "attention_mask" in inspect.signature(model.forward).parameters:
        if (config := getattr(model, "config", None)) is not None:
            config.pad_token_id, config.use_cache = space.pad, False
        model.register_forward_pre_hook(_Mask(space.pad), with_kwargs=True)


@dataclass(frozen=True)
class _Mask:
    pad: int

    def __call__(self, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if kwargs or len(args) != 1:
            return args, kwargs
        ids = trim(args[0], self.pad)
        return (ids,), {"attention_mask": ids.ne(self.pad).long()}


def _load(kind: str, name: str, settings: dict[str, Any]) -> Any:
    """Load a model or tokenizer from the disk, and ask the hub only if it is not there.

    No code of the model's own is ever run.
    """
    transformers, place = import_extra("transformers", "text", name), name.removeprefix(HUB)
    load, settings = getattr(transformers, kind).from_pretrained, settings | {"trust_remote_code": False}
    with _quiet(transformers.logging):
        with contextlib.suppress(OSError, ValueError):
            found = load(place, **settings | {"local_files_only": True})
            if kind != "AutoTokenizer" or len(found) > len(found.all_special_ids):  # its files may be missing
                return found
        try:
            return load(place, **settings)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load {name} from the disk or the hub: {blame(error)}") from error


@contextlib.contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
