"""Guessing the separator of a table's cells."""

import pytest

from einsmith.frontends.delimited import guess_separator


@pytest.mark.parametrize(
    ("lines", "separator"),
    [
        (["1,2,3", "4,5,6"], ","),
        (["1,5;2,5", "3;4,25"], ";"),
        (["1,5\t2,5"], "\t"),
        (["1, 2, 3", "4, 5", "6"], ","),
        (['1,"a; b",2', '3,"c; d",4'], ","),
        (["Run 1; morning", "1|2", "3|4"], "|"),
        (["1.5 2", "3 4"], " "),
        (["1;" * 1_000_000], ";"),
        ([], " "),
    ],
)
def test_separator(lines, separator):
    assert guess_separator(lines) == separator
