"""The digit key that selects each class on the review page."""

import re
from collections.abc import Sequence

_ROMAN_NUMERALS = {"I": 1, "II": 2, "III": 3, "IV": 4, "V": 5, "VI": 6, "VII": 7, "VIII": 8, "IX": 9}
_NUMBER_PATTERN = re.compile(r"(?:^-)?\d+(?:[.,]\d+)?|(?<![A-Za-z])[IVX]+(?=[a-cA-C]?(?![A-Za-z]))")


def assign_digit_shortcuts(class_names: Sequence[str]) -> list[str]:
    """Return each class's digit key, or "" for a class that has none.

    Where the names are numbered ("0" to "4", "Grade 2", "III"), a digit only ever selects the class of that number.
    Otherwise the first nine classes get 1 to 9.
    """
    numbers = [_parse_numbers(name) for name in class_names]
    numbered_count = sum(map(bool, numbers))
    if 2 * numbered_count < len(class_names) and not any(name.strip().isdecimal() for name in class_names):
        return [str(position) if position <= 9 else "" for position in range(1, len(class_names) + 1)]

    shortcuts = []
    for class_numbers in numbers:
        is_unique = len(class_numbers) == 1 and numbers.count(class_numbers) == 1
        shortcuts.append(str(int(class_numbers[0])) if is_unique and class_numbers[0] in range(10) else "")
    if numbers and not numbers[0] and [0] not in numbers:
        shortcuts[0] = "0"  # as in "normal", "1", "2"
    return shortcuts


def _parse_numbers(class_name: str) -> list[float]:
    tokens = [token for token in _NUMBER_PATTERN.findall(class_name) if token in _ROMAN_NUMERALS or not token.isalpha()]
    return [_ROMAN_NUMERALS.get(token) or float(token.replace(",", ".")) for token in tokens]
