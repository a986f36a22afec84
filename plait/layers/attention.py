"""The attention mixer."""

from collections.abc import Callable

from torch import Tensor

from plait.layers.forward_batch import ForwardBatch
from plait.layers.kernels.attention_decode import decode_attention
from plait.layers.kernels.attention_extend import extend_attention
from plait.layers.kernels.paged_kv import store_kv
from plait.layers.linear import Linear
from plait.layers.loader import Loader
from plait.layers.mixer import Buffer, Cost, Memory, Mixer, PartialSum
from plait.layers.ranks import spread
from plait.sizes import PAGE


class Attention(Mixer):
    """Causal grouped-query attention over paged KV. `rope(qk, positions)` rotates queries and keys in place."""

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
        scale: float | None = None,
        rope: Callable[[Tensor, Tensor], None] | None = None,
    ) -> None:
        self.runtime, self.rope = loader.runtime, rope
        replica = self.runtime.ranks.replica
        queries = spread(replica.share(heads, "attention heads"), head_size)
        keys = spread(replica.share(kv_heads, "KV heads", repeat=True), head_size)
        self.heads, self.kv_heads, self.head_size = len(queries) // head_size, len(keys) // head_size, head_size
        self.scale = head_size**-0.5 if scale is None else scale
        outputs = {"q_proj": (heads, queries), "k_proj": (kv_heads, keys), "v_proj": (kv_heads, keys)}
        self.qkv = Linear.joined(
            loader, {f"{name}.{part}": (n * head_size, held) for part, (n, held) in outputs.items()}, hidden, bias=bias
        )
        self.out = Linear.summand(loader, f"{name}.o_proj", (hidden, heads * head_size), queries, replica, bias=bias)

    def buffers(self) -> dict[str, Buffer]:
        return {"kv": Buffer((2, self.kv_heads, PAGE, self.head_size), self.runtime.dtype, paged=True)}

    def forward(self, x: Tensor, batch: ForwardBatch, memory: Memory) -> PartialSum:
        qkv = self.qkv(x).view(len(x), -1, self.head_size)
        if self.rope is not None:
            self.rope(qkv[:, : self.heads + self.kv_heads], batch.positions)
        q, cache = qkv[:, : self.heads], memory["kv"]
        store_kv(qkv[:, self.heads :], cache, batch)
        attended = q.new_empty(q.shape)
        if batch.decodes:
            decode_attention(q, cache, self.scale, attended, batch, self.runtime.tuner)
        if batch.extends:
            extend_attention(q, cache, self.scale, attended, batch, self.runtime.tuner)
        return self.out.partial(attended.flatten(1))

    def cost(self) -> Cost:
        kv_bytes = 2 * self.kv_heads * self.head_size * self.runtime.dtype.itemsize
        return self.qkv.cost() + self.out.cost() + Cost(kv_bytes=kv_bytes, pair_flops=4 * self.heads * self.head_size)
