"""The output of `d2agri table`: one row for each model, aggregated over its seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from d2agri.reporting.tables import to_csv
from d2agri.utils.filesystem import atomic_write, write_text

AP_COLUMN_TITLES = {"box_ap": "box AP", "box_ap50": "box AP50", "mask_ap": "mask AP", "mask_ap50": "mask AP50"}
COST_COLUMNS = ("parameters", "gflops", "fps", "steps")
# Below this box AP50, runs differ by how early they start to converge, and not by their capacity.
MIN_CONVERGED_AP50 = 30


def summarize_runs(
    models: Sequence[str], runs: Sequence[dict[str, Any]], errors: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Aggregate the runs of each model.

    Args:
        models: the name of each row.
        runs: the rows of runs.csv.
        errors: for each model that failed to train, the error message.

    Returns:
        The rows of table.csv, with the mean of each metric and, under `*_sd`, the standard deviation of each AP.
    """
    rows = []
    for model in models:
        model_runs = [run for run in runs if run["model"] == model]
        rows.append(_summarize_model(model, model_runs, errors.get(model)))
    return rows


def _summarize_model(model: str, runs: Sequence[dict[str, Any]], error: str | None) -> dict[str, Any]:
    row: dict[str, Any] = {"model": model, "seeds": len(runs)}
    for column in AP_COLUMN_TITLES:
        values = [run[column] for run in runs if run[column] is not None]
        row[column] = mean(values) if values else None
        row[f"{column}_sd"] = stdev(values) if len(values) > 1 else None
    for column in COST_COLUMNS:
        row[column] = mean(run[column] for run in runs) if runs else None

    notes = [error] if error else []
    unconverged_count = sum((run["box_ap50"] or 0) < MIN_CONVERGED_AP50 for run in runs)
    if unconverged_count:
        notes.append(
            f"{unconverged_count} of {len(runs)} runs are below a box AP50 of {MIN_CONVERGED_AP50}: train for longer."
        )
    row["note"] = " ".join(notes)
    return row


def to_markdown(rows: Sequence[dict[str, Any]]) -> str:
    """Format the result of `summarize_runs` as a Markdown table, without the columns that are empty."""
    formatted_rows = [_format_cells(row) for row in rows]
    titles = [title for title in formatted_rows[0] if any(cells[title] for cells in formatted_rows)]
    lines = [titles, ["---"] * len(titles)]
    lines += [[cells[title] for title in titles] for cells in formatted_rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _format_cells(row: dict[str, Any]) -> dict[str, str]:
    cells = {"model": f"`{row['model']}`", "seeds": str(row["seeds"])}
    for column, title in AP_COLUMN_TITLES.items():
        statistics = (row[column], row[f"{column}_sd"])
        cells[title] = " ± ".join(f"{value:.1f}" for value in statistics if value is not None)
    cells["parameters"] = _format_number(row["parameters"], ",.0f")
    cells["GFLOPs"] = _format_number(row["gflops"], ".1f")
    cells["frames a second"] = _format_number(row["fps"], ".1f")
    cells["steps"] = _format_number(row["steps"], ",.0f")
    cells["note"] = row["note"].replace("|", "\\|")
    return cells


def _format_number(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)


def write_table(
    output_directory: Path, rows: Sequence[dict[str, Any]], runs: Sequence[dict[str, Any]], method_description: str
) -> None:
    """Write `rows` to table.csv and table.md, and `runs` to runs.csv. `method_description` ends table.md."""
    for filename, csv_rows in (("table.csv", rows), ("runs.csv", runs)):
        with atomic_write(output_directory / filename) as temporary_path:
            temporary_path.write_bytes(to_csv(csv_rows))
    write_text(output_directory / "table.md", f"{to_markdown(rows)}\n{method_description}\n")
