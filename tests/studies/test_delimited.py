import io
import itertools

import numpy as np
import pandas as pd
import pytest

from tts_jax.studies import delimited
from tts_jax.studies.matrices import Purpose, read_matrix
from tts_jax.studies.mistakes import StudyError

MATRIX = np.array([[0.5, -1250.25, 3], [12000, 0.001, -2.5]])
CLEAN = "0.5,-1250.25,3\n12000,0.001,-2.5\n"
GERMAN = "0,5;-1250,25;3\n12000;0,001;-2,5\n"
FRAME = pd.DataFrame(MATRIX, columns=["a", "b c", "größe"])


@pytest.fixture
def read(tmp_path):
    def read(content, argument="features", **options):
        path = tmp_path / "m.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_matrix(Purpose(argument, built_in=True), path, **options)

    return read


def savetxt(matrix, **options):
    np.savetxt(file := io.StringIO(), matrix, **options)
    return file.getvalue()


SAME = {
    "clean": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "starts at B2": ",,,\n,0.5,-1250.25,3\n,12000,0.001,-2.5\n",
    "spaces": CLEAN.replace(",", " , "),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "decimal commas and spaces": GERMAN.replace(";", " "),
    "decimal commas in quotes": '"0,5","-1250,25",3\n12000,"0,001","-2,5"\n',
    "thousands": '0.5,"-1,250.25",3\n"12,000",0.001,-2.5\n',
    "german thousands": "0,5;-1.250,25;3\n12.000;0,001;-2,5\n",
    "french thousands": "0,5;−1\u202f250,25;3\n12\u202f000;0,001;−2,5\n",
    "swiss thousands": "0.5;-1'250.25;3\n12'000;0.001;-2.5\n",
    "sep line": "sep=|\n" + CLEAN.replace(",", "|"),
    "title": "Run 7,,\n\na,b,c\n" + CLEAN,
    "header in a code page": FRAME.to_csv(index=False).encode("cp1252"),
    "pandas": FRAME.to_csv(),
    "pandas, filtered": FRAME.set_axis([7, 3]).to_csv(),
    "pandas, unnamed": pd.DataFrame(MATRIX).to_csv(),
    "pandas, saved twice": FRAME.rename_axis("Unnamed: 0").to_csv(),
    "pandas, german": FRAME.to_csv(sep=";", decimal=","),
    "pandas, labelled": FRAME.set_axis(["up", "down"]).rename_axis("state").to_csv(quoting=1),
    "savetxt": savetxt(MATRIX),
    "savetxt with comments": savetxt(MATRIX, delimiter=",", header="a,b,c", footer="2 rows"),
    "save -ascii": "   5.0e-01  -1.25025e+03   3.0e+00\n   1.2e+04   1.0e-03  -2.5e+00\n",
}


@pytest.mark.parametrize("name", SAME)
def test_a_saved_table_equals_the_clean_one(read, name):
    np.testing.assert_array_equal(read(SAME[name]), MATRIX, strict=True)


@pytest.mark.parametrize(
    ("text", "cause", "choices"),
    [
        ("1,5\n2,5\n", "two ways", {"decimal": {",": [1.5, 2.5], ".": [[1, 5], [2, 5]]}}),
        ("1,5\n2\n", "decimal comma", {"decimal": {",": [1.5, 2]}}),
        ("0,05\n1,25\n", "decimal comma", {"decimal": {",": [0.05, 1.25]}}),
        ("1.234;2\n", "thousands", {"decimal": {",": [1234, 2], ".": [1.234, 2]}}),
        ('"1,234",2\n', "thousands", {"decimal": {",": [1.234, 2], ".": [1234, 2]}}),
        (
            "1 234\n5 678\n",
            "two ways",
            {"delimiter": {";": [1234, 5678], " ": [[1, 234], [5, 678]]}},
        ),
        ("0,1\n2.5,3\n", "header", {"header": {True: [2.5, 3], False: [[0, 1], [2.5, 3]]}}),
        ("0\n1.5\n2.5\n", "header", {"header": {True: [1.5, 2.5], False: [0, 1.5, 2.5]}}),
        ("1,2,3\n.5,4,4\n", "header", {"header": {True: [0.5, 4, 4]}}),
        ("10,20,30\n.5,4,4\n", "header", {"header": {True: [0.5, 4, 4]}}),
        ("2019;2024\n5;7\n6;8\n", "header", {"header": {True: [[5, 7], [6, 8]]}}),
        ("id,2020\na,.5\nb,7\n", "header", {"header": {True: [0.5, 7]}}),
        ("0,.5\n1,7\n2,8\n", "index", {"index": {True: [0.5, 7, 8]}}),
        ("n,x\n1,.5\n2,7\n", "index", {"index": {True: [0.5, 7], False: [[1, 0.5], [2, 7]]}}),
    ],
)
def test_an_ambiguous_table_is_refused_until_an_option_settles_it(read, text, cause, choices):
    with pytest.raises(StudyError, match=cause):
        read(text)
    for option, answers in choices.items():
        for value, expected in answers.items():
            assert read(text, **{option: value}).tolist() == expected


