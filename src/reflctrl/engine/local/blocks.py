"""Who holds which block of the cache."""

import heapq
from collections import Counter
from hashlib import blake2b
from itertools import takewhile

import numpy as np

BLOCK = 32  # tokens


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def prefix_keys(tokens: list[int]) -> list[bytes]:
    """For each full block, a digest of all the tokens up to its end."""
    digest, keys = blake2b(digest_size=16), []
    for block in np.array(tokens[: len(tokens) // BLOCK * BLOCK]).reshape(-1, BLOCK):
        digest.update(block.tobytes())
        keys.append(digest.digest())
    return keys


class BlockPool:
    """Hands out the lowest free block, so that storage need only reach as far as use has."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.extent = 0  # blocks that have ever been in use
        self._free: list[int] = []
        self._holders: Counter[int] = Counter()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: dict[int, None] = {}  # prompt blocks that nobody holds, oldest first

    @property
    def available(self) -> int:
        return self.capacity - len(self._holders)

    def take(self) -> int:
        if self._free:
            block = heapq.heappop(self._free)
        elif self._idle:  # before growing, so that old prompts never cost memory
            block = next(iter(self._idle))
            del self._idle[block], self._by_key[self._keys.pop(block)]
        else:
            block, self.extent = self.extent, self.extent + 1
        self._holders[block] = 1
        return block

    def publish(self, key: bytes, block: int) -> None:
        """Offer a block of prompt to later requests."""
        if key not in self._by_key:
            self._by_key[key], self._keys[block] = block, key

    def share(self, keys: list[bytes]) -> list[int]:
        """Hold the longest published run of a prompt's blocks."""
        blocks = [self._by_key[key] for key in takewhile(self._by_key.__contains__, keys)]
        for block in blocks:
            self._idle.pop(block, None)
        self._holders.update(blocks)
        return blocks

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a prompt's start, which others share, goes last
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._keys:
                self._idle[block] = None
            else:
                heapq.heappush(self._free, block)
