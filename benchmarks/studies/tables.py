"""Prints results as Markdown."""

import pandas as pd


def print_table(title: str, table: pd.DataFrame, digits: int = 3) -> None:
    def text(value: object) -> str:
        if isinstance(value, float):
            return "" if pd.isna(value) else f"{value:.{digits}f}"
        return str(value)

    table = table.reset_index()
    lines = [map(str, table.columns), ["---"] * table.shape[1]]
    lines += [map(text, row) for row in table.itertuples(index=False)]
    print(f"### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)


def print_contrast(title: str, first: pd.DataFrame, second: pd.DataFrame, tie: float = 0.01) -> None:
    """For each column, how `first` differs from `second` over their rows, which are independent data sets."""
    gains = first - second
    summary = {
        "mean gain": gains.mean(),
        "standard error": gains.sem(),
        f"wins by over {tie}": (gains > tie).sum(),
        f"losses by over {tie}": (gains < -tie).sum(),
    }
    print_table(title, pd.DataFrame(summary).rename_axis("measure"))
