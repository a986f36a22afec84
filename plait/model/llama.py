"""Llama and its kin: attention with rotary positions, then a gated MLP, in every layer."""

from plait.layers.attention import Attention
from plait.layers.communicator import RMSNorm
from plait.layers.loader import Loader
from plait.layers.mlp import MLP
from plait.model.config import Config
from plait.model.model import Block, Model
from plait.model.rotary import read_rope


def build(config: Config, loader: Loader) -> Model:
    config.only("hidden_act", "silu", "swish")
    config.only("sliding_window", None)
    config.only("rope_interleaved", False)
    hidden, eps = config.size("hidden_size"), config.number("rms_norm_eps", default=1e-6)
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", default=heads)
    config.multiple("num_attention_heads", heads, "num_key_value_heads", kv_heads)
    head_size = config.size("head_dim", default=hidden // heads or None)
    rotary = read_rope(config, head_size, loader.runtime)
    blocks = []
    for index in range(config.size("num_hidden_layers")):
        name = f"model.layers.{index}"
        attention = Attention(
            loader,
            f"{name}.self_attn",
            hidden,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            bias=config.flag("attention_bias"),
            rope=rotary,
        )
        width = config.size("intermediate_size")
        mlp = MLP(loader, f"{name}.mlp", hidden, width, gated=True, bias=config.flag("mlp_bias"))
        blocks.append(Block(RMSNorm.load(loader, f"{name}.input_layernorm", hidden, eps), attention))
        blocks.append(Block(RMSNorm.load(loader, f"{name}.post_attention_layernorm", hidden, eps), mlp))
    tied = config.flag("tie_word_embeddings") and not loader.has("lm_head.weight")
    return Model(
        loader,
        embedding="model.embed_tokens",
        head=None if tied else "lm_head",
        vocab_size=config.size("vocab_size"),
        hidden=hidden,
        blocks=blocks,
        norm=RMSNorm.load(loader, "model.norm", hidden, eps),
    )


def rename(stored: str) -> str | None:
    return None if stored.endswith(".rotary_emb.inv_freq") else stored  # older saves hold what the config implies
