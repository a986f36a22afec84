"""A model: an embedding, a list of (norm, mixer) blocks, a final norm and a head.

residual = embedding[tokens]
residual += mixer(norm(residual))      for each block
logits = head(norm(residual))
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from plait.constants import LOGITS_COPIES
from plait.layers.communicator import LayerCommunicator
from plait.layers.forward_batch import ForwardBatch
from plait.layers.linear import Linear
from plait.layers.loader import Dummy, Loader
from plait.layers.mixer import Buffer, Memory, Mixer, PartialSum
from plait.layers.norm import RMSNorm
from plait.layers.vocabulary import join_logits, load_head, load_share, look_up
from plait.model.context_split import gather_rows, mix_own_rows, own_rows, split_batch
from plait.model.draft_head import DraftHead
from plait.model.encoder import Encoder
from plait.model.light_head import LightHead
from plait.model.recipe import Recipe
from plait.model.residual import ResidualStream
from plait.model.taps import Tap, TappedStream


@dataclass(frozen=True)
class Block:
    """A norm and its mixer: `residual += mixer(norm(residual))`.

    A checkpoint's layer of attention and an MLP is two blocks.
    """

    norm: RMSNorm
    mixer: Mixer

    def mix(self, x: Tensor, batch: ForwardBatch, memory: Memory) -> PartialSum:
        """The mixer's output for the normed rows x."""
        return mix_own_rows(self.mixer, x, batch, memory)


class Model:
    """One rank's part of a language model. Every family builds one of these.

    `embedding` and `head` are names of stored weights, without ".weight". With no head, the
    embedding serves as one. `taps` names the activations that a request may read.
    """

    def __init__(
        self,
        loader: Loader,
        *,
        embedding: str,
        head: str | None,
        vocab_size: int,
        hidden: int,
        blocks: list[Block],
        norm: RMSNorm,
        taps: Mapping[str, Tap] | None = None,
    ) -> None:
        self.runtime = loader.runtime
        self.vocab_size = vocab_size
        self.hidden = hidden
        self.blocks = blocks
        self.norm = norm
        self.taps = {**(taps or {}), "norm": Tap(len(blocks), "normed")}
        self.communicator = LayerCommunicator(self.runtime)

        dummy = Dummy.EMBEDDING if head else Dummy.MATRIX
        self.embedding = load_share(loader, embedding, vocab_size, hidden, dummy)
        weight = load_head(loader, head, vocab_size, hidden) if head else self.embedding
        self.head = Linear(weight, None, self.runtime)

        # `load_model` adds these, where they apply. A family need not know of them.
        self.recipe: Recipe | None = None  # how to build it again, from new weights
        self.draft_head: DraftHead | None = None  # its MTP head
        self.light_head: LightHead | None = None  # a four-bit copy of `head`, for drafts
        self.encoder: Encoder | None = None  # its vision tower

    def buffers(self) -> list[dict[str, Buffer]]:
        """The memory that each block needs, and last that of the draft head if there is one."""
        buffers = [block.mixer.buffers() for block in self.blocks]
        return buffers if self.draft_head is None else [*buffers, self.draft_head.buffers()]

    def forward(
        self, batch: ForwardBatch, memory: Sequence[Memory], read: dict[Tap, Tensor] | None = None
    ) -> Tensor:
        """The hidden states [rows, hidden] after the final norm. `memory` follows `buffers`.

        Each tap that is a key of `read` gets its activations [rows, hidden] as its value.
        """
        # Without context parallelism, split_batch, own_rows and gather_rows change nothing.
        whole, batch = batch, split_batch(batch, self.runtime.ranks)
        if read:
            stream: ResidualStream = TappedStream(self.communicator, batch, read)
        else:
            stream = ResidualStream(self.communicator, batch)

        stream.add(own_rows(self.embed(batch), batch))
        self.run_blocks(range(len(self.blocks)), stream, batch, memory)
        hidden = gather_rows(stream.normalize(self.norm), batch, read)
        if self.draft_head is not None:
            self.draft_head.observe(self.embed(whole), hidden, self.communicator, whole, memory[-1])
        return hidden

    def run_blocks(
        self, indices: range, stream: ResidualStream, batch: ForwardBatch, memory: Sequence[Memory]
    ) -> None:
        """Adds these blocks' outputs to the residual stream, one after another."""
        for index in indices:
            block = self.blocks[index]
            x = stream.normalize(block.norm, block.mixer.scatter_mode)
            stream.add(block.mix(x, batch, memory[index]))

    def embed(self, batch: ForwardBatch) -> PartialSum | Tensor:
        """The embeddings of a batch's tokens, or the `input_embeds` that take their place."""
        embedded = look_up(self.embedding, batch.tokens, self.runtime.ranks.replica)
        if batch.input_embeds is None:
            return embedded
        # Written into a partial sum, a row would be counted once for each rank.
        rows, values, _ = batch.input_embeds
        return self.communicator.finish(embedded, batch).index_copy_(0, rows, values)

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [rows, vocab_size], whole on every rank."""
        own = self.head(hidden, dtype=torch.float32)
        return join_logits(own, self.vocab_size, self.runtime.ranks.replica)

    def logits_bytes(self, rows: int) -> int:
        """The memory that a step needs to sample from so many rows of logits."""
        return LOGITS_COPIES * rows * self.vocab_size * torch.float32.itemsize

    def draft_logits(self, hidden: Tensor, table: Tensor, seq_lens: Tensor) -> Tensor:
        """As `logits`, but with a light head only of the tokens that `sample` may then choose."""
        if self.light_head is None or not self.light_head.suits(len(hidden)):
            return self.logits(hidden)
        own = self.light_head(hidden, table, seq_lens)
        return join_logits(own, self.vocab_size, self.runtime.ranks.replica)
