"""A model: an embedding, a list of (norm, mixer) blocks, a final norm and a head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from plait.layers.communicator import LayerCommunicator, RMSNorm
from plait.layers.forward_batch import ForwardBatch
from plait.layers.linear import Linear
from plait.layers.loader import Dummy, Loader
from plait.layers.mixer import Memory, Mixer, PartialSum, ScatterMode
from plait.layers.vocabulary import join_logits, load_head, load_share, look_up


@dataclass(frozen=True)
class Block:
    norm: RMSNorm
    mixer: Mixer


class Model:
    """`embedding` and `head` are checkpoint names without ".weight"; with no head, the embedding serves as one."""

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
    ) -> None:
        self.runtime, self.vocab_size, self.blocks, self.norm = loader.runtime, vocab_size, blocks, norm
        self.hidden, self.communicator = hidden, LayerCommunicator(self.runtime)
        self.embedding = load_share(loader, embedding, vocab_size, hidden, Dummy.EMBEDDING if head else Dummy.MATRIX)
        weight = load_head(loader, head, vocab_size, hidden) if head else self.embedding
        self.head = Linear(weight, None, self.runtime)

    def forward(self, batch: ForwardBatch, memory: Sequence[Memory]) -> Tensor:
        """The normalised hidden states [rows, hidden]; `memory` has each block's buffers."""
        output, residual = self._embed(batch), None
        for block, buffers in zip(self.blocks, memory, strict=True):
            x, residual = self.communicator.enter(output, residual, block.norm, block.mixer.scatter_mode, batch)
            output = block.mixer.forward(x, batch, buffers)
        return self.communicator.enter(output, residual, self.norm, ScatterMode.REPLICA, batch)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return join_logits(self.head(hidden, dtype=torch.float32), self.vocab_size, self.runtime.ranks.replica)

    def _embed(self, batch: ForwardBatch) -> PartialSum | Tensor:
        embedded = look_up(self.embedding, batch.tokens, self.runtime.ranks.replica)
        if batch.given is None:
            return embedded
        # Written into a partial sum, a given row would be counted once for each rank.
        return self.communicator.finish(embedded, batch).index_copy_(0, *batch.given)
