"""A mixture of experts: each row goes through its top-k routed experts, and any shared one.

    y = shared(x) + Σ share·expert(x)                 or, with latent experts,
    y = shared(x) + widen(Σ share·expert(narrow(x)))

Every expert is down(relu(up(·))²), or if gated a SwiGLU whose gate and up are one matrix. The
router always sees the full-width row.

A shared expert may have a gate of its own, sigmoid(w·x). The router then lists it as one more
expert, which every row chooses with that share. Where it has the others' shape and format, it joins
their stack, and so costs no launch at all.

A rank holds whole routed experts, and some channels of the shared one. `widen` is linear, so each
widens its own sum.
"""

import torch
from torch import Tensor

from plait.constants import PAGE
from plait.layers.forward_batch import ForwardBatch
from plait.layers.kernels.launch import uses_triton
from plait.layers.kernels.moe.quant_experts import run_packed_experts
from plait.layers.kernels.moe.record import record_routes
from plait.layers.kernels.moe.route import Router, Routes, route, split_weight
from plait.layers.kernels.moe.row_experts import run_row_experts, suits_one_row
from plait.layers.kernels.norm.sum_parts import sum_parts
from plait.layers.kernels.quant.format import Matrix, QuantizedWeight, concatenate, join
from plait.layers.kernels.quant.fp8_matmul import suits_fp8
from plait.layers.kernels.side_stream import beside
from plait.layers.linear import Linear
from plait.layers.loader import Dummy, Loader
from plait.layers.mixer import Buffer, Cost, Memory, Mixer, PartialSum, ScatterMode
from plait.layers.mixers.mlp import MLP

ROUTES = "routes"
"""The name of the buffer that holds each token's experts, if the runtime records them."""

UpAndDown = tuple[Matrix, Matrix]


