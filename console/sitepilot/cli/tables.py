"""Plain-text tables, aligned by terminal cell width."""

import sys
from collections.abc import Collection, Iterable, Sequence

import click
lazy from rich.cells import cell_len

from sitepilot.cli.terminal import collapse_whitespace, colorize_state, is_color_enabled


def get_cell_width(text: str) -> int:
    """Return the number of terminal cells that sanitized `text` occupies."""
    return len(text) if text.isascii() else cell_len(text)  # ASCII avoids the start-up cost of importing Rich


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], right_aligned: Collection[str] = ()) -> None:
    """Print `rows` in columns that fit their content. `right_aligned` contains the headers of numeric columns."""
    sanitized_rows = [list(map(collapse_whitespace, row)) for row in rows]
    widths = [max(map(get_cell_width, column)) for column in zip(headers, *sanitized_rows, strict=True)]
    stream_table(headers, widths, sanitized_rows, right_aligned)


def stream_table(
    headers: Sequence[str], widths: Sequence[int], rows: Iterable[Sequence[str]], right_aligned: Collection[str] = ()
) -> None:
    """Print sanitized `rows` as they are produced, in columns of `widths` cells. A width of 0 disables padding."""
    columns = [(width, header in right_aligned) for header, width in zip(headers, widths, strict=True)]
    has_color = is_color_enabled()
    state_index = headers.index("STATE") if has_color and "STATE" in headers else None
    ascii_format = "  ".join(f"%{width if is_right_aligned else -width}s" for width, is_right_aligned in columns)

    def format_row(row: Sequence[str], colored_index: int | None) -> str:
        if colored_index is None and (line := ascii_format % tuple(row)).isascii():
            return line.rstrip()
        cells = []
        for index, (text, (width, is_right_aligned)) in enumerate(zip(row, columns, strict=True)):
            padding = " " * (width - get_cell_width(text)) if width else ""
            content = colorize_state(text) if index == colored_index else text
            cells.append(padding + content if is_right_aligned else content + padding)
        return "  ".join(cells).rstrip()

    header_line = format_row(headers, None)
    print(click.style(header_line, bold=True) if has_color else header_line)
    sys.stdout.writelines(f"{format_row(row, state_index)}\n" for row in rows)
    sys.stdout.flush()
