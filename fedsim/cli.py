"""The ``fedsim`` command. Exit status: 0 done, 1 failed, 2 bad input, 3 no policy meets the goal.

Whatever needs torch is imported inside the commands, so that help and mistakes in a file come at once.
"""

import functools
import sys
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fedsim.config import load_experiment, override
from fedsim.core.errors import InputError, RunError

DEMO = Path(__file__).with_name("demo.toml")

app = typer.Typer(
    help="Simulate a federation, attack it as its own server would, and see which defense holds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a traceback with local variables would print private data
)
out_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
error_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class Runtime(StrEnum):
    local = "local"


def _option(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, show_default=False, **settings)


Out = Annotated[Path | None, _option("A new or empty folder. Default: the first free runs/NAME.", metavar="DIR")]
Settings = Annotated[list[str] | None, typer.Option("--set", help="Change one setting.", metavar="KEY=VALUE")]


Jobs = Annotated[int | None, _option("Trials and attacks to run at a time. Default: one a core.", min=1, metavar="N")]
Redact = Annotated[bool, typer.Option("--redact", help="Also write report-redacted.html, which shows no sample.")]


@app.command()
def demo(out: Out = None, settings: Settings = None, jobs: Jobs = None, redact: Redact = False) -> None:
    """Run the bundled experiment on handwritten digits. It needs no network."""
    run(DEMO, out, settings=settings, jobs=jobs, redact=redact)


@app.command()
def run(
    file: Annotated[Path, typer.Argument(help="The experiment, in TOML.", show_default=False)],
    out: Out = None,
    runtime: Annotated[Runtime, typer.Option(help="Where the Flower apps run.")] = Runtime.local,
    settings: Settings = None,
    resume: Annotated[bool, typer.Option("--resume", help="Finish the run in --out, or the latest in runs/.")] = False,
    jobs: Jobs = None,
    redact: Redact = False,
) -> None:
    """Train under each policy, attack the updates, and write results.json and report.html."""
    experiment = load_experiment(file, settings or ())

    from fedsim.experiment.folder import check_free, claim, is_free, latest
    from fedsim.experiment.run import run_experiment, summarise
    from fedsim.experiment.setup import prepare
    from fedsim.report.terminal import show_data

    begun = (out or latest(file.stem)) if resume else None
    begun = None if begun and is_free(begun) else begun
    check_free(None if begun else out)
    setup = prepare(experiment, file.parent)
    folder = begun or claim(out, file.stem)
    show_data(out_console, summarise(setup), setup.model_changes)
    with _progress() as bars:

        def stage(name: str, steps: int) -> Callable[[], None]:
            if not error_console.is_terminal:
                error_console.print(f"{name} ({steps})")
            return functools.partial(bars.advance, bars.add_task(name, total=steps))

        results = run_experiment(setup, folder, title=file.stem, jobs=jobs, progress=stage)
    report(folder, redact)
    if experiment.goal and not results.recommended:
        raise typer.Exit(3)


@app.command()
def attack(
    out: Out = None,
    observation: Annotated[Path | None, _option("An observation that a run saved.")] = None,
    model: Annotated[str | None, _option("FILE.py:build, or the name of a built-in model.")] = None,
    weights: Annotated[Path | None, _option("The state_dict() that the client was sent.")] = None,
    gradient: Annotated[Path | None, _option("The gradient that it returned.")] = None,
    after: Annotated[Path | None, _option("Or: its weights after local training.")] = None,
    lr: Annotated[float | None, _option("The local learning rate, if known.")] = None,
    steps: Annotated[int | None, _option("The number of local steps, if known.", min=1)] = None,
    input_shape: Annotated[str | None, _option("The shape of one sample, such as 3,32,32.")] = None,
    mean: Annotated[str | None, _option("For images in [0, 1]: each channel's mean.")] = None,
    std: Annotated[str | None, _option("For images in [0, 1]: each channel's deviation.")] = None,
    schema: Annotated[Path | None, _option("For tables: how the columns are encoded, in JSON.")] = None,
    batch_size: Annotated[int | None, _option("Distinct samples behind the update. Default: estimated.", min=1)] = None,
    loss: Annotated[str | None, _option("cross_entropy (default), nll, mse, bce, or FILE.py:function.")] = None,
    name: Annotated[str, typer.Option("--attack", help="A built-in attack, or FILE.py:Name.")] = "auto",
    seconds: Annotated[float | None, _option("Stop the search then, with the best result so far.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    settings: Settings = None,
) -> None:
    """Reconstruct the samples behind one captured update or saved observation."""
    from fedsim.attacks import build_attack, run_attack
    from fedsim.core.seeds import threads
    from fedsim.experiment.captured import Captured, observe, replay
    from fedsim.experiment.folder import check_free, claim, save_reconstruction
    from fedsim.report.pictures import save_view

    check_free(out)
    limits = {"seconds": seconds, "device": None if device == "auto" else device}
    method = build_attack(name, override({k: v for k, v in limits.items() if v is not None}, settings or ()))
    options = Captured(
        model=model,
        weights=weights,
        gradient=gradient,
        after=after,
        lr=lr,
        steps=steps,
        input_shape=input_shape,
        mean=mean,
        std=std,
        schema=schema,
        batch_size=batch_size,
        loss=loss,
    )
    seen = replay(observation, options) if observation else observe(options)
    with _progress() as bars, threads(1 if observation else None):  # as in its run, so that the result is the same
        bars.add_task("attacking", total=None)
        guess = run_attack(method, seen)
    folder = claim(out, "attack")
    save_reconstruction(guess, folder / "reconstruction.npz")
    for note in guess.notes:
        out_console.print(note)
    view = save_view(guess, seen.space, folder)
    out_console.print(f"Wrote {len(guess.inputs)} sample(s) to {folder / 'reconstruction.npz'} and {view}")


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(help="A run's folder.", show_default=False)], redact: Redact = False
) -> None:
    """Draw a run's report again."""
    from fedsim.experiment.folder import REDACTED, REPORT
    from fedsim.experiment.run import draw_report
    from fedsim.report.terminal import show_results

    show_results(out_console, draw_report(folder, redact=redact))
    out_console.print(f"Report, which holds private data: {folder / REPORT}")
    if redact:
        out_console.print(f"A copy with no samples: {folder / REDACTED}")


def _progress() -> Progress:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    return Progress(*columns, console=error_console, transient=True, disable=not error_console.is_terminal)


def main(args: list[str] | None = None) -> None:
    try:
        app(args, prog_name="fedsim")
    except (InputError, RunError, OSError) as error:
        error_console.print(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
