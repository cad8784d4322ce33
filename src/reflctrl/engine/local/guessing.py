"""Guessing the next tokens, to fill the rows that a small batch leaves idle.

A small batch waits on memory, so a few more rows are nearly free. A guess is kept only if it is
the very token that gets sampled, so guesses change no output.
"""

from collections.abc import Callable

import numpy as np

from ..protocol import Update
from .sequence import Chunk, Sequence

_LONGEST_MATCH = 6
_ROUGH_ROWS = 3  # the rows that are free in a pass over the rough weights


def look_up(tokens: list[int], count: int) -> list[int]:
    """What followed the latest of the longest earlier occurrences of the tokens' end."""
    if count <= 0:
        return []
    history = np.array(tokens)
    ends = np.flatnonzero(history[:-1] == history[-1])
    for back in range(1, min(_LONGEST_MATCH, len(history))):
        longer = ends[(ends >= back) & (history[ends - back] == history[-1 - back])]
        if not len(longer):
            break
        ends = longer
    return tokens[ends[-1] + 1 :][:count] if len(ends) else []


def draft(
    chunks: list[Chunk], advance: Callable[[list[Chunk]], list[tuple[Sequence, Update]]]
) -> list[list[int]]:
    """Generate ahead with a cheaper `advance`. It gets the same draws, so it mostly agrees."""
    scouts = unfinished = [chunk.sequence.scout(chunk.spare) for chunk in chunks]
    while unfinished:
        ahead = [
            Chunk(scout, scout.computed, scout.tokens[scout.computed :]) for scout in unfinished
        ]
        for chunk in ahead:
            room = min(_ROUGH_ROWS // len(ahead), chunk.sequence.max_length - chunk.end) - 1
            chunk.add_guesses(look_up(chunk.sequence.tokens, room))
        unfinished = [scout for scout, update in advance(ahead) if not update.finish_reason]
    return [scout.tokens[chunk.end :] for scout, chunk in zip(scouts, chunks, strict=True)]
