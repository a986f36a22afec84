"""A forward pass in two parts, which spares a model's last blocks most rows of a prefill."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from plait.layers.forward_batch import ForwardBatch, LogitsRows
from plait.layers.mixer import Memory, Mixer, ScatterMode
from plait.layers.mixers.attention import Attention
from plait.model.model import Model
from plait.model.residual import ResidualStream


class TrailingBlocks:
    """The feed-forward blocks after a model's last sequence mixer.

    They write no state or KV, so they need only the rows whose logits are used. `run_before` and
    then `run` do what `Model.forward` does.

    If the last sequence mixer is attention, a chunk with none of those rows only stores its keys
    and values there. That spares a long prompt one of Qwen3.5-9B's eight attention layers.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._first = len(model.blocks)
        while self._first and _keeps_nothing(model.blocks[self._first - 1].mixer):
            self._first -= 1
        before = model.blocks[: self._first]
        # A plugin's subclass may keep state of its own, for which it needs every sequence.
        self._ends_in_attention = bool(before) and type(before[-1].mixer) is Attention

    def can_skip_rows(self, batch: ForwardBatch) -> bool:
        """Whether the two parts may stand in for `Model.forward`.

        Decodes use all their rows, and so does a draft head. Ranks that share or exchange rows
        would each skip others.
        """
        if self._model.draft_head is not None:
            return False
        ranks = self._model.runtime.ranks
        has_own_rows = ranks.cp.size == 1 and ranks.dp.size == 1
        return batch.mode.has_extends and self._first < len(self._model.blocks) and has_own_rows

    def run_before(
        self, batch: ForwardBatch, memory: Sequence[Memory], logits_rows: LogitsRows | None = None
    ) -> tuple[Tensor, Tensor]:
        """Runs the blocks before these. Returns the first one's normed input, and the residual.

        With `logits_rows`, other rows of both may hold anything.
        """
        model = self._model
        stream = ResidualStream(model.communicator, batch)
        stream.add(model.embed(batch))
        whole = self._first - self._ends_in_attention
        model.run_blocks(range(whole), stream, batch, memory)
        attending = batch if logits_rows is None else logits_rows.attending
        model.run_blocks(range(whole, self._first), stream, attending, memory)
        x = stream.normalize(model.blocks[self._first].norm, ScatterMode.ALL)
        assert stream.residual is not None
        return x, stream.residual

    def run(
        self,
        x: Tensor,
        residual: Tensor,
        batch: ForwardBatch,
        memory: Sequence[Memory],
        logits_rows: LogitsRows | None,
    ) -> Tensor:
        """From what `run_before` gave, the hidden states of `logits_rows`, or else of all rows."""
        if logits_rows is not None:
            x = x.index_select(0, logits_rows.rows)
            residual = residual.index_select(0, logits_rows.rows)
            batch = logits_rows.batch
        if not batch.rows:
            return x

        model, first = self._model, self._first
        stream = ResidualStream(model.communicator, batch, residual)
        stream.add(model.blocks[first].mix(x, batch, memory[first]))
        model.run_blocks(range(first + 1, len(model.blocks)), stream, batch, memory)
        return stream.normalize(model.norm)


def _keeps_nothing(mixer: Mixer) -> bool:
    return mixer.scatter_mode is ScatterMode.ALL and not mixer.buffers()
