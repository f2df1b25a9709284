"""Sizes as people type and read them."""

import numpy as np
import pytest

from oakum.core.sizes import format_size, parse_size

MIB, GIB = 1 << 20, 1 << 30


@pytest.mark.parametrize(
    ("value", "size"),
    [
        (4096, 4096),
        (np.int64(4096), 4096),
        (4e9, 4_000_000_000),
        ("0", 0),
        ("512 B", 512),
        ("4k", 4096),
        ("4GiB", 4 * GIB),
        ("4 gb", 4 * GIB),
        (" 256 MB\n", 256 * MIB),
        ("1.5G", 3 * GIB // 2),
        ("2TiB", 2 << 40),
        ("80%", 8 * GIB),
        ("12.5 %", 10 * GIB // 8),
    ],
)
def test_units_are_binary_in_any_spelling(value, size):
    assert parse_size("limit", value, total=10 * GIB) == size


@pytest.mark.parametrize(
    "value",
    ["", "lots", "GiB", "-1GiB", "1,5G", "4 GiBs!", "101%", "nan", "9" * 30, -1, 1 << 70, 0.8, True, None],
)
def test_a_bad_size_is_refused_by_its_settings_name(value):
    with pytest.raises(ValueError, match="limit"):
        parse_size("limit", value, total=10 * GIB)


def test_a_percentage_needs_a_total():
    with pytest.raises(ValueError, match=r"page_size.*80%"):
        parse_size("page_size", "80%")


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1536, "1.5 KiB"), (GIB - 1, "1.0 GiB"), (80 * GIB, "80.0 GiB")],
)
def test_a_printed_size_can_be_typed_back(size, text):
    assert format_size(size) == text
    assert parse_size("size", text) == pytest.approx(size, rel=0.05)
