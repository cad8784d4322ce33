"""A turn's progress through its tags and steps, as a finite automaton over tokens.

The automaton is defined on characters, so a tag or a blank line is found however it is cut into
tokens. It is then tabulated for the whole vocabulary: following a turn costs one look-up a token,
on any device, and a position's state says all there is to know about it.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from .steps import AFTER_FULL_STOP, FULL_STOPS
from .tags import Tags


class Phase(Enum):
    UNDECIDED = auto()  # nothing yet but white space or part of the opening tag
    THINKING = auto()
    ANSWER = auto()


class State(NamedTuple):
    phase: Phase
    partial_tag: str = ""
    after_newline: bool = False
    delimiter: bool = False  # the latest token completed a blank line inside the thinking
    sentence_end: bool = False  # it is a delimiter, or ends as a sentence does


START = 0


def partial_tag(text: str, tag: str) -> str:
    """The longest end of `text` with which `tag` begins."""
    return next(tag[:n] for n in range(len(tag), -1, -1) if text.endswith(tag[:n]))


def _read(state: State, character: str, tags: Tags) -> State:
    text = state.partial_tag + character
    if state.phase is Phase.UNDECIDED:
        if text == tags.open:
            return State(Phase.THINKING)
        if tags.open.startswith(text):
            return State(Phase.UNDECIDED, text)
        return state if text.isspace() else State(Phase.ANSWER)
    if state.phase is Phase.ANSWER or text == tags.close:
        return State(Phase.ANSWER)
    newline = character == "\n"
    delimiter = state.delimiter or (newline and state.after_newline)
    trailing = state.sentence_end and (character.isspace() or character in AFTER_FULL_STOP)
    sentence_end = delimiter or character in FULL_STOPS or trailing
    return State(Phase.THINKING, partial_tag(text, tags.close), newline, delimiter, sentence_end)


def tabulate(tags: Tags, texts: Sequence[str]) -> tuple[list[State], np.ndarray]:
    """The states, and the index of the state that follows each `[state, token]`."""
    # Other characters differ only in being white space; "\t" and "\0" stand for them.
    alphabet = sorted({*tags.open, *tags.close, *FULL_STOPS, *AFTER_FULL_STOP, "\n", "\t", "\0"})
    states = [State(Phase.UNDECIDED)]
    by_character = []
    for state in states:  # grows as states are found
        following = [_read(state, character, tags) for character in alphabet]
        following.append(state._replace(delimiter=False, sentence_end=False))  # a new token begins
        states += [new for new in dict.fromkeys(following) if new not in states]
        by_character.append([states.index(new) for new in following])
    moves = np.array(by_character, np.int16).T

    characters = np.frombuffer("".join(texts).encode("utf-32-le"), "<U1")
    symbols = np.where(np.strings.isspace(characters), alphabet.index("\t"), alphabet.index("\0"))
    for index, character in enumerate(alphabet):
        symbols[characters == character] = index
    lengths = np.array([len(text) for text in texts])
    starts = lengths.cumsum() - lengths
    table = np.tile(moves[-1], (len(texts), 1))
    for position in range(lengths.max()):
        tokens = np.flatnonzero(lengths > position)
        table[tokens] = moves[symbols[starts[tokens] + position, None], table[tokens]]
    return states, table.T
