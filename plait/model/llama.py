"""Llama and its kin: attention with rotary positions, then a gated MLP, in every layer."""

from plait.layers import rope
from plait.layers.attention import Attention
from plait.layers.communicator import RMSNorm
from plait.layers.loader import Loader, Runtime
from plait.layers.mlp import MLP
from plait.model.config import Config
from plait.model.model import Block, Model


def build(config: Config, loader: Loader) -> Model:
    config.only("hidden_act", "silu", "swish")
    config.only("sliding_window", None)
    config.only("rope_interleaved", False)
    hidden, eps = config.size("hidden_size"), config.number("rms_norm_eps", default=1e-6)
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", default=heads)
    config.multiple("num_attention_heads", heads, "num_key_value_heads", kv_heads)
    head_size = config.size("head_dim", default=hidden // heads or None)
    rotary = _rope(config, head_size, loader.runtime)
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


def _rope(config: Config, head_size: int, runtime: Runtime) -> rope.Rope:
    scaling = config.section("rope_scaling", "rope_parameters")
    config.multiple("head_dim", head_size, "a rotated pair", 2)
    config.only("partial_rotary_factor", 1)
    scaling.only("partial_rotary_factor", 1)
    key = "rope_type" if scaling.has("rope_type") else "type"
    # Dynamic NTK scaling equals the default up to max_position_embeddings, which no sequence may pass.
    scaling.only(key, "default", "dynamic", "linear", "llama3", "yarn")

    theta = scaling.number("rope_theta", default=config.number("rope_theta", default=10_000.0))
    limit = config.size("max_position_embeddings")
    original = "original_max_position_embeddings"
    trained_len = config.size(original, default=scaling.size(original, default=limit))
    frequencies, magnitude = rope.frequencies(head_size, theta), 1.0
    match scaling.values.get(key):
        case "linear":
            frequencies = frequencies / scaling.number("factor")
        case "llama3":
            turns = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
            frequencies = rope.llama3(frequencies, scaling.number("factor"), trained_len, turns)
        case "yarn":
            factor = scaling.number("factor", default=limit / trained_len)
            turns = scaling.number("beta_slow", default=1.0), scaling.number("beta_fast", default=32.0)
            truncate = scaling.flag("truncate", default=True)
            frequencies = rope.yarn(frequencies, factor, trained_len, turns, theta=theta, truncate=truncate)
            magnitude = scaling.number("attention_factor", default=_yarn_magnitude(scaling, factor))
    return rope.Rope(frequencies, magnitude, runtime)


def _yarn_magnitude(scaling: Config, factor: float) -> float:
    if scaling.values.get("mscale") and scaling.values.get("mscale_all_dim"):
        over, under = scaling.number("mscale"), scaling.number("mscale_all_dim")
        return rope.yarn_magnitude(factor, over) / rope.yarn_magnitude(factor, under)
    return rope.yarn_magnitude(factor)
