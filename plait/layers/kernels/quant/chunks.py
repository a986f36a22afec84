"""One row times a few lines of an NVFP4 matrix, on the tensor cores.

Decoding in pairs (pairs.py) needs the tensor cores, and they need eight rows. So a piece of 1,024
columns, of each line and of x, is cut into 8 chunks, and every chunk of W is multiplied by every
chunk of x. The products of a chunk with its own sum to the result.

A program is one warp. It first loads its lines into registers, and multiplies once x is ready.
"""

from __future__ import annotations

from plait.layers.kernels.device_functions import dot
from plait.layers.kernels.launch import tl, triton
from plait.layers.kernels.quant.format import NVFP4_GROUP
from plait.layers.kernels.quant.pairs import NVFP4, NVFP4_REST, arrange, decode

_GROUP = tl.constexpr(NVFP4_GROUP)
_CHUNKS, _CHUNK = tl.constexpr(8), tl.constexpr(128)
PIECE = int(_CHUNKS) * int(_CHUNK)


@triton.jit
def hold_chunks(
    codes: tl.tensor,
    scales: tl.tensor,
    line: tl.tensor,
    last: tl.tensor,
    piece: tl.tensor,
    K: tl.constexpr,
    LINES: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """Loads PIECES from `piece` on, of LINES from `line` on, with a chunk in each row of a tile."""
    row = tl.arange(0, LINES * _CHUNKS)[:, None]
    lines = tl.minimum(line + row // _CHUNKS, last).to(tl.int64)
    words: tl.tuple = ()
    groups: tl.tuple = ()
    for i in tl.static_range(PIECES):
        chunk = row % _CHUNKS + (piece + i) * _CHUNKS
        word = chunk * (_CHUNK // 8) + tl.arange(0, _CHUNK // 8)[None, :]
        cells = codes + lines * (K // 8) + word
        words += (tl.load(cells, word < K // 8, 0, eviction_policy="evict_first"),)
        group = chunk * (_CHUNK // _GROUP) + tl.arange(0, _CHUNK // _GROUP)[None, :]
        groups += (tl.load(scales + lines * (K // _GROUP) + group, group < K // _GROUP, 0.0),)
    return words, groups


@triton.jit
def _load_row(x: tl.tensor, piece: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """A piece of x as [chunks, columns], loaded so that each thread gets 32 columns in a row."""
    j = tl.arange(0, 32)[None, :]
    k = (tl.arange(0, _CHUNKS) + piece * _CHUNKS)[:, None] * _CHUNK + j // 8 * 32 + j % 8
    k = tl.max_contiguous(tl.multiple_of(k, [1, 8]), [1, 8])
    eights: tl.tuple = ()
    for i in tl.static_range(4):
        eights += (tl.load(x + k + 8 * i, k + 8 * i < K, 0.0).reshape(_CHUNKS, 4, 8),)
    joined = tl.join(tl.join(eights[0], eights[2]), tl.join(eights[1], eights[3]))
    return joined.permute(0, 1, 3, 4, 2).reshape(_CHUNKS, _CHUNK)


@triton.jit
def times_chunks(x: tl.tensor, held: tl.tuple, piece: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """x times each of the lines that `hold_chunks` gave, without row scales."""
    words, groups = held
    height: tl.constexpr = words[0].shape[0]
    acc = tl.zeros([height, _CHUNKS], tl.float32)
    for i in tl.static_range(len(words)):
        chunks = arrange(_load_row(x, piece + i, K), NVFP4, 32, 8)
        acc = dot(decode(words[i], groups[i], NVFP4, 32, 8).to(chunks.dtype), chunks.T, acc)
    own = (tl.arange(0, height) % _CHUNKS)[:, None] == tl.arange(0, _CHUNKS)[None, :]
    sums = tl.sum(tl.where(own, acc, 0.0), 1).reshape(height // _CHUNKS, _CHUNKS)
    return tl.sum(sums, 1) * NVFP4_REST
