"""Deciding which tokens go into the next pass."""

from collections import deque
from dataclasses import dataclass

from .blocks import BLOCK, BlockPool, blocks_for
from .sequence import Chunk, Sequence


@dataclass(frozen=True)
class Limits:
    sequences: int
    tokens: int  # in one pass
    blocks: int
    free_rows: int  # a pass of this many rows takes no longer than a pass of one
    share_prompts: bool


class Scheduler:
    """First come, first served. When memory runs out, the newest waits and is recomputed later.

    Prompts are never steered, so all share their blocks. A response's blocks are shared only on
    request, and only with those that are steered alike.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        room = self.limits.tokens
        while room and (len(chunks) < len(self.running) or self._admit()):
            sequence = self.running[len(chunks)]
            start = sequence.computed
            chunk = Chunk(sequence, start, sequence.tokens[start : start + room])
            if not self._reserve(sequence, chunk.end):
                self._preempt(self.running[-1])
                if len(chunks) == len(self.running):
                    break
                continue
            self._publish(sequence, chunk.end)
            chunks.append(chunk)
            room -= len(chunk.tokens)
        self._share_spare_rows(chunks)
        return chunks

    def remove(self, sequence: Sequence) -> None:
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.own_cache = [], None
        sequence.computed = sequence.published = 0

    def forget_cache(self) -> None:
        """As after an interrupted pass, which may have left published blocks unwritten."""
        while self.running:
            self._preempt(self.running[-1])
        self.pool = BlockPool(self.limits.blocks)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.limits.sequences:
            return False
        sequence = self.waiting[0]
        shared = self.pool.share(sequence.keys() if self.limits.share_prompts else [])
        # A spare block for each running sequence keeps a newcomer from being preempted at once.
        needed = blocks_for(len(sequence.tokens)) - len(shared) + len(self.running)
        if needed > self.pool.available:
            self.pool.release(shared)
            return False
        sequence.blocks, sequence.computed = shared, len(shared) * BLOCK
        self.running.append(self.waiting.popleft())
        return True

    def _publish(self, sequence: Sequence, end: int) -> None:
        """Before they are computed: in a pass, a layer stores all its keys before any attends."""
        if self.limits.share_prompts:
            for key in sequence.keys()[sequence.published : end // BLOCK]:
                self.pool.publish(key, sequence.blocks[sequence.published])
                sequence.published += 1

    def _reserve(self, sequence: Sequence, length: int) -> bool:
        missing = blocks_for(length) - len(sequence.blocks)
        if missing > self.pool.available:
            return False
        sequence.blocks += [self.pool.take() for _ in range(missing)]
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def _share_spare_rows(self, chunks: list[Chunk]) -> None:
        spare = self.limits.free_rows - sum(len(chunk.tokens) for chunk in chunks)
        for chunk in chunks:
            sequence = chunk.sequence
            count = min(spare // len(chunks), sequence.max_length - chunk.end - 1)
            if count > 0 and chunk.samples and self._reserve(sequence, chunk.end + count):
                chunk.spare = count
