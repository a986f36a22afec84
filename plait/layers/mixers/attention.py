"""The attention mixer."""

from collections.abc import Callable

from torch import Tensor

from plait.constants import PAGE
from plait.errors import PlaitError
from plait.layers.distributed.context_parallel import to_channels, to_rows
from plait.layers.distributed.ranks import Group, SplitError, spread
from plait.layers.forward_batch import ForwardBatch
from plait.layers.kernels.attention.decode import decode_attention
from plait.layers.kernels.attention.paged_kv import FP8, KVCache, store_kv
from plait.layers.kernels.attention.qk_norm import qk_norm
from plait.layers.kernels.gemm.activation import sigmoid_gate
from plait.layers.linear import Linear
from plait.layers.loader import Loader
from plait.layers.mixer import Buffer, Cost, Memory, Mixer, PartialSum
from plait.layers.mixers.attention_layouts import HeadShare, StoredQKV
from plait.layers.norm import RMSNorm


class Attention(Mixer):
    """Causal grouped-query attention over paged KV.

    `qk_norms` normalise each head of the queries and of the keys, with the first one's eps. Then
    `rope(qk, positions)` rotates both in place. If `gated`, each head's output is multiplied by
    the sigmoid of a gate that is stored with its query. With `packed`, the checkpoint has one
    `qkv_proj`. attention_layouts.py reads all of these.

    Context-parallel ranks trade rows for heads. Where heads do not divide, each instead gathers all
    the KV and attends for its own rows, which the zigzag order makes equal work.
    """

    splits_context = True

    def __init__(
        self,
        loader: Loader,
        name: str,
        hidden: int,
        *,
        heads: int,
        kv_heads: int,
        head_size: int,
        bias: bool = False,
        out_bias: bool = False,
        packed: bool = False,
        scale: float | None = None,
        rope: Callable[[Tensor, Tensor], None] | None = None,
        qk_norms: tuple[RMSNorm, RMSNorm] | None = None,
        gated: bool = False,
    ) -> None:
        if gated and packed:
            raise ValueError("a packed qkv_proj has no gates")
        self.runtime, ranks = loader.runtime, loader.runtime.ranks
        self.rope, self.qk_norms, self.gated = rope, qk_norms, gated
        self.scale = head_size**-0.5 if scale is None else scale

        try:
            shares = [HeadShare.of(heads, kv_heads, group) for group in ranks.shards]
            self.traders = ranks.cp
        except SplitError:
            shares = [HeadShare.of(heads, kv_heads, ranks.replica)]
            self.traders = Group()
        self.heads, self.kv_heads = len(shares[0].queries), len(shares[0].kv)
        self.head_size = head_size
        self.kv_dtype = FP8 if self.runtime.fp8_kv else self.runtime.dtype
        self.kv_scales = _load_kv_scales(loader, name) if self.runtime.fp8_kv else (1.0, 1.0)

        stored = StoredQKV(
            name=name, hidden=hidden, heads=heads, kv_heads=kv_heads, head_size=head_size, bias=bias
        )
        if gated:
            self.qkv = stored.load_gated(loader, shares)
        elif packed:
            self.qkv = stored.load_packed(loader, shares)
        else:
            self.qkv = stored.load_separate(loader, shares)

        inputs = spread(range(shares[0].queries.start, shares[-1].queries.stop), head_size)
        shape = (hidden, heads * head_size)
        self.out = Linear.summand(
            loader, f"{name}.o_proj", shape, inputs, ranks.replica, bias=bias or out_bias
        )

    def buffers(self) -> dict[str, Buffer]:
        shape = (2, self.kv_heads, PAGE, self.head_size)
        return {"kv": Buffer(shape, self.kv_dtype, paged=True)}

    def forward(
        self, x: Tensor, batch: ForwardBatch, memory: Memory, first_key: int = 0
    ) -> PartialSum:
        """Decodes attend to the positions from `first_key` on."""
        qkv = to_channels(self.qkv(x), batch, self.traders).unflatten(1, (-1, self.head_size))
        gathering = batch.split if self.traders.size == 1 else None
        whole, batch = batch, gathering.pieces if gathering else batch

        self._normalize_and_rotate(qkv[:, : self.heads + self.kv_heads], self.heads, batch)
        q, kv, gate = qkv.tensor_split([self.heads, self.heads + 2 * self.kv_heads], 1)
        cache = KVCache(memory["kv"], *self.kv_scales)
        store_kv(gathering.gather(kv) if gathering else kv, cache, whole)
        attended, tuner = q.new_empty(q.shape), self.runtime.tuner
        if batch.decodes:
            decode_attention(q, cache, self.scale, attended, batch, tuner, first_key)
        if batch.extends:
            self.runtime.prefill_router.attend(q, cache, self.scale, attended, batch, tuner)

        if self.gated:
            sigmoid_gate(attended.flatten(1), gate.flatten(1))
        return self.out.partial(to_rows(attended.flatten(1), batch, self.traders))

    def store(self, x: Tensor, batch: ForwardBatch, memory: Memory) -> None:
        """Only writes the rows' keys and values. Every rank must have all the rows."""
        qkv = self.qkv
        start = qkv.weight.shape[0] // self.traders.size * self.traders.rank
        start += self.heads * self.head_size
        own = slice(start, start + 2 * self.kv_heads * self.head_size)
        project = Linear(qkv.weight[own], None if qkv.bias is None else qkv.bias[own], self.runtime)

        kv = project(x).unflatten(1, (-1, self.head_size))
        self._normalize_and_rotate(kv[:, : self.kv_heads], 0, batch)
        store_kv(kv, KVCache(memory["kv"], *self.kv_scales), batch)

    def _normalize_and_rotate(self, qk: Tensor, queries: int, batch: ForwardBatch) -> None:
        """In place, for heads [rows, heads, head_size] of which the first `queries` are queries."""
        if self.qk_norms is not None:
            q_norm, k_norm = self.qk_norms
            qk_norm(qk, queries, q_norm.weight, k_norm.weight, q_norm.eps)
        if self.rope is not None:
            self.rope(qk, batch.rope_positions)

    def cost(self) -> Cost:
        kv_bytes = 2 * self.kv_heads * self.head_size * self.kv_dtype.itemsize
        attention = Cost(kv_bytes=kv_bytes, pair_flops=4 * self.heads * self.head_size)
        return self.qkv.cost() + self.out.cost() + attention


def _load_kv_scales(loader: Loader, name: str) -> tuple[float, float]:
    """The scales of a layer's FP8 keys and values: the checkpoint's, or else 1.

    Of one for each head, the largest serves all. FP8 has an exponent, so the others lose no digits
    unless their values are thousands of times smaller.
    """
    scales = loader.kv_scales(name)
    if scales is None or scales.is_meta:
        return 1.0, 1.0
    if not scales.numel() or not (scales.isfinite() & (scales > 0)).all():
        raise PlaitError(
            f"the checkpoint's KV scales of {name} are not all positive and finite: "
            f"{scales.tolist()}. --kv-cache-dtype auto does without them"
        )
    key_scale, value_scale = scales.amax(1).tolist()
    return key_scale, value_scale
