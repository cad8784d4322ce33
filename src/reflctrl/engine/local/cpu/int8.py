"""Matrix products in int8.

Weights and activations are quantised alike, in groups of 256 inputs with a scale each. A group
is first rotated by a Hadamard matrix, which leaves dot products unchanged and spreads outliers.

Processors that have no int8 dot product sum byte products in 16-bit lanes, which doubles their
rate. For them, the scales are chosen so that those sums are exact:

- The instruction multiplies two unsigned bytes (weight + 128) by two signed ones and saturates
  their sum. Two neighbours' magnitudes add up to at most 128, and 255 * 128 < 2**15.
- A lane then gathers 16 products with wrap-around, starting from -128 times the sum of its
  activations. Each side's 16 values have a norm of at most 181, and 181 * 181 < 2**15.

Where adders would idle beside the dot product, Winograd's identity trades half the products for
additions. For two words a and b, x_a.w_a + x_b.w_b = (x_a + w_b).(x_b + w_a) - x_a.x_b - w_a.w_b,
and the last two terms are known when each side is quantised. The sums must fit a byte, so there
the values have 7 bits.
"""

import random
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic

from . import simd
from .pages import allocate
from .simd import F32, I8, I16, I32, I64, LANES, Emitter, Value, Vector, address

# A tile's shape. Winograd's sums load twice as much for each product, so theirs is square.
_VECTORS, _TILE_ROWS = (4, 4) if simd.SPARE_ADDERS else (2, simd.TILE_ROWS)
PANEL = _VECTORS * LANES
GROUP = 256
WORDS = GROUP // 4  # a word is 4 neighbouring inputs, of which each 16-bit lane takes 2
_RUN = 8  # words between two widenings of the 16-bit sums
_LANE_STRIDES = (1, 4, 8, 16)  # the index bits in which the 16 values of a lane differ
_MAX_PAIR, _MAX_NORM = 126.5, 178.5  # the limits above, less what rounding can add
_PLUS_128 = 0x80808080  # flips each byte of a word from signed to unsigned
_ROUGH_STEP = 0.335  # in standard deviations: the best spacing of 16 levels for a Gaussian

# A quantised group, in words: the values, the sums' starting values, and the scale.
_STARTS, _SCALE, _RECORD = WORDS, WORDS + WORDS // _RUN, 80
_AS_INPUT, _AS_WEIGHT = _STARTS + 1, _STARTS + 2  # the starts of Winograd's sums

Cell = tuple[int, int]  # a row of a tile, and a vector of its panel

# Fixed sign flips keep a constant input from rotating into a single spike.
_SIGNS = random.Random(0).choices([-1.0, 1.0], k=GROUP)


