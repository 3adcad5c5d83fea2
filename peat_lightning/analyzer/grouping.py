"""How a profile's rows are grouped: by error and site, by kind of layer, and by position in repeated blocks."""

import re

import pandas as pd

SQUEEZE_EXCITATION = "squeeze_excitation"

# torchvision's and timm's names for the two convolutions of a squeeze-and-excitation unit.
_SE_NAME = re.compile(r"(?:^|\.)(?:fc[12]|se\d?|_?se_\w+|conv_reduce|conv_expand|squeeze_excite)(?:\.|$)")
# The index before the first named part after any indices: `features.3.[1].block.0`. Else the first: `features.[1].0`.
_BLOCK = re.compile(r"((?:[^.]*\.)*?)(\d+)\.((?!\d+(?:\.|$)).+)|((?:[^.]*\.)*?)(\d+)\.(.+)", re.DOTALL)


def error_keys(profile: pd.DataFrame) -> list[str]:
    """The columns that tell one error at one site from another. Some matter only where they vary."""

    def varies(name: str, within: list[str]) -> bool:
        return name in profile and (profile.groupby(within, dropna=False)[name].nunique(dropna=False) > 1).any()

    keys = [name for name in ("error", "phase", "operand") if name in profile]
    extra = [name for name in ("fault", "num_pos") if varies(name, keys)]
    return [*keys, *extra, *(["output"] if varies("output", [*keys, "op"]) else [])]


def kinds(profile: pd.DataFrame) -> pd.Series:
    """Each row's op, with squeeze-and-excitation convolutions apart, as in the paper's Table II."""
    pooled = profile["input_shape"].astype(str).str.endswith("x1x1") if "input_shape" in profile else True
    named = profile["layer"].map({name: bool(_SE_NAME.search(name)) for name in profile["layer"].unique()})
    return profile["op"].mask((profile["op"] == "conv2d") & pooled & named.astype(bool), SQUEEZE_EXCITATION)


def block_positions(profile: pd.DataFrame) -> pd.DataFrame:
    """Each layer's `block` and `position`. Layers share them if only the block's index differs, and no shape."""
    twins: dict[tuple, dict[str, int]] = {}
    for row in profile.drop_duplicates("layer").to_dict("records"):
        match = _BLOCK.fullmatch(row["layer"])
        parts = filter(lambda part: part is not None, match.groups()) if match else (None, 0, row["layer"])
        prefix, index, position = parts
        twins.setdefault((prefix, position, row["op"], *_shapes(row)), {})[row["layer"]] = int(index)
    rows = []
    for (prefix, position, *_), indices in twins.items():
        block = "" if prefix is None else prefix + _span(sorted(indices.values()))
        rows += [(layer, block, position) for layer in indices]
    return pd.DataFrame(rows, columns=["layer", "block", "position"])


def _shapes(row: dict) -> tuple[str, ...]:
    """The weight's shape, and an image's channels and size. Batch and sequence lengths vary from step to step."""
    is_image = row["op"] in ("conv2d", "conv3d", "batch_norm", "group_norm")
    return str(row.get("weight_shape")), str(row.get("input_shape")).partition("x")[2] if is_image else ""


def _span(indices: list[int]) -> str:
    if len(indices) == 1:
        return str(indices[0])
    unbroken = indices[-1] - indices[0] + 1 == len(indices)
    return f"[{indices[0]}-{indices[-1]}]" if unbroken else f"[{','.join(map(str, indices))}]"
