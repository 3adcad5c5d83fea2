"""Prints a benchmark's tables as Markdown, ready for the docs, or as JSON."""

import json

import pandas as pd


def show(tables: dict[str, pd.DataFrame], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps({title: json.loads(table.to_json(orient="records")) for title, table in tables.items()}))
        return
    for title, table in tables.items():
        print(f"\n### {title}\n\n{table.to_markdown(index=False, disable_numparse=True)}")
