"""Data sets through `datasets`, from the hub or from a local folder."""

from collections.abc import Sequence
from typing import Any


def load_splits(source: str, *, seed: int, revision: str | None = None) -> tuple[Any, Any]:
    """The training and validation splits. A data set with no second split gives up a tenth."""
    import datasets

    try:
        splits = datasets.load_dataset(source, revision=revision)
    except Exception as error:  # the hub's client raises many kinds, and each has the same remedy
        cause = " ".join(str(error).split())[:300]
        raise ValueError(
            f"the data set {source!r} could not be loaded ({cause}); "
            "with no network, pass --data with a local folder of train and test files"
        ) from error
    if "train" not in splits:
        raise ValueError(f"--data {source!r} has no train split, only {', '.join(splits)}; name a file train.*")
    if len(splits) == 1:
        splits = splits["train"].train_test_split(test_size=0.1, seed=seed)
    held_out = next(name for name in ("validation", "test", *splits) if name in splits and name != "train")
    return splits["train"], splits[held_out]


def column(split: Any, names: Sequence[str]) -> str:
    """The first of `names` that the split has."""
    for name in names:
        if name in split.column_names:
            return name
    raise ValueError(f"--data has the columns {split.column_names}; it needs one of {list(names)}")
