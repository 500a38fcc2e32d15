"""A form's checkboxes, rewritten as the statements that they make. Every character keeps its offset."""

import re

from hilum.utils.errors import Unreadable

_UNCHECKED = r"\[[ _]?\]|\( \)|\u2610"
_CHECKED = r"\[ ?[xX\u2713\u2714] ?\]|\([xX]\)|[\u2611\u2612]"
_ANY_CHECKBOX = f"(?:{_UNCHECKED}|{_CHECKED})"
_OPTION = r"(?i:yes|no|present|absent)\b"
_CHECKBOX = re.compile(f"({_ANY_CHECKBOX})")
_WORD_CHARACTER = re.compile(r"\w")
# In prose, brackets are a template's unfilled fields or a redacted name.
_PROSE = re.compile(rf"[a-z\]]\.\s++\S|^\s*+(?!{_ANY_CHECKBOX}).*\.\s*+$")
_UNCHECKED_ITEM = re.compile(r"\s*+\[ \][^.:]*+$|[^.:\[]*+\[ \]\s*+$|.*\u2610")
_BREAK_BEFORE_OPTION = re.compile(
    rf"\r?\n(?=[ \t]*+{_ANY_CHECKBOX}[ \t]*+{_OPTION}[ \t\r]*+(?:{_ANY_CHECKBOX}|$))", re.MULTILINE
)
_WRAPPED_ITEM = re.compile(rf"^([ \t]*+{_ANY_CHECKBOX}[^\r\n]*+)(\r?\n)(?=[ \t]++[a-z])", re.MULTILINE)


def rewrite_checkboxes(text: str) -> str:
    """Replace each unchecked item by spaces, and each checked box by a bullet.

    Raises:
        Unreadable: If a checkbox could belong to the item on either side.
    """
    if not _is_form(text):
        return text
    text = _BREAK_BEFORE_OPTION.sub(lambda match: " " * len(match[0]), text)
    text = _WRAPPED_ITEM.sub(lambda match: match[1] + " " * len(match[2]), text)
    return "\n".join(_rewrite_line(line) if _has_checkboxes(line) else line for line in text.split("\n"))


def _is_form(text: str) -> bool:
    lines = [line for line in text.split("\n") if _has_checkboxes(line)]
    joined_lines = "\n".join(lines)
    if re.search(_UNCHECKED, joined_lines) and re.search(_CHECKED, joined_lines):
        return True
    return len(list(filter(_UNCHECKED_ITEM.match, lines))) >= 2


def _has_checkboxes(line: str) -> bool:
    return bool(_CHECKBOX.search(line)) and not _PROSE.search(line)


def _rewrite_line(line: str) -> str:
    prefix, *segments = _CHECKBOX.split(line)
    checkboxes, texts = segments[::2], segments[1::2]  # each text follows its checkbox
    is_field = prefix.rstrip().endswith(":")
    if _WORD_CHARACTER.search(texts[-1]):  # each checkbox precedes its item
        if _WORD_CHARACTER.search(prefix) and not is_field and not re.match(rf"\s*{_OPTION}", texts[0]):
            raise Unreadable("it is ambiguous which item each checkbox belongs to")
        field_name = prefix
        items = [checkbox + text for checkbox, text in zip(checkboxes, texts, strict=True)]
    elif is_field and len(checkboxes) == 1 and re.match(_UNCHECKED, checkboxes[0]):
        return prefix + ".".ljust(len(checkboxes[0])) + texts[0]  # an empty field, whose name may be a heading
    else:  # each checkbox follows its item
        first_option = re.search(rf"\s{_OPTION}\s*+$", prefix)
        name_length = first_option.start() if first_option else prefix.rstrip(": \t").rfind(":") + 1
        field_name = prefix[:name_length]
        item_texts = [prefix[name_length:], *texts[:-1]]
        items = [text.replace(":", " ") + checkbox for text, checkbox in zip(item_texts, checkboxes, strict=True)]
    value = "".join(map(_rewrite_item, items))
    if _WORD_CHARACTER.search(field_name):
        value = re.sub(r"^(\s*)\*", r"\1 ", value)
        if ":" not in field_name:
            value = ":" + value[1:]
    return field_name + value + line[len(field_name) + len(value) :]


def _rewrite_item(item: str) -> str:
    if re.search(_UNCHECKED, item):
        return " " * len(item)
    return _CHECKBOX.sub(lambda match: "*".ljust(len(match[0])), item)
