"""What a run says in the terminal. Users' text is never read as markup."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from fedsim.config import Experiment
from fedsim.core.columns import Category, Column, LabelSet, Number
from fedsim.core.errors import abridge, visible
from fedsim.core.results import Attempt, DataSummary, Results
from fedsim.core.spaces import TableSpace
from fedsim.report import headlines, threats, words
from fedsim.report.assurance import assurance
from fedsim.report.comparison import Change
from fedsim.report.scale import Scale

_STYLES = {"leaks": "bold red", "resisted": "bold green", "inconclusive": "bold yellow"}
_MOST_NAMES = 40
_MOST_UNBROKEN = 16
_VERDICT_WIDTH = len("inconclusive")


class _Console(Console):
    """A console that spells out the control characters in whatever it shows."""

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterator[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=visible(segment.text))


class Screen:
    def __init__(self, *, quiet: bool = False) -> None:
        console = functools.partial(_Console, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)
        self.out, self.errors = console(), console(stderr=True)

    def warn(self, text: str) -> None:
        self.errors.print(text)

    @contextmanager
    def progress(self) -> Iterator[Callable[[str, int | None], Callable[[], None]]]:
        """A function that is told a stage's name and number of steps, and returns what to call after each step."""
        live = self.errors.is_terminal and not self.errors.quiet
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        with Progress(*columns, console=self.errors, transient=True, disable=not live) as bars:

            def stage(name: str, steps: int | None) -> Callable[[], None]:
                if steps and not live:
                    self.errors.print(f"{name} ({steps})")
                return functools.partial(bars.advance, bars.add_task(name, total=steps))

            yield stage

    def show_data(self, data: DataSummary) -> None:
        shape, target = "×".join(map(str, data.space.shape)), data.space.target
        self.out.print(
            f"{data.rows:,} training samples ({data.space.kind}, {shape}) "
            f"{f'in {len(data.classes)} classes ' if data.classes else ''}on {len(data.sites)} clients; "
            f"{data.held_out:,} held out."
        )
        lines = []
        if isinstance(target, Number):
            lines.append(f"Regression: {target.name!r} is a number from {target.min:g} to {target.max:g}.")
        elif isinstance(target, Category | LabelSet):
            title = f"Classes of {target.name!r}" if data.classes else "Labels, of which a sample may have any"
            lines.append(f"{title}: {abridge(target.values, 12)}.")
        elif target:
            lines.append(f"The task: {data.rows:,} samples, {target.summary}.")
        lines.append(f"Clients: {abridge((f'{name} ({rows:,})' for name, rows in data.sites.items()), 12)}.")
        if data.reference:
            lines.append(f"The attacker's reference: {data.reference:,} records from {data.reference_origin}.")
        kinds = defaultdict(list)
        for column in data.space.columns if isinstance(data.space, TableSpace) else ():
            kinds[_kind(column)].append(
                f"{column.name} ({column.width})" if isinstance(column, Category) else column.name
            )
        lines += [f"{kind}: {abridge(names, _MOST_NAMES)}." for kind, names in kinds.items()]
        for line in (*lines, *data.notes):
            self.out.print(line, style="dim")

    def show_plan(self, experiment: Experiment, parameters: int, changes: Sequence[str], seconds: float) -> None:
        settings = experiment.federation
        self.out.print(
            f"Model {experiment.model.name}, {parameters:,} parameters; {settings.algorithm} for "
            f"{settings.rounds} rounds. Policies: {abridge(experiment.policies, 12)}."
        )
        for change in changes:
            self.out.print(change, style="dim")
        self.out.print(f"The run should take {words.duration(seconds)}, give or take a factor of three.")

    def show_unfinished(self, trials: Mapping[str, tuple[float | None, Sequence[Attempt]]]) -> None:
        """Each trial's accuracy, with the attacks on it so far."""
        table = Table("Trial", "Accuracy", "Attacks done", "Most recovered so far", box=box.SIMPLE_HEAD)
        for name, (accuracy, attempts) in trials.items():
            most = max((a.score.recovered / a.samples for a in attempts if a.score), default=None)
            table.add_row(Text(name), words.percent(accuracy), str(len(attempts)), words.percent(most))
        self.out.print(table)

    def show_entries(self, kind: str, entries: Sequence[tuple[str, str, Sequence[str]]]) -> None:
        table = Table(kind.capitalize(), "", box=box.SIMPLE_HEAD, show_lines=False)
        table.columns[0].no_wrap = True
        for name, summary, settings in entries:
            table.add_row(Text(name, "bold"), Text.assemble(summary, *((f"\n  {s}", "dim") for s in settings)))
        self.out.print(table, soft_wrap=False)

    def show_results(self, results: Results) -> None:
        """Say what the first screen of the page says, and why each other policy was not recommended."""
        self.out.print(_threat_table(results), soft_wrap=False)
        exposure, advice, sure = headlines.exposure(results), headlines.advice(results), assurance(results)
        if cost := headlines.cost(results):
            advice.insert(1, f"{cost} Constant guess: {Scale.of(results).baseline}.")
        for lead, *rest in (exposure, advice if results.recommended else [advice[0], *headlines.next_step(results)]):
            self.out.print(Text.assemble((lead, "bold"), *(f" {sentence}" for sentence in rest)))
        tested = ["The figures above, which a better attack may exceed.", sure.bound]
        parts = {"Limits": [sure.limits], "Guaranteed": sure.guaranteed, "Only tested": tested}
        for title, sentences in (parts | {"Not tested": sure.untested}).items():
            self.out.print(Text.assemble((f"{title}: ", "bold"), " ".join(filter(None, sentences))))
        for warning in results.app.warnings if results.app else ():
            self.out.print(warning, style="yellow")
        for name, policy in results.policies.items():
            notes = [] if name in (results.recommended, policy.control) else [words.why(results, name)]
            if policy.verdict == "inconclusive" and not (policy.diverged or policy.reason in " ".join(notes)):
                notes.append(policy.reason)
            notes += [words.guarantee(given) for given in policy.guarantees if given.void]
            notes += words.canary_warning(policy) if policy.verdict != "leaks" or name == results.recommended else []
            if notes:
                self.out.print(f"{name}: {' '.join(notes)}", style="dim")
            for failure in words.failures(policy):
                self.out.print(f"{name}: {failure}", style="yellow")

    def show_changes(self, first: str, second: str, changes: Mapping[str, Sequence[Change]]) -> None:
        """Show what differs between two runs, under each heading."""
        self.out.print(f"{first} → {second}")
        for title, rows in changes.items():
            self.out.print(Text.assemble((f"{title}:", "bold"), "" if rows else " no change."))
            for what, old, new in rows:
                self.out.print(Text.assemble((f"  {what}: ", "dim"), f"{old} → {new}"))


