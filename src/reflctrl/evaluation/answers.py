"""Finding the final answer in a text."""

import re
from typing import NamedTuple

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped brace is part of the text
_LAYOUT = re.compile(r"\\[()\[\]]|\\q?quad|\\text|[\s${}]")
_MARKER = re.compile(r"answer\**(?: is\b|:|[ \t]*\n)[\s:]*", re.IGNORECASE)
_CLAUSE_END = re.compile(r"\.\s|\n|,? (?:because|since|as|which)\b")
_DISPLAYED = re.compile(r"(\\\[|\$\$)\s*([^\n]*?)\s*(\\\]|\$\$)")
_SIGN_OFF = re.compile(r"\W*(?:let me know|(?:i )?hope|feel free|if you|would you)", re.IGNORECASE)
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*")
_TAIL = 2000  # characters in which to look for an answer that has no box


class Answer(NamedTuple):
    text: str
    boxed: bool


def final_answer(text: str) -> Answer | None:
    """The last box. Without any, the concluding phrase, or what is bold in it."""
    if boxes := list(_BOX.finditer(text)):
        contents = _last_boxes(text, boxes)
        return Answer(contents, boxed=True) if contents else None
    text = _DISPLAYED.sub(r"\1\2\3", text.strip()[-_TAIL:])
    if markers := list(_MARKER.finditer(text)):
        rest = re.sub(r"^\*\*\s+", "", text[markers[-1].end() :])  # the end of a bold label
        phrase = _CLAUSE_END.split(rest, maxsplit=1)[0]
    else:
        *earlier, phrase = text.split("\n\n")
        if earlier and _SIGN_OFF.match(phrase):
            phrase = earlier[-1]
    bold = [span for span in _BOLD.findall(phrase) if not span.rstrip().endswith(":")]
    numbers = [span for span in bold if re.search(r"\d", span)]
    phrase = (numbers or bold or [phrase])[-1].strip("* \n")
    return Answer(phrase, boxed=False) if phrase else None


def gold_in(reference: object) -> str:
    """A reference answer itself, if it is given with its working as in GSM8K and MATH."""
    text = str(reference).strip()
    if "####" in text.rpartition("\n")[2]:
        return text.rpartition("####")[2].strip()
    return _last_boxes(text, list(_BOX.finditer(text))) or text


def _last_boxes(text: str, boxes: list[re.Match[str]]) -> str:
    """Boxes in a list, as for the roots of an equation, are one answer. An open box is none."""
    found: list[str] = []
    following = len(text)
    for box in reversed(boxes):
        end = _closing_brace(text, box.end(), following)
        if end is None or (found and not _joins(text[end + 1 : following])):
            break
        found.append(text[box.end() : end].strip())
        following = box.start()
    return ", ".join(dict.fromkeys(reversed(found)))


def _joins(between: str) -> bool:
    return _LAYOUT.sub("", between) in (",", "and", "or", ",and", ",or")


def _closing_brace(text: str, start: int, stop: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, stop):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None
