"""Makes an observation of an update that was captured outside fedsim."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from fedsim.core.checkpoints import as_tensors, keyed, read_checkpoint
from fedsim.core.errors import InputError, validating
from fedsim.core.losses import Loss, build_loss, find_loss
from fedsim.core.observation import Observation, UpdateMetadata
from fedsim.core.plugins import HUB
from fedsim.core.seeds import seeded
from fedsim.core.spaces import Space, describe_inputs, examples
from fedsim.core.tensors import Tensors, fault, floating
from fedsim.core.transcript import Transcript
from fedsim.data.columns import natural_order
from fedsim.models import adopt, build_model, fit_loss, try_model
from fedsim.models.exported import check_sample
from fedsim.models.pretrained import MAX_LENGTH, load_tokenizer, text_space
from fedsim.models.weights import load_whole
from fedsim.server.archive import load_observation
from fedsim.server.transcript_files import FOLDER, MODEL, REFERENCE, Listed, list_transcripts, load_reference

N = TypeVar("N", int, float)


@dataclass(frozen=True, kw_only=True)
class Captured:
    """The options of ``fedsim attack``, as typed."""

    model: str | None = None
    weights: Path | None = None
    gradient: Path | None = None
    after: Path | None = None
    optimizer: str | None = None
    lr: float | None = None
    steps: int | None = None
    input_shape: str | None = None
    mean: str | None = None
    std: str | None = None
    schema: Path | None = None
    batch_size: int | None = None
    loss: str | None = None
    tokenizer: str | None = None


def observe(options: Captured) -> Observation:
    path = options.gradient or options.after
    if not options.model or not options.weights or not path or (options.gradient and options.after):
        raise InputError("Give --observation, or else --model, --weights and one of --gradient and --after.")
    shape = _numbers("--input-shape", options.input_shape, int)
    mean, std = _numbers("--mean", options.mean, float), _numbers("--std", options.std, float)
    tokenizer = options.tokenizer or (options.model.startswith(HUB) and not (mean or options.schema) and options.model)
    space = describe_text(tokenizer, shape) if tokenizer else describe_inputs(shape, mean, std, options.schema)
    before = read_checkpoint(options.weights)
    model = _rebuild(options.model, space, before)
    before = keyed(options.weights, before, model)
    load_whole(model, options.weights, before)
    update = read_checkpoint(path)
    return observe_update(
        model,
        space,
        gradient=update if options.gradient else None,
        after=update if options.after else None,
        loss=options.loss or "cross_entropy",
        training={
            "samples": options.batch_size,
            "optimizer": options.optimizer,
            "lr": options.lr,
            "steps": options.steps,
        },
        before=before,
        names=(path, options.weights),
    )


def describe_text(tokenizer: Any, shape: Sequence[int] | None) -> Space:
    """Return the space of texts for a tokenizer of ``transformers``, or its name.

    The `shape` is the most tokens that a text has.
    """
    if shape and (len(shape) != 1 or shape[0] < 1):
        raise InputError(f"The --input-shape of a text is its most tokens, not {tuple(shape)}.")
    found = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
    return text_space(found, shape[0] if shape else MAX_LENGTH)


def observe_update(
    model: nn.Module,
    space: Space,
    *,
    gradient: Any,
    after: Any,
    loss: str | Loss,
    training: Mapping[str, Any],
    before: Tensors | None = None,
    names: tuple[object, object] = ("The update", "the model's weights"),
) -> Observation:
    """Check a captured `gradient`, or the weights `after` training, and return it as an observation.

    `before` has the model's weights in their full precision. `names` say where the update and those weights are from.
    """
    if (gradient is None) == (after is None):
        raise InputError("Give one of gradient and after.")
    if gradient is not None and any(training[key] for key in ("optimizer", "lr", "steps")):
        raise InputError(
            "--optimizer, --lr and --steps describe local training, so they go with --after, not with --gradient."
        )
    check_sample(space.shape)
    given = after if gradient is None else gradient
    given = list(given) if isinstance(given, Iterator) else given
    update = keyed(names[0], as_tensors(names[0], given), model, gradient=after is None)
    before = before or {key: value.cpu() for key, value in model.state_dict().items()}
    model = adopt(copy.deepcopy(model), space).requires_grad_()  # the update's keys show what was trained
    with seeded(0, "trial"):
        try_model(model, examples(space, 2))
    if reason := fault(update, model.state_dict()):
        raise InputError(f"{names[0]} cannot be used: {reason}.")
    update = floating(update)
    if after is not None:
        update = {key: value.double() - before[key].double() for key, value in update.items() if key in before}
    if not any(value.any() for value in update.values()):
        cause = "is all zero" if after is None else f"equals {names[1]}"
        raise InputError(f"{names[0]} {cause}, so there is no update to attack.")
    with validating():
        protocol = UpdateMetadata(sends="gradient" if after is None else "difference", **training)
    loss = fit_loss(loss, find_loss(loss), lambda: model, space)
    return Observation(model=model, update=update, space=space, protocol=protocol, loss=loss)


def find_observations(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else the observations that `fedsim.record` or a run wrote in that folder.

    The list is empty only if the folder holds transcripts.
    """
    if not path.is_dir():
        return [path]
    if (path.name == FOLDER or (path / MODEL).exists()) and find_transcripts(path):
        return []
    folder = path / "observations" if (path / "observations").is_dir() else path
    if names := natural_order(file.name for file in folder.glob("*.safetensors")):
        return [folder / name for name in names]
    if not find_transcripts(path):
        raise InputError(f"{path} holds no observations.")
    return []


