"""Results as Markdown tables and a plot, written into the docs."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.suites import LAYER_TOKENS, LAYER_WIDTH, Row


def table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[_cell(column, row.get(column, "")) for column in columns] for row in rows]
    lines = [columns, ["---"] * len(columns), *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def progress(row: Row) -> str:
    return "; ".join(f"{column}: {_cell(column, value)}" for column, value in row.items())


def _cell(column: str, value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return (
        f"{value:.1e}"
        if column == "error"
        else f"{value:,.0f}"
        if value >= 100
        else f"{value:#.3g}"
    )


def replace_section(page: Path, name: str, text: str) -> None:
    """Put `text` between the page's comments `<!-- name -->` and `<!-- end -->`."""
    section = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    updated, found = section.subn(lambda m: f"{m[1]}{text}\n{m[2]}", page.read_text("utf-8"))
    if not found:
        raise ValueError(f"{page} has no section <!-- {name} -->")
    page.write_text(updated, "utf-8")


def plot_layers(rows: list[Row], card: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    lengths = sorted({row["length"] for row in rows})
    for layer in dict.fromkeys(row["layer"] for row in rows):
        times = [row["+ backward ms"] for row in rows if row["layer"] == layer]
        axes.loglog(lengths, times, "o-", label=layer)
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.set_yticks([2, 5, 10, 20, 50], ["2", "5", "10", "20", "50"])
    axes.minorticks_off()
    axes.set_title(f"Width {LAYER_WIDTH}, {LAYER_TOKENS:,} tokens a batch, {card}")
    axes.set(xlabel="sequence length", ylabel="forward + backward, ms")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
