"""Results as Markdown tables and plots, written into the docs."""

import re
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import lengths
from benchmarks.peers import OURS
from benchmarks.suites import LAYER_TOKENS, LAYER_WIDTH, Row

DOCS = Path(__file__).parent.parent / "docs"


def write(suite: str, rows: list[Row], setting: str) -> None:
    """Put a suite's plot in the manual, or else the digest of its table."""
    if suite in _PLOTS:
        figure = Figure(figsize=(7, 4), layout="constrained")
        _PLOTS[suite](axes := figure.subplots(), rows)
        axes.set(xlabel="sequence length", ylabel="forward + backward, ms")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(DOCS / f"{suite}.png", dpi=110)
        text = f"![Time against sequence length]({suite}.png)"
    else:
        text = table(digest(rows[-1:] if suite == "attention" else rows))
    replace_section(DOCS / "performance.md", suite, f"{heading(suite, setting)}\n\n{text}")


def heading(suite: str, setting: str) -> str:
    return f"`python -m benchmarks {suite}` on {setting}:"


def digest(rows: list[Row]) -> list[Row]:
    """Without the peers' own rows, since ours give the speed-up over them."""
    ours = [row for row in rows if row.get("peer", OURS) in (OURS, f"{OURS} auto")]
    return [{column: row[column] for column in row if column != "peer"} for row in ours]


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


def _plot_layers(axes: Axes, rows: list[Row]) -> None:
    ticks = sorted({row["length"] for row in rows})
    for layer in dict.fromkeys(row["layer"] for row in rows):
        times = [row["+ backward ms"] for row in rows if row["layer"] == layer]
        axes.loglog(ticks, times, "o-", label=layer)
    axes.set_xticks(ticks, [f"{length:,}" for length in ticks])
    axes.set_yticks([2, 5, 10, 20, 50], ["2", "5", "10", "20", "50"])
    axes.minorticks_off()
    axes.set_title(f"Width {LAYER_WIDTH}, {LAYER_TOKENS:,} tokens a batch")


def _plot_sweep(axes: Axes, rows: list[Row]) -> None:
    for layer in lengths.SWEPT:
        axes.plot([row["length"] for row in rows], [row[layer] for row in rows], ".-", label=layer)
    axes.set_title(f"Width {lengths.WIDTH:,}, batch {lengths.BATCH}")


_PLOTS = {"layers": _plot_layers, "sweep": _plot_sweep}
