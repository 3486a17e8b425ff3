"""fedsim from Python: run an experiment, audit a Flower app, attack one update, and read what came of it."""

import copy
import functools
import html
import inspect
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from torch import Tensor, nn

from fedsim.attacks import Attack, build_attack, run_attack
from fedsim.capture import describe_text, observe_update
from fedsim.config import Experiment, read_document
from fedsim.core.errors import InputError, suggest, validating
from fedsim.core.gallery import load_gallery
from fedsim.core.losses import Loss, find_loss
from fedsim.core.observation import Reconstruction
from fedsim.core.seeds import threads
from fedsim.core.spaces import Space, describe_inputs
from fedsim.experiment.run import Request, check_trained, draw_report, start_run
from fedsim.experiment.run_folder import GALLERY, REPORT, load_results
from fedsim.experiment.spec.public import Overrides
from fedsim.report.frames import attempts_frame, policies_frame, samples_frame
from fedsim.report.page import render_gallery, render_guesses
from fedsim.report.terminal import Screen
from fedsim.runtimes import Runtime
from fedsim.server.archive import load_observation
from fedsim.watching.settings import read_settings


@dataclass(frozen=True)
class Page:
    """HTML that a notebook shows, in a frame of its own."""

    html: str

    def _repr_html_(self) -> str:
        return (
            f'<iframe sandbox srcdoc="{html.escape(self.html)}" style="width: 100%; height: 32rem; border: 0"></iframe>'
        )


class Run:
    """A finished run, read from its folder."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()
        self._results = load_results(self.folder)
        self.recommended: str | None = self._results.recommended
        self.report = self.folder / REPORT

    def table(self) -> pd.DataFrame:
        """Return one row for each policy, by name."""
        return policies_frame(self._results)

    def attempts(self) -> pd.DataFrame:
        """Return one row for each attack on each update."""
        return attempts_frame(self._results)

    def gallery(self, policy: str | None = None) -> Page:
        """Show the most exposed update of one policy, or of each: the originals beside their reconstructions."""
        if policy is not None and policy not in self._results.policies:
            raise InputError(f"The run has no policy {policy!r}. {suggest(policy, self._results.policies)}")
        stored = load_gallery(self.folder / GALLERY, self._results)
        gallery = {name: pairs for name, pairs in stored.items() if policy in (None, name)}
        return Page(render_gallery(self._results, gallery))

    def __repr__(self) -> str:
        return self.table().to_string()

    def _repr_html_(self) -> str:
        return self.table().to_html()


@dataclass(frozen=True, kw_only=True)
class Recovered(Reconstruction):
    """A `Reconstruction` that can show itself."""

    space: Space

    def table(self) -> pd.DataFrame:
        """Return one row for each sample, in the user's own columns and units where the observation knows them."""
        return samples_frame(self, self.space)

    def gallery(self) -> Page:
        return Page(render_guesses(self, self.space))

    def _repr_html_(self) -> str:
        return self.gallery()._repr_html_()


def run(
    experiment: str | Path | Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    model: nn.Module | Callable[..., nn.Module] | None = None,
    loss: Loss | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    jobs: int | None = None,
    runtime: Literal["local", "ray", "deployment"] = "local",
    address: str | None = None,
    root_certificates: str | Path | None = None,
    quiet: bool = False,
) -> Run:
    """Run `experiment`: a file, or a dict with the same keys, in which attacks and defenses may be objects.

    `data`, `model` and `loss` take the place of those that it names. None of them is changed.
    """
    file = Path(experiment) if isinstance(experiment, str | Path) else None
    plugins: dict[str, Callable[..., Any]] = {}
    document = _plain(read_document(file) if file else experiment or {}, plugins)
    for table, key, value in (("data", "source", data), ("model", "name", model), ("model", "loss", loss)):
        if value is not None:
            document[table] = document.get(table, {}) | {key: _name(value)}
    with validating():
        settings = Experiment.model_validate(document)
    factory = functools.partial(copy.deepcopy, model) if isinstance(model, nn.Module) else model
    where = Runtime(runtime, address, Path(root_certificates) if root_certificates else None)
    base, title = (file.parent, file.stem) if file else (Path(), "experiment")
    request = Request(settings, base, title, Overrides(data, factory, loss, plugins), where, jobs)
    folder = start_run(request, Screen(quiet=quiet), out=Path(out) if out else None, resume=resume)
    draw_report(folder)
    check_trained(folder)
    return Run(folder)