class MoE(Mixer):
    """The mixture of experts.

    `bias` applies to the latent projections, and to a shared expert that has no gate. A `softmax`
    router is in the model's dtype and has no correction bias; the other kind is in float32.
    """

    scatter_mode = ScatterMode.ALL

    def __init__(
        self,
        loader: Loader,
        name: str,
        hidden: int,
        *,
        experts: int,
        top_k: int,
        width: int,
        shared_width: int | None,
        shared_gate: bool = False,
        latent: int | None = None,
        scale: float = 1.0,
        normalise: bool = True,
        bias: bool = False,
        gated: bool = False,
        softmax: bool = False,
    ) -> None:
        runtime = loader.runtime
        self.tuner, ffn_tp = runtime.tuner, runtime.ranks.ffn_tp
        held = ffn_tp.share(experts, "experts")
        self._holds_all = len(held) == experts  # nothing is written for another rank's expert

        weight, offsets = _load_router(loader, name, experts, hidden, softmax, shared_gate)
        self._router_cost = Cost(weight_bytes=weight.nbytes, flops=2 * weight.numel())
        self.router = Router(
            terms=split_weight(weight, runtime.dtype if uses_triton(weight) else torch.float32),
            bias=offsets,
            top_k=top_k,
            scale=scale,
            normalise=normalise,
            first=held.start,
            softmax=softmax,
            shared=shared_gate,
            reports=runtime.records_routes,
        )
        self._replica = runtime.ranks.dp.rank
        # The rows that each expert got in the last step.
        self.counts = torch.zeros(len(held) + shared_gate, dtype=torch.int32, device=runtime.device)

        size, routed = latent or hidden, f"{name}.experts"
        inputs = ("gate", "up") if gated else ("up",)
        self.up = _load_experts(loader, routed, inputs, (experts, width, size), held)
        _release_freed(weight.device)
        self.down = _load_experts(loader, routed, ("down",), (experts, size, width), held)
        _release_freed(weight.device)

        self.shared: MLP | None = None  # one without a gate
        self.shared_stacks: UpAndDown | None = None  # a gated one that could not join
        if shared_width is not None and shared_gate:
            assert latent is None, "a gated shared expert takes the routed experts' rows"
            up, down = _load_shared(loader, f"{name}.shared_expert", inputs, hidden, shared_width)
            if _alike(up, self.up) and _alike(down, self.down):
                self.up = join([self.up, up], runtime.dtype)
                _release_freed(weight.device)
                self.down = join([self.down, down], runtime.dtype)
                _release_freed(weight.device)
            else:
                self.shared_stacks = up, down
        elif shared_width is not None:
            ffn_tp.share(shared_width, "shared-expert channels")
            shared = f"{name}.shared_experts"
            self.shared = MLP(
                loader, shared, hidden, shared_width, gated=gated, bias=bias, fused=gated
            )

        self.latent: tuple[Linear, Linear] | None = None
        if latent is not None:
            narrow = Linear.load(loader, f"{name}.fc1_latent_proj", latent, hidden, bias=bias)
            widen = Linear.summand(
                loader,
                f"{name}.fc2_latent_proj",
                (hidden, latent),
                range(latent),
                ffn_tp,
                bias=bias,
            )
            self.latent = narrow, widen

    def buffers(self) -> dict[str, Buffer]:
        routes = Buffer((PAGE, self.router.top_k), torch.int16, paged=True)
        return {ROUTES: routes} if self.router.reports else {}

    def forward(self, x: Tensor, batch: ForwardBatch, memory: Memory) -> PartialSum:
        if (row_weights := self._row_weights(x)) is not None:
            routes = self._route(x, self.router._replace(reports=True), batch, memory)
            first = self.router.first
            return PartialSum(
                run_row_experts(x, *row_weights, routes, batch.dp_rows, first, self.tuner)
            )

        shared = self.shared
        count = self.router.top_k + self.router.shared if self.latent is None else 1
        blank = x.new_empty if self._holds_all or self.latent is not None else x.new_zeros
        parts = blank((shared is not None) + count, *x.shape)
        if shared is None:
            self._run_routed(x, batch, memory, parts)
        else:
            with beside(lambda: shared.down(shared.inner(x), out=parts[0]), x):
                self._run_routed(x, batch, memory, parts[1:])
        return PartialSum(parts)

    def _route(self, x: Tensor, router: Router, batch: ForwardBatch, memory: Memory) -> Routes:
        routes = route(x, router, batch.dp_rows, self.counts, self.tuner)
        if routes.by_row is not None and ROUTES in memory:  # a draft head's has no memory
            record_routes(routes.by_row, memory[ROUTES], batch, self._replica * batch.rows)
        return routes

    def _run_routed(self, x: Tensor, batch: ForwardBatch, memory: Memory, parts: Tensor) -> None:
        """Fills the parts of the experts that the router lists."""
        routes = self._route(x, self.router, batch, memory)
        if self.latent is None:
            if self.shared_stacks is not None:
                routes, shared_routes = routes.split_off_shared()
                run_packed_experts(x, *self.shared_stacks, shared_routes, parts, self.tuner)
            run_packed_experts(x, self.up, self.down, routes, parts, self.tuner)
            return

        narrow, widen = self.latent
        inner = narrow(x)
        routed = (x.new_empty if self._holds_all else x.new_zeros)(routes.top_k, *inner.shape)
        run_packed_experts(inner, self.up, self.down, routes, routed, self.tuner)
        widen(sum_parts(routed), out=parts[0])

    def _row_weights(self, x: Tensor) -> tuple[UpAndDown, UpAndDown] | None:
        """The routed and the shared expert's weights, if `run_row_experts` can take this step."""
        if len(x) > 1 or x.dtype != torch.bfloat16 or not uses_triton(x):
            return None
        if self.shared is None or self.latent is not None or self.tuner.deterministic:
            return None
        up, down = self.shared.up, self.shared.down
        if not isinstance(up, Linear) or up.bias is not None:
            return None
        routed, shared = (self.up, self.down), (up.weight, down.weight)
        return (routed, shared) if suits_one_row(*routed, *shared) else None

    def experts_chosen(self) -> Tensor:
        """How many distinct routed experts the last step chose, as a scalar on the device."""
        return (self.counts[:-1] if self.router.shared else self.counts).count_nonzero()

    def cost(self) -> Cost:
        cost = self._router_cost
        for stack in (self.up, self.down):
            cost += self._expert_cost(stack, self.router.top_k) + Cost(expert_bytes=stack[0].nbytes)
        if self.router.shared:
            for stack in self.shared_stacks or (self.up, self.down):
                cost += self._expert_cost(stack, 1) + Cost(weight_bytes=stack[0].nbytes)
        if self.shared is not None:
            cost += self.shared.cost()
        return sum((linear.cost() for linear in self.latent or ()), cost)

    def _expert_cost(self, stack: Matrix, chosen: int) -> Cost:
        flops = 2 * chosen * stack[0].numel()
        return Cost(flops=flops, fp8_flops=flops if suits_fp8(stack, self.tuner) else 0)