@pytest.mark.parametrize(
    ("text", "argument", "expected"),
    [
        ("y\n1,5\n2\n", "y", [1.5, 2]),
        ("y\r\r\n1.5\r\r\n2\r\r\n3\r\r\n", "y", [1.5, 2, 3]),
        ("x,y\n1,5\n3,5\n", "X", [[1, 5], [3, 5]]),
        ("0,1\n-1,0\n", "A", [[0, 1], [-1, 0]]),
        ("0,1\n2.5,1\n-1,0\n", "A", "header"),
        ("1,2,3\n4,5,6\n", "X", [[1, 2, 3], [4, 5, 6]]),
        ("0.5,-inf\n", "rewards", [0.5, -np.inf]),
        ("2.5\n", "discount", 2.5),
        ("1,5\n", "b", [1, 5]),
        ("0,1,2\n", "b", [0, 1, 2]),
        ("1,5\n2,5\n", "b", [1.5, 2.5]),
        ("0,05\n2\n", "y", [0.05, 2]),
        ("0\n1.5\n", "b", [0, 1.5]),
        ("0,5\n1,7\n", "y", "two ways"),
        ("1,234\n5,678\n", "y", "two ways"),
        ("0,1\n1,0\n1,0\n", "target", [[0, 1], [1, 0], [1, 0]]),
        ("0\n1\n0\n", "target", [0, 1, 0]),
        ("0,1,2\n3,4,5\n", "B", [[0, 1, 2], [3, 4, 5]]),
    ],
)
def test_a_header_or_the_argument_can_settle_it(read, text, argument, expected):
    if isinstance(expected, str):
        with pytest.raises(StudyError, match=expected):
            read(text, argument)
    else:
        assert read(text, argument).tolist() == expected


def test_flags_and_actions_keep_their_meaning(read):
    assert read("done\nFALSE\nTRUE\n", "terminal").dtype == bool
    assert read("1\n0\n1\n", "target").dtype == int
    assert read("0.5\n0.5\n", "target").dtype == float


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1.5,,2\n1,2,3\n", "line 1, column 2: the value is missing"),
        ("1.5,2,\n1,2,3\n", "line 1 has 2 of the 3 cells"),
        (",7,2.5\n1,2,3\n", "line 1, column 1: the value is missing"),
        ("NaN,1,2\n1,2,3\n", "line 1, column 1: the value is missing"),
        ("#N/A\n1.5\n", "line 1, column 1: the value is missing"),
        (pd.Series([1.5, np.nan, 2], name="y").to_csv(index=False), "line 3.*missing"),
        ("1.5\n2\n\n3\n", "line 3 is blank"),
        ("1.5x,2,3\n1,2,3\n", "'1.5x' is not a number"),
        ("a,b\nred,1\nred,2\n", "'red' is not a number"),
        ("50%,1\n", "'50%' is not a number"),
        ("1_0,1\n", "'1_0' is not a number"),
        ("0,05,1,25\n", "decimal comma"),
        ("a,b\n1,5,2,5\n", "decimal commas"),
        ("1,5;2.5\n", "decimal mark"),
        ("k,a,b\nup,1,2\nTotal,1,2\n", "total"),
        ('"1.5,2\n', "line"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        ("a;b\n1\xa0234;2\n".encode("cp1252"), "not UTF-8"),
        ("", "no numbers"),
        ("a,b\n", "no numbers"),
    ],
)
def test_a_faulty_table_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(StudyError, match=cause):
        read(content)


def test_columns_are_chosen_by_name_or_position(read):
    text = "day,x,y,note\n2026-01-01,1.5,2,fine\n2026-01-02,3,4,\n"
    assert read(text, columns=["y", "x"]).tolist() == [[2, 1.5], [4, 3]]
    assert read(text, columns=2).tolist() == [2, 4]
    with pytest.raises(StudyError, match="did you mean 'note'"):
        read(text, columns="notes")


def test_random_tables_are_read_rightly_or_refused(read):
    """Small tables of short numbers, which are the ones that can be mistaken."""
    rng, accepted = np.random.default_rng(0), []
    forms = itertools.product(",;\t ", ".,", [False, True], [False, True], [False, True])
    for (sep, decimal, header, index, named), _ in itertools.product(forms, range(8)):
        matrix = rng.integers(-300, 3000, rng.integers([3, 1], [5, 4])) / rng.choice([1, 10, 1000])
        frame = pd.DataFrame(matrix, columns=list("abc")[: matrix.shape[1]] if named else None)
        text = frame.to_csv(sep=sep, decimal=decimal, header=header, index=index, float_format="%g")
        try:
            found = read(text)
        except StudyError:
            accepted.append(False)
        else:
            assert found.tolist() == matrix.squeeze().tolist(), text
            accepted.append(True)
    assert np.mean(accepted) > 0.5


def test_a_large_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "m.csv").open("wb") as file:
        file.truncate(delimited.MAX_BYTES + 2**20)
    with pytest.raises(StudyError, match=r"65 MiB.*limit is 64.*npy"):
        read_matrix(Purpose("X"), path)
