"""The ``fedsim`` command. Exit status: 0 done, 1 failed, 2 bad input, 3 no policy meets the goal.

Whatever needs torch is imported inside the commands, so that help and mistakes in a file come at once.
"""

import re
import shlex
import sys
from contextvars import ContextVar
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from fedsim.config import Experiment, load_experiment, override
from fedsim.core.errors import AttackError, InputError, RunError, no_exit, visible
from fedsim.core.process import tune_process
from fedsim.runtimes import Runtime
from fedsim.watching.settings import read_settings

DEMO = Path(__file__).parents[1] / "demo.toml"
COMMAND = ContextVar[str | None]("command", default=None)
"""The command line that is being run, which the report quotes."""

app = typer.Typer(
    help="Simulate a federation, attack it as its own server would, and see which defense holds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a traceback with local variables would print private data
)


class Kind(StrEnum):
    attacks = "attacks"
    defenses = "defenses"
    models = "models"


class Where(StrEnum):
    local = "local"
    ray = "ray"
    deployment = "deployment"


class Role(StrEnum):
    superlink = "superlink"
    supernode = "supernode"


def _option(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, show_default=False, **settings)


Out = Annotated[Path | None, _option("A new or empty folder. Default: the first free runs/NAME.", metavar="DIR")]
Settings = Annotated[list[str] | None, typer.Option("--set", help="Change one setting.", metavar="KEY=VALUE")]


Jobs = Annotated[int | None, _option("Trials and attacks to run at a time. Default: one a core.", min=1, metavar="N")]
On = Annotated[Where, typer.Option("--runtime", help="Where the Flower apps run.")]
Address = Annotated[str | None, _option("A running Ray cluster or SuperLink. Default: a new one.", metavar="HOST:PORT")]
File = Annotated[Path, typer.Argument(help="The experiment, in TOML.", show_default=False)]
Redact = Annotated[bool, typer.Option("--redact", help="Also write report-redacted.html, which shows no data.")]


@app.command()
def demo(
    out: Out = None,
    settings: Settings = None,
    jobs: Jobs = None,
    redact: Redact = False,
    runtime: On = Where.local,
    address: Address = None,
) -> None:
    """Run the bundled experiment on handwritten digits. It needs no network."""
    run(DEMO, out, runtime, address=address, settings=settings, jobs=jobs, redact=redact)


@app.command()
@no_exit()
def init(
    data: Annotated[str, typer.Argument(help="A table, a folder, a name, or FILE.py:function.", show_default=False)],
    label: Annotated[str | None, _option("The column to predict. Default: a guess.", metavar="COLUMN")] = None,
    site: Annotated[str | None, _option("The column that names each row's site.", metavar="COLUMN")] = None,
    out: Annotated[Path, typer.Option(help="The file to write.", metavar="FILE")] = Path("experiment.toml"),
    settings: Settings = None,
    task: Annotated[str | None, _option("Such as autoencoder or segmentation. Default: a guess.")] = None,
) -> None:
    """Look at the data, and write an experiment that fits it."""
    from fedsim.cli.starter import write_starter
    from fedsim.experiment.run import summarise
    from fedsim.report.terminal import Screen

    spec = write_starter(data, out, settings or [], label=label, site=site, task=task)
    Screen().show_data(summarise(spec))
    print(f"Wrote {out}. Read it, and then: fedsim run {shlex.quote(str(out))}")


@app.command("list")
def list_(kind: Annotated[Kind | None, typer.Argument(help="Only these.", show_default=False)] = None) -> None:
    """Show the attacks, defenses and models, with their settings."""
    from fedsim.cli.listing import entries
    from fedsim.report.terminal import Screen

    for each in [kind] if kind else Kind:
        Screen().show_entries(each, entries(each))
    print("Wherever a name goes, so does FILE.py:Name.")


