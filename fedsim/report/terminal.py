"""Results as a table in the terminal. Users' text is never read as markup."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedsim.core.errors import abridge
from fedsim.core.results import DataSummary, Results
from fedsim.report import words

_STYLES = {"leaks": "bold red", "resisted": "bold green", "inconclusive": "bold yellow"}


def show_data(console: Console, data: DataSummary) -> None:
    shape = "×".join(map(str, data.space.shape))
    console.print(
        f"{data.rows:,} training samples ({data.space.kind}, {shape}) in {len(data.classes)} classes "
        f"on {len(data.sites)} clients; {data.held_out:,} held out."
    )
    console.print(f"Classes: {abridge(data.classes, 12)}.", style="dim")
    for note in data.notes:
        console.print(note, style="dim")


def show_results(console: Console, results: Results) -> None:
    table = Table("Policy", box=box.SIMPLE_HEAD)
    for heading in ("Accuracy", "Recovered", results.measure.name, "Decoys"):
        table.add_column(heading, justify="right")
    table.add_column("Verdict")
    for name, policy in results.policies.items():
        table.add_row(
            Text(name),
            words.percent(policy.accuracy),
            words.percent(policy.recovered),
            words.quality(words.worst_mean(policy, "quality"), results.measure),
            words.quality(words.worst_mean(policy, "decoy_quality"), results.measure),
            Text(words.verdict(policy), _STYLES[policy.verdict]),
        )
    console.print(table)
    for sentence in words.headline(results):
        console.print(sentence)
    for name, policy in list(results.policies.items())[1:]:
        if policy.verdict == "inconclusive":
            console.print(f"{name}: {policy.reason}")
    for name, policy in results.policies.items():
        for caution in words.cautions(policy):
            console.print(f"{name}: {caution}", style="dim")