def audit(
    app: str | Path,
    *,
    nodes: int | None = None,
    run_config: str | Mapping[str, Any] | None = None,
    policies: str | Path | Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    jobs: int | None = None,
    quiet: bool = False,
) -> Run:
    """Run the Flower app in the folder `app`, unchanged, and attack it as it stands and under each policy.

    `policies` is a file, or a dict with the same keys, in which attacks and defenses may be objects. `run_config`
    changes the app's own, as a dict or as ``flwr run`` takes it.
    """
    from fedsim.watching.project import Project  # it imports Opacus, which takes a while
    from fedsim.watching.run import Audit, start_audit

    file = Path(policies) if isinstance(policies, str | Path) else None
    plugins: dict[str, Callable[..., Any]] = {}
    settings, supplied = read_settings(file or _plain(policies or {}, plugins))
    project = Project.read(Path(app), nodes, [run_config] if isinstance(run_config, str) else run_config or {})
    asked = Audit(project, settings, supplied, file.parent if file else Path(), plugins, jobs)
    folder = start_audit(asked, Screen(quiet=quiet), out=Path(out) if out else None)
    draw_report(folder)
    check_trained(folder)
    return Run(folder)


def attack(
    target: nn.Module | str | Path,
    *,
    gradient: Mapping[str, Tensor] | Sequence[Tensor] | None = None,
    after: nn.Module | Mapping[str, Tensor] | None = None,
    input_shape: Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    schema: str | Path | None = None,
    tokenizer: Any = None,
    batch_size: int | None = None,
    loss: str | Loss | None = None,
    optimizer: Literal["sgd", "adam", "adamw"] | None = None,
    lr: float | None = None,
    steps: int | None = None,
    method: str | Mapping[str, Any] | Attack = "auto",
) -> Recovered:
    """Reconstruct the samples behind one update. The arguments are those of ``fedsim attack``.

    `target` is a saved observation, or the model as the client got it. Then give its `gradient`, by name or in the
    order of its parameters, or the weights `after` training. `method` is an attack object, or is written as in
    ``adversary.attacks``. A `RuntimeWarning` says when the attack failed or was cut short.
    """
    if isinstance(method, str | Mapping):
        settings = {"name": method} if isinstance(method, str) else dict(method)
        method = build_attack(settings.pop("name", "auto"), settings)
    if not isinstance(target, nn.Module):
        others = gradient, after, input_shape, mean, std, schema, tokenizer, batch_size, optimizer, lr, steps
        if any(value is not None for value in others):
            raise InputError("An observation holds all that the attack needs. Give only the method, and any own loss.")
        seen = load_observation(Path(target))
        seen = replace(seen, loss=find_loss(loss)) if loss else seen
    else:
        space = describe_text(tokenizer, input_shape) if tokenizer else describe_inputs(input_shape, mean, std, schema)
        trained = after.state_dict() if isinstance(after, nn.Module) else after
        training = {"samples": batch_size, "optimizer": optimizer, "lr": lr, "steps": steps}
        loss = loss or "cross_entropy"
        seen = observe_update(target, space, gradient=gradient, after=trained, loss=loss, training=training)
    with threads(None if isinstance(target, nn.Module) else 1):  # as in its run, so that the result is the same
        result = Recovered(**vars(run_attack(method, seen)), space=seen.space)
    if caveats := result.caveats():
        warnings.warn(" ".join(caveats), RuntimeWarning, stacklevel=2)
    return result


def _plain(value: Any, plugins: dict[str, Callable[..., Any]]) -> Any:
    """Return a copy of the settings as TOML would give them, with a name in place of each attack or defense object."""
    if isinstance(value, Mapping):
        return {key: _plain(item, plugins) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, plugins) for item in value]
    if isinstance(value, Path):
        return str(value)
    if not (hasattr(value, "reconstruct") or hasattr(value, "apply")) or isinstance(value, pd.DataFrame | nn.Module):
        return value
    names = (_name(value) + (f"#{number}" if number > 1 else "") for number in itertools.count(1))
    name = next(name for name in names if name not in plugins)
    plugins[name] = value if isinstance(value, type) else functools.partial(copy.deepcopy, value)
    return name


def _name(value: Any) -> str:
    return f"python:{(value if inspect.isfunction(value) or inspect.isclass(value) else type(value)).__name__}"
