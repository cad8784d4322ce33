"""Steps and sentences of thinking, and which of them are reflections."""

import re
from collections.abc import Iterable

from ..errors import ReflctrlError

BLANK_LINE = "\n\n"
DEFAULT_KEYWORDS = ("wait", "let me think", "let me check", "double-check", "alternatively")
# These mark a reflection only at the start of a sentence.
OPENING_KEYWORDS = (
    *("wait", "hmm", "alternatively", "check", "verify", "make sure", "confirm", "recheck"),
    *("hold on", "another way", "maybe", "perhaps", "but"),
)
# No "!", which in reasoning is mostly a factorial.
FULL_STOPS, AFTER_FULL_STOP = ".?\u3002\uff1f", ")\"'\u201d*$"

# Scripts written without spaces (Thai, kana, Chinese) have no word boundaries to require.
_LETTER = r"[^\W_\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"


def split_steps(thinking: str) -> list[str]:
    return [step for part in thinking.split(BLANK_LINE) if (step := part.strip())]


def continues_sentence(following: str) -> bool:
    """Whether the text after a full stop shows that it ended nothing, as in 3.5 or a.sort()."""
    return following[:1].isascii() and not following[:1].isspace()


class Keywords:
    """Labels a step as a reflection when it holds a keyword as whole words, in any case."""

    def __init__(self, words: Iterable[str] = DEFAULT_KEYWORDS) -> None:
        self.words = tuple(word.strip() for word in ([words] if isinstance(words, str) else words))
        if not self.words or not all(self.words):
            raise ReflctrlError("reflection keywords must be one or more words, none of them empty")
        folded = map(str.casefold, self.words)
        self._patterns = [(word, re.compile(_whole_words(word))) for word in folded]

    def is_reflection(self, step: str) -> bool:
        step = step.casefold()
        # `in` is ten times as fast as a pattern, and settles most steps.
        return any(word in step and pattern.search(step) for word, pattern in self._patterns)


def _whole_words(keyword: str) -> str:
    before = f"(?<!{_LETTER})" if re.match(_LETTER, keyword[0]) else ""
    after = f"(?!{_LETTER})" if re.match(_LETTER, keyword[-1]) else ""
    return before + re.escape(keyword) + after
