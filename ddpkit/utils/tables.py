"""Format a table as plain text."""

from collections.abc import Collection, Sequence


def format_table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> list[str]:
    """A line for each row. The columns in `left` are left-aligned, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def aligned(column: int, cell: str) -> str:
        return cell.ljust(widths[column]) if column in left else cell.rjust(widths[column])

    return ["  ".join(map(aligned, range(len(row)), row)).rstrip() for row in rows]
