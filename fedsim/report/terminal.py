"""Results as a table in the terminal. Users' text is never read as markup."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedsim.core.errors import abridge
from fedsim.core.results import DataSummary, Results
from fedsim.report import words

_STYLES = {"leaks": "bold red", "resisted": "bold green", "inconclusive": "bold yellow"}


def show_data(console: Console, data: DataSummary, changes: Sequence[str] = ()) -> None:
    shape = "×".join(map(str, data.space.shape))
    console.print(
        f"{data.rows:,} training samples ({data.space.kind}, {shape}) in {len(data.classes)} classes "
        f"on {len(data.sites)} clients; {data.held_out:,} held out."
    )
    console.print(f"Classes: {abridge(data.classes, 12)}.", style="dim")
    for note in (*data.notes, *changes):
        console.print(note, style="dim")


def show_results(console: Console, results: Results) -> None:
    stressed = any(policy.stress for policy in results.policies.values())
    table = Table("Policy", box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in ("Accuracy", "Recovered", results.measure.name, "Decoys", "ε"):
        table.add_column(heading, justify="right")
    table.add_column("Stress test" if stressed else "Verdict")
    for name, policy in results.policies.items():
        view = policy.decisive
        table.add_row(
            Text(name),
            words.percent(policy.accuracy),
            words.percent(view.recovered),
            words.quality(words.worst_mean(view, "quality"), results.measure),
            words.quality(words.worst_mean(view, "decoy_quality"), results.measure),
            "–" if policy.epsilon is None else words.epsilon(policy.epsilon),
            Text(words.verdict(view), _STYLES[view.verdict]),
        )
    console.print(table)
    for sentence in (*words.exposure(results), *words.advice(results)):
        console.print(sentence)
    for name, policy in list(results.policies.items())[1:]:
        notes = [policy.decisive.reason] if policy.decisive.verdict == "inconclusive" else []
        notes += [policy.goal_reason or ""] if policy.meets_goal is False else []
        notes += [words.guarantee(given) for given in policy.guarantees if name != results.recommended]
        for note in (*notes, *words.cautions(policy)):
            console.print(f"{name}: {note}", style="dim")
