import pytest

from dualtrain.data.tables.numbers import doubtful_point, read_numbers


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        ("0,500 1,250 3", [0.5, 1.25, 3]),
        ("1,500 2,5", [1.5, 2.5]),
        ("1,500 2.5", [1500, 2.5]),
        ("1,500 2,000,000 7", [1500, 2e6, 7]),
        ("1.500 2.000.000 1.234,5", [1500, 2e6, 1234.5]),
        ("1'500 \u22123", [1500, -3]),
        ("1.500 2.25", [1.5, 2.25]),
        ("1,500 700", [None, 700]),
        ("1,500 2,5 2.5", [None, 2.5, 2.5]),
        ("1.2.3 1,23,4 " + "9" * 400, [None] * 3),
    ],
)
def test_a_columns_clear_cells_settle_the_others(texts, values):
    assert read_numbers(texts.split()) == values


@pytest.mark.parametrize(
    ("texts", "doubt"),
    [
        ("700 1.001", "1.001"),
        ("2,5 1.200", "1.200"),
        ("700 1.001 0.250", None),
        ("1700 1.001", None),
        ("1.001 2.002", None),
    ],
)
def test_a_point_that_may_separate_thousands(texts, doubt):
    assert doubtful_point(texts.split()) == doubt
