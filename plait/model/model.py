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
        self.communicator = LayerCommunicator()
        dummy = Dummy.MATRIX if head is None else Dummy.EMBEDDING
        self.embedding = loader.tensor(f"{embedding}.weight", (vocab_size, hidden), dummy=dummy)
        if head is None:
            self.head = Linear(self.embedding, None, self.runtime)
        else:
            self.head = Linear.load(loader, head, vocab_size, hidden)

    def forward(self, batch: ForwardBatch, memory: Sequence[Memory]) -> Tensor:
        """The normalised hidden states [rows, hidden]; `memory` has each block's buffers."""
        output, residual = PartialSum(self.embedding.index_select(0, batch.tokens)[None]), None
        for block, buffers in zip(self.blocks, memory, strict=True):
            x, residual = self.communicator.enter(output, residual, block.norm, block.mixer.scatter_mode, batch)
            output = block.mixer.forward(x, batch, buffers)
        return self.communicator.enter(output, residual, self.norm, ScatterMode.REPLICA, batch)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, dtype=torch.float32)