@app.command()
def run(
    file: File,
    out: Out = None,
    runtime: On = Where.local,
    address: Address = None,
    root_certificates: Annotated[Path | None, _option("To reach that SuperLink by TLS.", metavar="FILE")] = None,
    settings: Settings = None,
    policy: Annotated[list[str] | None, _option("Run only this policy, and the control.", metavar="NAME")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Finish the run in --out, or the latest in runs/.")] = False,
    jobs: Jobs = None,
    redact: Redact = False,
    check: Annotated[bool, typer.Option("--check", help="Say what was read and how long it takes, and stop.")] = False,
) -> None:
    """Train under each policy, attack the updates, and write results.json and report.html."""
    experiment = load_experiment(file, settings or ()).only(policy or ())
    where = Runtime(runtime.value, address, root_certificates)

    from fedsim.experiment.run import Request, check_run, start_run
    from fedsim.report.terminal import Screen

    request = Request(experiment, file.parent, file.stem, runtime=where, jobs=jobs, command=COMMAND.get())
    if check:
        check_run(request, Screen())
        return
    _finish(start_run(request, Screen(), out=out, resume=resume), experiment, redact)


def _finish(folder: Path, experiment: Experiment, redact: bool) -> None:
    from fedsim.experiment.run import check_trained
    from fedsim.experiment.run_folder import load_results

    report(folder, redact)
    check_trained(folder)
    if experiment.goal and not load_results(folder).recommended:
        raise typer.Exit(3)


@app.command()
def audit(
    folder: Annotated[Path, typer.Argument(help="A Flower app's folder.", metavar="APP", show_default=False)],
    nodes: Annotated[int | None, _option("The number of nodes. Default: the app's, or 5.", min=1, metavar="N")] = None,
    run_config: Annotated[list[str] | None, _option("As for flwr run.", metavar='"KEY=VALUE ..."')] = None,
    policies: Annotated[Path | None, _option("Policies, adversary, scoring and goal, in TOML.", metavar="FILE")] = None,
    out: Out = None,
    settings: Settings = None,
    jobs: Jobs = None,
    redact: Redact = False,
    check: Annotated[bool, typer.Option("--check", help="Run the app once, say what was found, and stop.")] = False,
) -> None:
    """Run a Flower app unchanged, attack it as it stands and under each policy, and write the report."""
    experiment, supplied = read_settings(policies, settings or ())

    from fedsim.report.terminal import Screen
    from fedsim.watching.project import Project
    from fedsim.watching.run import Audit, check_audit, start_audit

    project, base = Project.read(folder, nodes, run_config or ()), policies.parent if policies else Path()
    request = Audit(project, experiment, supplied, base, jobs=jobs, command=COMMAND.get())
    if check:
        check_audit(request, Screen())
        return
    _finish(start_audit(request, Screen(), out=out), experiment, redact)


@app.command()
@no_exit()
def attack(
    out: Out = None,
    observation: Annotated[Path | None, _option("A saved observation, or a folder of them.")] = None,
    model: Annotated[str | None, _option("FILE.py:build, or the name of a built-in model.")] = None,
    weights: Annotated[Path | None, _option("The state_dict() that the client was sent.")] = None,
    gradient: Annotated[Path | None, _option("The gradient that it returned.")] = None,
    after: Annotated[Path | None, _option("Or: its weights after local training.")] = None,
    optimizer: Annotated[str | None, _option("The local optimizer, if known: sgd, adam or adamw.")] = None,
    lr: Annotated[float | None, _option("The local learning rate, if known.")] = None,
    steps: Annotated[int | None, _option("The number of local steps, if known.", min=1)] = None,
    input_shape: Annotated[str | None, _option("The shape of one sample, such as 3,32,32.")] = None,
    mean: Annotated[str | None, _option("For images in [0, 1]: each channel's mean.")] = None,
    std: Annotated[str | None, _option("For images in [0, 1]: each channel's deviation.")] = None,
    schema: Annotated[Path | None, _option("How the inputs are encoded, as in a run's schema.json.")] = None,
    tokenizer: Annotated[str | None, _option("For text: hf:NAME. Default: that of an hf: model.")] = None,
    batch_size: Annotated[int | None, _option("Distinct samples behind the update. Default: estimated.", min=1)] = None,
    loss: Annotated[
        str | None,
        _option("cross_entropy (default), nll, mse, l1, huber, bce, bce_probabilities, or FILE.py:function."),
    ] = None,
    name: Annotated[str, typer.Option("--attack", help="A built-in attack, or FILE.py:Name.")] = "auto",
    seconds: Annotated[float | None, _option("Stop the search then, with the best result so far.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    settings: Settings = None,
    reference: Annotated[
        Path | None, _option("For transcripts: inputs and labels of similar records. Default: the run's own.")
    ] = None,
) -> None:
    """Reconstruct the samples behind a captured update, or behind saved observations and transcripts."""
    from time import monotonic

    from fedsim.attacks import attack_transcript, build_attack, reads_transcripts, run_attack
    from fedsim.attacks.stages import reporting
    from fedsim.capture import (
        Captured,
        find_observations,
        find_transcripts,
        observe,
        replay,
        replay_transcript,
        skipping,
    )
    from fedsim.core.observation import Reconstruction
    from fedsim.core.seeds import threads
    from fedsim.core.spaces import Space
    from fedsim.experiment.run_folder import check_free, claim, save_reconstruction
    from fedsim.report.pictures import save_view
    from fedsim.report.terminal import Screen
    from fedsim.server.transcript_files import FOLDER

    check_free(out)
    limits = {"seconds": seconds, "device": None if device == "auto" else device}
    method = build_attack(name, override({k: v for k, v in limits.items() if v is not None}, settings or ()))
    options = Captured(
        model=model,
        weights=weights,
        gradient=gradient,
        after=after,
        optimizer=optimizer,
        lr=lr,
        steps=steps,
        input_shape=input_shape,
        mean=mean,
        std=std,
        schema=schema,
        tokenizer=tokenizer,
        batch_size=batch_size,
        loss=loss,
    )
    screen, began = Screen(), monotonic()

    def show_stage(name: str) -> None:
        screen.errors.print(f"{monotonic() - began:4.0f} s  {name}", style="dim")

    paths = find_observations(observation) if observation else [None]
    unread: list[InputError] = []
    stored = find_transcripts(observation, unread) if observation and reads_transcripts(method) else {}
    if reference and not stored:
        raise InputError("--reference is for a folder that holds transcripts, and an attack that reads them.")
    transcripts = {}
    for whose, listed in stored.items():
        with skipping(None if reference else unread):
            transcripts[whose] = replay_transcript(listed, options, reference)
    folder = None

    def keep(guess: Reconstruction, space: Space, name: Path) -> None:
        nonlocal folder
        folder = folder or claim(out, "attack")
        (place := folder / name).mkdir(parents=True, exist_ok=True)
        save_reconstruction(guess, place / "reconstruction.npz")
        view = save_view(guess, space, place)
        sure = [] if guess.sure is None else [f"The attacker is sure of {int(guess.sure.sum())} of its guesses."]
        screen.out.print(
            *dict.fromkeys([*guess.notes, *guess.caveats(), *sure]),
            f"Wrote {len(guess.inputs)} sample(s) to {place / 'reconstruction.npz'} and {view}",
            sep="\n",
        )

    for path in paths:
        seen = None
        with skipping(unread):
            seen = replay(path, options) if path else observe(options)
        if seen is None:
            continue
        cores = 1 if path else None  # as in its run, for the same result
        with screen.progress() as stage, reporting(show_stage), threads(cores):
            stage(f"attacking {path.name if path else ''}", None)
            try:
                guess = run_attack(method, seen)
            except AttackError as error:
                if len(paths) == 1 and not transcripts:
                    raise
                screen.out.print(f"{path}: no result, which is no sign of safety: {error}")
                continue
        keep(guess, seen.space, Path(re.sub(r"^\.", "%2E", path.stem) if path and path != observation else ""))
    for whose, transcript in transcripts.items():
        with screen.progress() as stage, reporting(show_stage), threads(1):
            stage(f"attacking the transcript {whose}", None)
            try:
                guess = attack_transcript(method, transcript)
            except AttackError as error:
                screen.out.print(f"The transcript {whose}: no result, which is no sign of safety: {error}")
                continue
        keep(guess, transcript[0].space, FOLDER / whose)
    if unread and not folder:
        raise unread[0]
    for fault in unread:
        screen.warn(f"Not attacked, which is no sign of safety: {fault}")
    if not folder:
        raise RunError("No attack gave a result.")


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(help="A run's folder.", show_default=False)], redact: Redact = False
) -> None:
    """Draw a run's report again. Of an unfinished run, show what is finished."""
    from fedsim.experiment.resume import read_unfinished
    from fedsim.experiment.run import draw_report
    from fedsim.experiment.run_folder import REDACTED, REPORT, RESULTS, WORK
    from fedsim.report.terminal import Screen

    if (folder / WORK).is_dir() and not (folder / RESULTS).exists():
        Screen().show_unfinished({name: (t.accuracy, done) for name, (t, done) in read_unfinished(folder).items()})
        print(f"The run is unfinished, so there is no verdict yet. To go on: fedsim run FILE --out {folder} --resume")
        return
    Screen().show_results(draw_report(folder, redact=redact))
    print(f"Report, which holds private data: {folder / REPORT}")
    if redact:
        print(f"A copy with none of the data: {folder / REDACTED}")


@app.command()
def compare(
    first: Annotated[Path, typer.Argument(help="A run's folder.", metavar="RUN", show_default=False)],
    second: Annotated[Path, typer.Argument(help="Another run's folder.", metavar="RUN", show_default=False)],
) -> None:
    """Show what differs between two runs: in the settings, the data and each result."""
    from fedsim.experiment.run_folder import load_results
    from fedsim.report import comparison
    from fedsim.report.terminal import Screen

    Screen().show_changes(str(first), str(second), comparison.compare(load_results(first), load_results(second)))


@app.command(rich_help_panel="A federation on several machines")
def sites(
    file: File,
    out: Annotated[Path, typer.Option(help="Gets one folder for each client.", metavar="DIR")] = Path("sites"),
    settings: Settings = None,
) -> None:
    """Deal the data out: write each client's rows to a folder, for its SuperNode."""
    experiment = load_experiment(file, settings or ())

    from fedsim.experiment.deployment.site_folder import write_sites
    from fedsim.experiment.spec.auditor import AuditorSpec
    from fedsim.experiment.spec.public import Overrides

    print(*write_sites(AuditorSpec.load(experiment, file.parent, Overrides()), out), sep="\n")


@app.command(
    rich_help_panel="A federation on several machines",
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def serve(
    context: typer.Context,
    role: Role,
    site: Annotated[Path | None, _option("For a SuperNode: its folder from `fedsim sites`.", metavar="DIR")] = None,
) -> None:
    """Run Flower's SuperLink or a SuperNode, quickly and with no outside calls. Other options go to Flower."""
    from fedsim.experiment.deployment.site_folder import Site
    from fedsim.runtimes import daemons

    if (role is Role.supernode) != bool(site):
        raise InputError("A supernode needs --site, and the superlink must have none.")
    if site:
        print(f"Serving the data of {visible(Site.load(site).header.name)}.", flush=True)
    daemons.serve([[f"flower-{role}", *context.args, *(daemons.site_option(site) if site else ())]])


def main(args: list[str] | None = None) -> None:
    COMMAND.set(shlex.join(["fedsim", *(sys.argv[1:] if args is None else args)]))
    if args is None:
        tune_process()
    try:
        app(args, prog_name="fedsim")
    except (InputError, RunError, OSError, MemoryError) as error:
        cause = "There is not enough memory." if isinstance(error, MemoryError) else visible(str(error))
        print(f"Error: {cause}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
