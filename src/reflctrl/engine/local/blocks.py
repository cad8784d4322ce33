"""Who holds which block of the cache."""

import heapq
from collections import Counter
from hashlib import blake2b
from itertools import takewhile

BLOCK = 32  # tokens


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def block_key(origin: object, tokens: list[int]) -> bytes:
    """`origin` is all else that decides the block's contents, such as the key before it."""
    return blake2b(repr((origin, tokens)).encode(), digest_size=16).digest()


class BlockPool:
    """Hands out the lowest free block, so that storage need only reach as far as use has."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.extent = 0  # blocks that have ever been in use
        self._free: list[int] = []
        self._holders: Counter[int] = Counter()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: dict[int, None] = {}  # published blocks that nobody holds, oldest first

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
        """Offer a block to later requests."""
        if key not in self._by_key:
            self._by_key[key], self._keys[block] = block, key

    def share(self, keys: list[bytes]) -> list[int]:
        """Hold the longest published run of a sequence's blocks."""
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
