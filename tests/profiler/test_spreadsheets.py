"""A profile that went through a spreadsheet is read as the clean one is, or the error names the cause."""

import csv
import io
import re

import pandas as pd
import pytest

from command import peat
from peat_lightning.profiler.profile_files import load_profile, save_profile


def in_germany(text, separator=";"):
    rows = ([re.sub(r"^(-?\d+)\.(?=\d)", r"\1,", cell) for cell in row] for row in csv.reader(io.StringIO(text)))
    csv.writer(saved := io.StringIO(), delimiter=separator).writerows(rows)
    return saved.getvalue()


def lines_of(text, change):
    return "".join(change(line) + "\r\n" for line in text.splitlines())


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text + "\r\n" + "," * text.partition("\r")[0].count(",") + "\r\n",
        lambda text: "\ufeff" + text.replace("False", "FALSE").replace("\r\n", "\n"),
        lambda text: lines_of(text, lambda line: line + ",,"),
        lambda text: in_germany(text).replace("False", "FALSCH"),
        lambda text: in_germany(text, separator=","),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: f"Errors by layer, step and op\r\n\r\n{text}",
        lambda text: f"sep=;\nlayer;;;\n{in_germany(text)}",
        lambda text: text.replace("num_pos", "Num Pos").replace("layer,", "LAYER,"),
    ],
    ids=lambda resave: "",
)
def test_a_profile_that_a_spreadsheet_saved_is_the_same(profile, tmp_path, resave):
    save_profile(profile, path := tmp_path / "p.csv")
    path.write_bytes(resave(path.read_bytes().decode()).encode())
    pd.testing.assert_frame_equal(load_profile(path), profile, check_exact=True)


@pytest.mark.parametrize(
    ("resave", "cause"),
    [
        (lambda text: text.replace("False", "no").encode(), "'fault_active' holds 'no' in place of TRUE or FALSE"),
        (lambda text: re.sub(r"(?<=\d),(?=\d{9})", ".", in_germany(text), count=1).encode(), "both commas and points"),
        (lambda text: in_germany(text).replace("conv2d;0;", "conv2d;1.000;", 1).encode(), "'epoch' holds '1.000'"),
        (lambda text: re.sub(r"(?<=\d)\.(?=\d{9})", ",", text).encode(), "more cells than its header"),
        (lambda text: b"layer;op;step;error;phase;top10\na;linear;0;rv;fwd;1,250", "'1,250' may have decimals or"),
        (lambda text: text.partition("\n")[0].encode(), "has a header and no rows"),
        (lambda text: text.partition("\n")[2].encode(), "none of its first 50 lines is a header"),
        (lambda text: text.replace("conv2d,0,", "conv2d,,", 1).encode(), "'epoch' holds '' in place of a whole number"),
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: b"", "it is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_that_cannot_be_read_is_refused_by_its_cause(profile, tmp_path, resave, cause):
    save_profile(profile, path := tmp_path / "p.csv")
    path.write_bytes(resave(path.read_bytes().decode()))
    ran = peat("report", path, "--out", tmp_path / "r.html")
    assert (ran.code, cause in ran.err, (tmp_path / "r.html").exists()) == (2, True, False), ran.err
