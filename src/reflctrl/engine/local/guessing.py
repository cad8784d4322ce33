"""Guessing the next tokens, to fill the rows that a small batch leaves idle.

A small batch waits on memory, so a few more rows are nearly free, and reasoning repeats itself.
A guess is kept only if it is the very token that gets sampled, so guesses change no output.
"""

import numpy as np

_LONGEST_MATCH = 6


def guess(tokens: list[int], count: int) -> list[int]:
    """What followed the latest of the longest earlier occurrences of the tokens' end."""
    history = np.array(tokens)
    ends = np.flatnonzero(history[:-1] == history[-1])
    for back in range(1, min(_LONGEST_MATCH, len(history))):
        longer = ends[(ends >= back) & (history[ends - back] == history[-1 - back])]
        if not len(longer):
            break
        ends = longer
    return tokens[ends[-1] + 1 :][:count] if len(ends) else []
