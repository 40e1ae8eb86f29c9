"""Print the benchmarks' results in columns."""

from collections.abc import Sequence


class Table:
    """A table that prints each row as it comes."""

    def __init__(self, title: str, label_width: int, headings: Sequence[str]) -> None:
        self._label_width, self._widths = label_width, [max(7, len(heading)) for heading in headings[1:]]
        print(f"\n{title}")
        self.row(*headings)

    def row(self, label: str, *cells: object) -> None:
        padded = (f"{cell!s:>{width}}" for cell, width in zip(cells, self._widths, strict=True))
        print(f"{label:<{self._label_width}}", *padded, sep="  ", flush=True)