def _threat_table(results: Results) -> Table:
    """Return each policy's verdict, utility and figures. In a narrow terminal the figures wrap before a name does."""
    scale, shown = Scale.of(results), threats.tested(results)
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False, show_edge=False, caption_justify="left")
    table.caption = "In brackets: what a constant guess or chance gives."
    table.add_column("Policy", overflow="fold", no_wrap=max(map(len, results.policies)) <= _MOST_UNBROKEN)
    for heading in ("Verdict", scale.title, *(threat.heading for threat in shown)):
        table.add_column(Text(heading), overflow="fold")
    table.columns[1].width = _VERDICT_WIDTH
    for name, policy in results.policies.items():
        useless = " useless" * bool(policy.utility and policy.utility.useless)
        cells = (_figures(threat.read(policy)) for threat in shown)
        verdict = Text(words.verdict(policy), _STYLES[policy.verdict])
        table.add_row(Text(name), verdict, f"{scale.value(policy)} ({scale.baseline}){useless}", *map(Text, cells))
    return table


def _figures(readings: Sequence[threats.Reading]) -> str:
    """Return the main reading, and the worst one under its label if that is another."""
    main = [own for own in readings if not own.label]
    worst = sorted(readings, key=lambda own: (not own.above_chance, (own.chance or 0.0) - (own.share or 0.0)))[:1]
    shown = dict.fromkeys([*main, *worst])
    return "\n".join(f"{own.label}: " * bool(own.label) + own.figures.replace("chance ", "") for own in shown) or "–"


def _kind(column: Column) -> str:
    if isinstance(column, Number):
        return "Dates" if column.date else "Numbers"
    return "Categories" if isinstance(column, Category) else "Ids"
