"""A measure's figures, and how they are printed."""

from dataclasses import dataclass
from statistics import median

#: One round of one contender, by column. A column that ends in "/s" is a rate.
Figures = dict[str, float]


@dataclass
class Table:
    title: str
    #: Each row's rounds. Ratios are to the first row.
    rows: dict[str, list[Figures]]
    note: str = ""

    def values(self, row: str, column: str) -> list[float]:
        return [figures[column] for figures in self.rows[row] if column in figures]

    def ratio(self, row: str, column: str) -> float:
        """The median of the rounds' own ratios, so that the machine's drift cancels out."""
        first = self.values(next(iter(self.rows)), column)
        return median(a / b for a, b in zip(self.values(row, column), first, strict=True))

    def __str__(self) -> str:
        names = dict.fromkeys(name for rounds in self.rows.values() for name in rounds[0])
        columns = [["", *self.rows]]
        for name in names:
            columns.append([name, *(self._cell(row, name) for row in self.rows)])
            if name.endswith("/s") and len(self.rows) > 1:
                columns.append(["ratio", *(f"{self.ratio(row, name):.2f}" for row in self.rows)])
        lines = [
            "  ".join(
                (str.rjust if index else str.ljust)(column[line], max(map(len, column)))
                for index, column in enumerate(columns)
            )
            for line in range(len(self.rows) + 1)
        ]
        return "\n  ".join(filter(None, [self.title, *lines, self.note]))

    def _cell(self, row: str, column: str) -> str:
        if not (values := self.values(row, column)):
            return "-"
        if column.endswith("/s") and len(values) > 1:
            return f"{_number(median(values))} ({_number(min(values))} to {_number(max(values))})"
        return _number(median(values))


def _number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 20 else 2}f}"