def _release_freed(device: torch.device) -> None:
    """Hands the memory of a stack that was just replaced back to the driver.

    torch would otherwise cut the next weights out of it, which pins the rest. That lost 17 GiB
    over the layers of Qwen3.5-35B-A3B.
    """
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _load_router(
    loader: Loader, name: str, experts: int, hidden: int, softmax: bool, shared_gate: bool
) -> tuple[Tensor, Tensor]:
    """The router's weight, with a shared expert's gate as its last row, and its correction bias."""
    dtype = loader.runtime.dtype if softmax else torch.float32
    weight = loader.tensor(f"{name}.gate.weight", (experts, hidden), dtype=dtype)
    if shared_gate:
        gate = loader.tensor(f"{name}.shared_expert_gate.weight", (1, hidden), dtype=dtype)
        weight = concatenate([weight, gate])
    if softmax:
        return weight, weight.new_zeros(experts, dtype=torch.float32)
    correction = f"{name}.gate.e_score_correction_bias"
    return weight, loader.tensor(correction, (experts,), dummy=Dummy.ZEROS, dtype=torch.float32)


def _load_shared(
    loader: Loader, name: str, projections: tuple[str, ...], hidden: int, width: int
) -> tuple[Matrix, Matrix]:
    """This rank's channels of a shared expert's up and down, each as a stack of one."""
    kept = [loader.runtime.ranks.ffn_tp.share(width, "shared-expert channels")]
    inputs = [
        loader.matrix(f"{name}.{part}_proj.weight", (width, hidden), keep=kept)
        for part in projections
    ]
    down = loader.matrix(f"{name}.down_proj.weight", (hidden, width), keep=kept, dim=1)
    return join(inputs, loader.runtime.dtype)[None], down[None]


def _alike(one: Matrix, other: Matrix) -> bool:
    """Whether two stacks of experts have one shape and one format, so that they can be joined."""

    def form(stack: Matrix) -> list[object]:
        if not isinstance(stack, QuantizedWeight):
            return [stack.shape[1:]]
        tensors = [None if part is None else (part.shape[1:], part.dtype) for part in stack.tensors]
        return [stack.kind, *tensors]

    return form(one) == form(other)


def _load_experts(
    loader: Loader,
    name: str,
    projections: tuple[str, ...],
    shape: tuple[int, int, int],
    held: range,
) -> Matrix:
    """Projections of one input, joined, of the `held` experts.

    A checkpoint stacks them, or stores each by itself.
    """
    experts, outputs, inputs = shape
    names = [
        [f"{name}.{expert}.{part}_proj.weight" for part in projections] for expert in range(experts)
    ]
    if not any(loader.has(first) for first, *_ in names):
        stack = f"{name}.{'_'.join(projections)}_proj"
        return loader.matrix(stack, (experts, len(projections) * outputs, inputs), keep=[held])
    each = [  # the others are checked, but not read
        [
            loader.matrix(part, (outputs, inputs), keep=None if expert in held else [])
            for part in parts
        ]
        for expert, parts in enumerate(names)
    ]
    dtype = loader.runtime.dtype
    return join([join(each[expert], dtype)[None] for expert in held], dtype)
