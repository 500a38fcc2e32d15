"""The text of a report: its transport escapes, its sections, and the status that its first words state."""

import re
from collections.abc import Iterable

from hilum.labeler.readers.records import Status
from hilum.utils.errors import summarize_exception

# HL7 v2 escape sequences (chapter 2.7), and the markup of other exports. Each group is named for its meaning.
_ESCAPE = re.compile(
    r"""
    (?P<newline>
        \\E\\\.br\\E\\ | \\\\\.br\\\\                       # escaped twice
        | \\\.(?:br|ce|sp\ ?\+?\d*)\\ | \\X0D\\\\X0A\\ | \\X(?:0D0A|0D|0A)\\
        | \\r\\n | (?-i:\\n) | \\(?:par|line)\b             # C strings, RTF
        | <br\s*/?> | </(?:p|div|li)> | (?:&\#13;)?&\#10;   # HTML
        | _x000D_\n?                                        # Excel
    )
    | (?P<formatting>
        (?-i:\\(?:[HN]|[CM][0-9A-F]{4,6}|Z\w{1,20})\\) | \\\.(?:fi|nf|(?:in|ti|sk)\ ?[+-]?\d*)\\
        | </?(?:b|i|u|strong|em)> | <(?:p|div|li)> | &nbsp;
    )
    | (?-i:\\(?P<delimiter>[FSTRE])\\)
    | \\X(?P<hexadecimal>(?:[0-9A-F]{2})+)\\
    """,
    re.IGNORECASE | re.VERBOSE,
)
_DELIMITERS = {"F": "|", "S": "^", "T": "&", "R": "~", "E": "\\"}
# A tilde before a quantity means "approximately" ("measures ~5 mm"), or a range after a number ("3~4 cm").
_REPETITION_SEPARATOR = re.compile(r"(?<![\s(\d~])~|~(?! ?\.?\d)|~(?= ?\d+[.)](?!\d))|(?<=~)~")
_STATUS_HEADING = re.compile(
    r"""
    [\W_]{0,40}(?:(?:report|final|begin|start\ of)[\W_]{1,3})?
    (?: (?P<ADDENDUM> addend(?:um|a|ed) | amendment | amended | correction | supplementa(?:ry|l)\ report )
      | (?P<CORRECTED> corrected\ report )
      | (?P<PRELIMINARY> (?:preliminary | prelim | provisional | wet\ read)
          (?:\ (?:report|read|interpretation|findings))?
          (?=\ *(?:[^\w\ ]|$))  # a heading, unlike "Preliminary results were phoned to the ward"
          | (?-i:PRELIMINARY)
        )
    )\b
    """,
    re.IGNORECASE | re.VERBOSE,
)


def decode_escapes(text: str) -> str:
    """Replace HL7 v2 escapes and other encoded line breaks. Spaces keep the length, so that offsets stay valid."""
    if "~" in text and "\n" not in text:  # where lines end in newlines, a tilde is text
        text = _REPETITION_SEPARATOR.sub("\n", text)
    if "\\" in text or "<" in text or "&" in text or "_" in text:  # far cheaper than the regular expression
        text = _ESCAPE.sub(_replace_escape, text)
    return text


def describe_decoding_error(error: Exception) -> str:
    """Return the message for bytes that are invalid in the selected encoding."""
    return (
        f"cannot decode the text ({summarize_exception(error)}). "
        "Name its encoding with --encoding, such as cp1252 or utf-16"
    )


def detect_status(text: str) -> Status:
    """Return the status that a heading at the start of `text` states, such as "*** ADDENDUM ***"."""
    match = _STATUS_HEADING.match(text)
    return Status[match.lastgroup] if match and match.lastgroup else Status.UNSTATED


def join_sections(sections: Iterable[tuple[str, str]]) -> str:
    """Join (name, text) pairs, with each name as a heading. A section without text is omitted."""
    lines = []
    for name, text in sections:
        heading = name.upper().replace("_", " ").removesuffix(" TEXT")
        if text:
            lines.append(f"{heading}: {text}" if heading else text)
    return "\n".join(lines)


def append_addendum(text: str, addendum: str) -> str:
    """Append a later report under the heading that makes it override `text`."""
    heading = "" if addendum.startswith("ADDENDUM:") else "ADDENDUM:\n"
    return f"{text}\n\n{heading}{addendum}"


def _replace_escape(match: re.Match[str]) -> str:
    if match["hexadecimal"]:
        replacement = bytes.fromhex(match["hexadecimal"]).decode(errors="replace")
    elif match["delimiter"]:
        replacement = _DELIMITERS[match["delimiter"]]
    else:
        replacement = "\n" if match["newline"] else ""
    return replacement.rjust(len(match[0]))
