"""Telling that a thinking has come to repeat itself."""

import torch
from torch import Tensor

_PHRASE, _WINDOW, _INTERVAL = 8, 256, 64  # tokens
_REPEATED = 0.9  # of the window's phrases
_MULTIPLIER = 1_000_003


def is_checked(count: int) -> bool:
    """Whether to look for a loop after `count` generated tokens."""
    return count > _WINDOW and count % _INTERVAL == 0


def is_looping(tokens: Tensor) -> Tensor:
    """For each row, whether nearly all its latest phrases have come twice before.

    Once before is no sign: models copy out a draft of code, or the question. Counting phrases
    finds a loop of any period, and one whose rounds differ by a word.
    """
    phrases = tokens[..., : 1 - _PHRASE].long()
    for offset in range(1, _PHRASE):  # a hash, which may overflow
        phrases = phrases * _MULTIPLIER + tokens[..., offset : offset + phrases.shape[-1]]
    ordered, places = torch.sort(phrases, stable=True)
    third = ordered[..., 2:] == ordered[..., :-2]
    latest = places[..., 2:] >= phrases.shape[-1] - _WINDOW
    return (third & latest).sum(-1) >= _REPEATED * _WINDOW
