"""Sizes in bytes, to and from the way people write them."""

import math
import re
from fractions import Fraction
from numbers import Integral, Real

from outsize.errors import BudgetError

_UNITS = ("B", "KB", "MB", "GB", "TB", "PB", "EB")
_LARGEST_SIZE = 1000 ** len(_UNITS)
_LONGEST_TEXT = 64
_SIZE = re.compile(
    r"""
    (?P<number> [+-]? (?: [0-9]+ \.? [0-9]* | \. [0-9]+ ) (?: e [+-]? [0-9]{1,3} )? )
    \s*
    (?: (?P<prefix> [kmgtpe] ) (?P<binary> i )? )?
    (?: b | bytes? )?
    """,
    re.VERBOSE,
)


def parse_size(value: int | float | str, argument: str) -> int:
    """Return `value` in bytes. GB is 10^9 and GiB 2^30, in any case; a unit never means bits.

    `argument` is the name of the option that `value` was given for, for the error.
    """
    try:
        size = _parse_text(value) if isinstance(value, str) else _parse_number(value)
        if size < 0:
            raise ValueError("is negative")
        if size > _LARGEST_SIZE:
            raise ValueError("is too large")
    except ValueError as problem:
        raise BudgetError(
            f'{argument}={_quote(value)} {problem}. Write a size such as "500MB" or "1.5GiB", or a number of bytes.'
        ) from None
    return math.floor(size)


def format_size(nbytes: int, *, round_up: bool = False) -> str:
    """Return `nbytes` to three significant digits, such as "310MB" or "1.5GB".

    With `round_up`, the text parses to at least `nbytes`, so an error can offer it as a budget that will do.
    """
    if nbytes < 0:
        return "-" + format_size(-nbytes)
    step = 10 ** max(len(str(nbytes)) - 3, 0)
    rounded = (nbytes + (step - 1 if round_up else step // 2)) // step * step
    power = min((len(str(rounded)) - 1) // 3, len(_UNITS) - 1)
    return f"{rounded / 1000**power:g}{_UNITS[power]}"


def _parse_text(text: str) -> Fraction:
    if len(text) > _LONGEST_TEXT:
        raise ValueError("is too long to be a size")
    if re.search(r"[0-9],[0-9]", text):
        raise ValueError("is ambiguous: a comma may mark decimals or thousands")
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        raise ValueError("is not a size")
    number = Fraction(match["number"])
    if match["prefix"] is None:
        return _whole_bytes(number)
    base = 1024 if match["binary"] else 1000
    return number * base ** ("kmgtpe".index(match["prefix"]) + 1)


def _parse_number(value: object) -> Fraction:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError("is not a size")
    if isinstance(value, Integral):
        return Fraction(int(value))
    if not math.isfinite(value):
        raise ValueError("is not a size")
    return _whole_bytes(Fraction(float(value)))


def _whole_bytes(number: Fraction) -> Fraction:
    # 1.5 or 0.8 stands for gigabytes or for a share of the memory, and there is no telling which.
    if number > 0 and number.denominator != 1:
        raise ValueError("is not a whole number of bytes")
    return number


def _quote(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 3 * _LONGEST_TEXT:
        return f"<an integer of {value.bit_length()} bits>"  # Python refuses to print the longest integers.
    text = value if isinstance(value, str) else repr(value)
    if len(text) > _LONGEST_TEXT:
        text = text[:_LONGEST_TEXT] + "..."
    return f'"{text}"' if isinstance(value, str) else text
