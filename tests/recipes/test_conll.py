import pytest
from hypothesis import given
from hypothesis import strategies as st
from peat_lightning.recipes.conll import read_conll

SENTENCES = [
    (["#", "1", '"', "Müller", "Smith", "Jones", "said", '"'], ["O", "O", "O", "B-PER", "I-PER", "B-PER", "O", "O"]),
    (["1", "New", "York", "City", "#", "O", "#tag"], ["O", "B-LOC", "I-LOC", "I-LOC", "O", "O", "B-MISC"]),
    (["EU", "German"], ["B-ORG", "B-MISC"]),
]


def iob1(tags):
    return [
        f"I{tag[1:]}" if tag[0] == "B" and before[1:] != tag[1:] else tag
        for before, tag in zip(["O", *tags], tags, strict=False)
    ]


def bioes(tags):
    ends = {"B": "S", "I": "E", "O": "O"}
    return [
        tag if after[0] == "I" else ends[tag[0]] + tag[1:] for tag, after in zip(tags, [*tags[1:], "O"], strict=True)
    ]


COLUMNS = {
    "token tag": lambda index, token, tag: [token, tag],
    "token pos tag": lambda index, token, tag: [token, "NNP", tag],
    "token pos chunk tag": lambda index, token, tag: [token, "NNP", "I-NP", tag],
    "token lemma pos chunk tag": lambda index, token, tag: [token, token.lower(), "NN", "B-NP", tag],
    "index token tag": lambda index, token, tag: [str(index), token, tag],
    "index token tag nested": lambda index, token, tag: [str(index), token, tag, "O"],
    "index token tag spare annotator": lambda index, token, tag: [str(index), token, tag, "-", "someone"],
}


@given(
    scheme=st.sampled_from([list, iob1, bioes]),
    separator=st.sampled_from([" ", "\t", "   ", " \t"]),
    newline=st.sampled_from(["\n", "\r\n", " \n", "\r"]),
    bom=st.sampled_from(["", "\ufeff"]),
    header=st.sampled_from(
        [
            [],
            ["-DOCSTART- -X- O O", ""],
            ["-DOCSTART- -X- -X- O"],
            ["-DOCSTART-", ""],
            ["-DOCSTART-\tO"],
            ["# sent_id = 1", "# text = O"],
            ["# a note"],
        ]
    ),
    gap=st.sampled_from([[""], ["", ""], [" \t"]]),
    ends_blank=st.booleans(),
)
@pytest.mark.parametrize("columns", COLUMNS)
def test_each_kind_of_file_reads_as_its_clean_twin(
    tmp_path_factory, columns, scheme, separator, newline, bom, header, gap, ends_blank
):
    lines = []
    for tokens, tags in SENTENCES:
        rows = enumerate(zip(tokens, scheme(tags), strict=True), start=1)
        lines += [*header, *(separator.join(COLUMNS[columns](index, *row)) for index, row in rows), *gap]
    path = tmp_path_factory.getbasetemp() / "twin.txt"
    path.write_bytes((bom + newline.join(lines if ends_blank else lines[: -len(gap)])).encode())
    assert read_conll(path) == SENTENCES


def test_tab_separated_tokens_may_hold_spaces(tmp_path):
    (tmp_path / "a.tsv").write_text("New York\tB-LOC\n10\u00a0000\tO\n")
    assert read_conll(tmp_path / "a.tsv") == [(["New York", "10\u00a0000"], ["B-LOC", "O"])]


def test_chunks_are_not_taken_for_entities(tmp_path):
    (tmp_path / "a.txt").write_text("It PRP B-NP O\nrains VBZ B-VP O\n")
    assert read_conll(tmp_path / "a.txt") == [(["It", "rains"], ["O", "O"])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a O\nb O\n\nc B_PER\n", "line 4: 'B_PER' is not an entity tag"),
        (b"a O\nb\nc O\n", "line 2: 'b' has 1 columns"),
        (b"a O\nb O O\nc O\n", "line 2: .* has 3 columns"),
        (b"a O\n# B_PER\nc O\n", "line 2: 'B_PER'"),
        (b"a O\nM\xfcller B-PER\n", "line 2: not UTF-8"),
        (b"just some prose\n", "line 1: no column"),
        (b"\n\n", "holds no sentences"),
    ],
)
def test_an_unreadable_line_gets_its_file_number_and_cause(tmp_path, content, message):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.txt,? {message}"):
        read_conll(tmp_path / "bad.txt")


@pytest.mark.parametrize(
    ("file", "counts"),
    [
        ("conll2003/train.txt", (3003, 43130, 5474)),
        ("conll2003/valid.txt", (631, 7048, 1151)),
        ("conll2003/test.txt", (618, 6841, 1120)),
        ("german/de_pud.iob2", (300, 6278, 247)),
    ],
)
def test_real_files_have_their_published_counts(data, file, counts):
    sentences = read_conll(data / file)
    tags = [tag for _, sentence in sentences for tag in sentence]
    assert (len(sentences), len(tags), sum(tag.startswith("B-") for tag in tags)) == counts
