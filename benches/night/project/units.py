"""Converts between units of length. A definition such as `3 foot + 2 inch` is a sum of other units."""

import os
import sys
from functools import cache

BASE = "tenth-of-mm"


def read_units() -> dict[str, dict[str, str]]:
    units = {}
    for directory, _, names in os.walk("units"):
        for name in names:
            with open(os.path.join(directory, name), encoding="utf-8") as file:
                units[name.removesuffix(".unit")] = dict(line.rstrip("\n").split(": ") for line in file)
    return units


UNITS = read_units()


@cache
def length(unit: str) -> int:
    """Returns the unit's length in the base unit."""
    if unit == BASE:
        return 1
    terms = (term.split() for term in UNITS[unit]["define"].split(" + "))
    return sum(int(count) * length(other) for count, other in terms)


def convert(amount: float, source: str, target: str) -> float:
    return amount * length(source) / length(target)


if __name__ == "__main__":
    print(convert(float(sys.argv[1]), sys.argv[2], sys.argv[3]))