@contextlib.contextmanager
def skipping(unread: list[InputError] | None) -> Iterator[None]:
    """Add a damaged file's error to `unread` and go on, so that it costs only itself. Without a list it is raised."""
    try:
        yield
    except InputError as error:
        if unread is None:
            raise
        unread.append(error)


def find_transcripts(path: Path, unread: list[InputError] | None = None) -> dict[Path, Listed]:
    """Return the transcripts that `fedsim.record` or a run wrote in that folder, each by its trial and its target."""
    root = path.parent if path.name == "observations" and not (path / FOLDER).exists() else path
    models = [
        *path.glob(MODEL),
        *(path.glob(f"*/{MODEL}") if path.name == FOLDER else root.glob(f"{FOLDER}/*/{MODEL}")),
    ]
    found: dict[str, Listed] = {}
    for trial in (model.parent for model in models):
        with skipping(unread):
            found |= {f"{trial.resolve().name}/{target}": listed for target, listed in list_transcripts(trial).items()}
    return {Path(name): found[name] for name in natural_order(found)}


def replay_transcript(listed: Listed, options: Captured, reference: Path | None) -> Transcript:
    """Open a saved transcript, with the records in the file `reference`, or else with its run's own."""
    _check_replay(options)
    transcript = listed.open(functools.partial(_rebuild, options.model) if options.model else None)
    if options.loss:
        loss = build_loss(options.loss)
        readers = [lambda read=read: replace(read(), loss=loss) for read in transcript.readers]
        transcript = replace(transcript, readers=readers)
    if (path := reference or listed.folder.resolve().parent / REFERENCE).exists() or reference:
        return replace(transcript, reference=load_reference(path, transcript[0].space, own=not reference))
    return transcript


def replay(path: Path, options: Captured) -> Observation:
    """Load a saved observation. ``--model`` and ``--loss`` stand in for the user's code that could not be stored."""
    _check_replay(options)
    seen = load_observation(path, functools.partial(_rebuild, options.model) if options.model else None)
    return replace(seen, loss=build_loss(options.loss)) if options.loss else seen


def _check_replay(options: Captured) -> None:
    if extra := [key for key, value in vars(options).items() if value is not None and key not in ("model", "loss")]:
        flags = ", ".join("--" + key.replace("_", "-") for key in extra)
        raise InputError(f"An observation holds all that the attack needs. Leave out {flags}.")


def _rebuild(name: str, space: Space, weights: Tensors) -> nn.Module:
    """Build the named model, and check it against the inputs. A built-in one gets as many classes as `weights` have."""

    def build(classes: int) -> nn.Module:
        with seeded(0, "model"):
            return build_model(name, {}, shape=space, classes=classes).requires_grad_()

    check_sample(space.shape)
    model = build(2)
    last, value = next(reversed(model.state_dict().items()), ("", torch.empty(0)))
    with contextlib.suppress(InputError):  # the caller says why weights do not fit
        weights = keyed("", weights, model)
    if last in weights and weights[last].ndim and weights[last].shape != value.shape:
        model = build(len(weights[last]))
    with seeded(0, "trial"):
        try_model(model, examples(space, 2))
    return model


def _numbers(option: str, text: str | None, kind: Callable[[str], N]) -> tuple[N, ...]:
    try:
        return tuple(map(kind, text.strip("()[], ").split(","))) if text else ()
    except ValueError:
        raise InputError(f"{option} takes numbers with commas between them, not {text!r}.") from None