@intrinsic
def _quantise(_: Any, stored: Any, source: Any, record: Any) -> Any:
    """Turn the group of floats at address `source` into the record at address `record`."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        emit = Emitter(builder)
        source, record = arguments[1:]
        floats = Vector(F32, GROUP)

        def partner(vector: Value, stride: int) -> Value:
            return emit.pick((i ^ stride for i in range(GROUP)), vector)

        def largest(vector: Value) -> Value:
            return emit.reduce(vector, emit.larger)

        x = emit.fmul(emit.widen(source, stored.dtype, GROUP), floats(_SIGNS))
        for stride in (1 << bit for bit in range(8)):
            signs = floats([-1.0 if i & stride else 1.0 for i in range(GROUP)])
            x = emit.math("fmuladd", x, signs, partner(x, stride))

        one = Vector(F32, 1)
        if simd.INT8_DOT:
            step = emit.fdiv(
                largest(emit.math("fabs", x)), one([63.49 if simd.SPARE_ADDERS else 127.49])
            )
        else:
            pair = largest(emit.reduce(emit.math("fabs", x), emit.fadd, [1]))
            squares = emit.reduce(emit.fmul(x, x), emit.fadd, _LANE_STRIDES)
            norm = emit.math("sqrt", largest(squares))
            step = emit.larger(emit.fdiv(pair, one([_MAX_PAIR])), emit.fdiv(norm, one([_MAX_NORM])))
        step = emit.larger(one([1e-30]), step)  # in this order a NaN stays a NaN
        x = emit.math("rint", emit.fmul(x, emit.pick([0] * GROUP, emit.fdiv(one([1.0]), step))))

        whole = emit.fptosi(x, Vector(I32, GROUP))
        sums = emit.reduce(whole, emit.add, None if simd.INT8_DOT else _LANE_STRIDES)
        starts = emit.mul(sums, sums.type(-128))
        if not simd.INT8_DOT:
            starts = emit.trunc(starts, Vector(I16, sums.type.count))
        emit.write(record, emit.trunc(whole, Vector(I8, GROUP)))
        emit.write(emit.offset(record, _STARTS, 4), starts)
        if simd.SPARE_ADDERS:
            a, b = (emit.pick((i for i in range(GROUP) if i & 4 == n), whole) for n in (0, 4))
            # w_b is stored plus 128, which multiplies x_b + w_a.
            for word, (own, other) in {_AS_INPUT: (b, a), _AS_WEIGHT: (a, b)}.items():
                excess = emit.reduce(emit.mul(own, emit.add(other, other.type(128))), emit.add)
                emit.write(emit.offset(record, word, 4), emit.sub(excess.type(0), excess))
        emit.write(emit.offset(record, _SCALE, 4), emit.fmul(step, one([GROUP**-0.5])))

    return types.void(stored, types.int64, types.int64), generate


def _add_pairs(emit: Emitter, total: Value, unsigned: Value, signed: Value) -> Value:
    """Add two products of bytes to each 16-bit lane."""
    if "+avx2" in simd.FEATURES:
        name = "x86.avx512.pmaddubs.w.512" if LANES == 16 else "x86.avx2.pmadd.ub.sw"
        return emit.add(total, emit.llvm(name, total.type, unsigned, signed))
    wide = Vector(I16, 4 * LANES)
    products = emit.mul(emit.zext(unsigned, wide), emit.sext(signed, wide))
    return emit.add(total, emit.reduce(products, emit.add, [1]))


def _add_dots(emit: Emitter, total: Value, unsigned: Value, signed: Value) -> Value:
    """Add four products of bytes to each 32-bit lane."""
    # Later LLVMs declare the operands as bytes, and upgrade this form when they parse it.
    words = (emit.bitcast(side, total.type) for side in (unsigned, signed))
    return emit.llvm("x86.avx512.vpdpbusd.512", total.type, total, *words)


@intrinsic
def _add_tile(
    _: Any, stored: Any, rows: Any, x: Any, w: Any, out: Any, ahead: Any, pace: Any
) -> Any:
    """Add one group's products to a tile. All matrices are addresses; `pace` moves `ahead`."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        emit = Emitter(builder)
        rows, x, w, out, ahead, pace = arguments[1:]
        folds = 2 if stored.dtype == types.uint32 else 1  # words of weights in a stored word
        bytes_, shorts, ints = Vector(I8, 4 * LANES), Vector(I16, 2 * LANES), Vector(I32, LANES)
        floats = Vector(F32, LANES)

        def activation(row: int, word: Value | int, kind: ir.Type) -> Value:
            source = emit.offset(emit.offset(x, row, _RECORD * 4), word, 4)
            return emit.bitcast(emit.splat(emit.read(source, I32)), kind)

        def weight(word: Value | int, part: int, kind: ir.Type) -> Value:
            return emit.read(emit.offset(emit.offset(w, word, PANEL * 4), part, LANES * 4), kind)

        def weight_bytes(word: Value, part: int, fold: int) -> Value:
            if folds == 1:
                return weight(word, part, bytes_)
            nibbles = emit.shl(weight(word, part, ints), ints(4 * fold))
            centred = emit.or_(emit.and_(nibbles, ints(0xF0F0F0F0)), ints(0x08080808))
            return emit.bitcast(centred, bytes_)

        def fetch(word: Value) -> None:
            for line in range(PANEL * 4 // 64):
                emit.prefetch(emit.offset(emit.offset(ahead, word, pace), line, 64))

        def add_words(sums: dict[Cell, Value], first: Value, count: int, add: Any) -> None:
            """Fold the products of `count` words into each cell with `add`."""
            with emit.repeat(count // folds) as within:
                word = emit.add(first, within.index)
                fetch(word)
                for fold in range(folds):
                    weights = [weight_bytes(word, part, fold) for part in range(_VECTORS)]
                    for (row, part), total in sums.items():
                        inputs = activation(row, emit.offset(I64(fold), word, folds), bytes_)
                        emit.store(add(emit, emit.load(total), weights[part], inputs), total)

        def dot_sums(cells: list[Cell]) -> dict[Cell, Value]:
            wide = {cell: emit.variable(activation(cell[0], _STARTS, ints)) for cell in cells}
            add_words(wide, I64(0), WORDS, _add_dots)
            return wide

        def winograd_sums(cells: list[Cell]) -> dict[Cell, Value]:
            wide = {}
            for row, part in cells:
                start = emit.add(activation(row, _AS_INPUT, ints), weight(WORDS + 1, part, ints))
                wide[row, part] = emit.variable(start)
            with emit.repeat(WORDS // 2) as pair:
                a, b = (emit.offset(I64(n), pair.index, 2) for n in range(2))
                fetch(a)
                fetch(b)
                weights = [
                    (weight(a, part, bytes_), weight(b, part, bytes_)) for part in range(_VECTORS)
                ]
                for (row, part), total in wide.items():
                    unsigned = emit.add(activation(row, a, bytes_), weights[part][1])
                    signed = emit.add(activation(row, b, bytes_), weights[part][0])
                    emit.store(_add_dots(emit, emit.load(total), unsigned, signed), total)
            return wide

        def staged_sums(cells: list[Cell]) -> dict[Cell, Value]:
            wide = {cell: emit.variable(ints(None)) for cell in cells}
            with emit.repeat(WORDS // _RUN) as run:
                start = emit.offset(run.index, _STARTS)
                narrow = {cell: emit.variable(activation(cell[0], start, shorts)) for cell in cells}
                add_words(narrow, emit.mul(run.index, I64(_RUN // folds)), _RUN, _add_pairs)
                for cell, total in wide.items():
                    sums = emit.sext(emit.load(narrow[cell]), Vector(I32, 2 * LANES))
                    emit.store(emit.add(emit.load(total), emit.reduce(sums, emit.add, [1])), total)
            return wide

        sums_of = dot_sums if simd.INT8_DOT else staged_sums
        if simd.SPARE_ADDERS and folds == 1:
            sums_of = winograd_sums

        def tile(height: int) -> None:
            cells = [(row, part) for row in range(height) for part in range(_VECTORS)]
            for (row, part), total in sums_of(cells).items():
                target = emit.offset(emit.offset(out, row, PANEL * 4), part, LANES * 4)
                scale = emit.fmul(
                    activation(row, _SCALE, floats), weight(WORDS // folds, part, floats)
                )
                total = emit.sitofp(emit.load(total), floats)
                emit.write(target, emit.math("fmuladd", total, scale, emit.read(target, floats)))

        emit.unrolled(rows, _TILE_ROWS, tile)

    return types.void(stored, *[types.int64] * 6), generate


def packed(weights: torch.Tensor, rough: bool) -> np.ndarray:
    """`[outputs, inputs]` in whole panels and groups, as `multiply` takes them."""
    words = WORDS // 2 + 1 if rough else WORDS + 1 + simd.SPARE_ADDERS
    shape = len(weights) // PANEL, weights.shape[1] // GROUP, words, PANEL
    panels = allocate(*shape, dtype=torch.uint32 if rough else torch.int32).numpy()
    (_pack_rough if rough else _pack)(simd.bits(weights), panels)
    return panels


@njit(parallel=True, cache=True, nogil=True)
def _pack(weights: np.ndarray, panels: np.ndarray) -> None:
    """Quantise `[outputs, inputs]` into int32 `[panels, groups, words, PANEL]`, values first."""
    for panel in prange(len(panels)):
        record = np.empty(_RECORD, np.int32)
        for column in range(PANEL):
            row = weights[panel * PANEL + column]
            for group in range(panels.shape[1]):
                _quantise(weights, address(row) + group * GROUP * weights.itemsize, address(record))
                for word in range(WORDS):
                    signed = simd.SPARE_ADDERS and word % 2 == 0
                    panels[panel, group, word, column] = record[word] ^ (0 if signed else _PLUS_128)
                panels[panel, group, WORDS, column] = record[_SCALE]
                if simd.SPARE_ADDERS:
                    panels[panel, group, WORDS + 1, column] = record[_AS_WEIGHT]


@njit(parallel=True, cache=True, nogil=True, fastmath=True)
def _pack_rough(weights: np.ndarray, panels: np.ndarray) -> None:
    """As `_pack`, at 4 bits a weight, into uint32 `[panels, groups, WORDS // 2 + 1, PANEL]`.

    The values are stretched to fill their range, which gives up the bound on the sums. That does
    no harm, because these weights only make guesses.
    """
    for panel in prange(len(panels)):
        record, nibbles = np.empty(_RECORD, np.int32), np.empty(GROUP, np.uint8)
        values, scale, words = (
            record.view(np.int8),
            record.view(np.float32),
            nibbles.view(np.uint32),
        )
        for column in range(PANEL):
            row = weights[panel * PANEL + column]
            for group in range(panels.shape[1]):
                _quantise(weights, address(row) + group * GROUP * weights.itemsize, address(record))
                squares = np.float32(1)
                for i in range(GROUP):
                    squares += np.float32(values[i]) ** 2
                per_step = np.float32(1 / (_ROUGH_STEP * np.sqrt(squares / GROUP)))
                for i in range(GROUP):
                    level = np.int32(np.float32(values[i]) * per_step + np.float32(8))
                    nibbles[i] = min(max(level, np.int32(0)), np.int32(15))
                for word in range(WORDS // 2):
                    panels[panel, group, word, column] = words[2 * word] << 4 | words[2 * word + 1]
                scale[_SCALE] /= 16 * per_step
                panels[panel, group, WORDS // 2, column] = record[_SCALE]


@njit(parallel=True, cache=True, nogil=True)
def multiply(x: np.ndarray, panels: np.ndarray) -> np.ndarray:
    """`x @ weights.T`, for float32 `x` and weights from `packed`."""
    rows, groups = len(x), panels.shape[1]
    records = simd.scratch(groups * rows * _RECORD)
    for group in prange(groups):
        for row in range(rows):
            source = address(x) + (row * groups + np.int64(group)) * GROUP * 4
            _quantise(x, source, address(records) + (np.int64(group) * rows + row) * _RECORD * 4)

    out = simd.scratch(rows * len(panels) * PANEL).reshape(rows, len(panels) * PANEL)
    tiles, size = -(-rows // _TILE_ROWS), panels.strides[1]
    # Each tile fetches a share of the next group, so memory time hides in compute. A lone tile of
    # dot products waits on memory regardless, and is quickest when it looks only a little ahead.
    lead = 2048 if simd.INT8_DOT and tiles == 1 else size
    for panel in prange(len(panels)):
        # Gathered apart from `out`, whose rows are often so spaced that they evict one another.
        sums = simd.scratch(rows * PANEL)
        for index in range(len(sums)):
            sums[index] = 0
        for group in range(groups):
            start = address(panels) + (np.int64(panel) * groups + group) * size
            for tile in range(tiles):
                first, last = rows * tile // tiles, rows * (tile + 1) // tiles
                _add_tile(
                    panels,
                    last - first,
                    address(records) + (group * rows + first) * _RECORD * 4,
                    start,
                    address(sums) + first * PANEL * 4,
                    start + lead + size * tile // tiles,
                    -(-PANEL * 4 // tiles),
                )
        for row in range(rows):
            for column in range(PANEL):
                out[row, np.uint64(panel * PANEL + column)] = sums[np.uint64(row * PANEL + column)]
    return out
