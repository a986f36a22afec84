"""The engine loop: plan step N+1, launch it, and only then wait for step N.

    host     plan 1, launch 1 | plan 2, launch 2, retire 1 | plan 3, launch 3, retire 2
    device                    |  step 1                    |  step 2                   | step 3

Sampled tokens stay on the device, where the next step finds them, so it never waits for Python.
"""

from __future__ import annotations

import time
from collections.abc import Iterable

import torch

from plait.errors import RequestError
from plait.layers.distributed.ranks import Ranks
from plait.model.loading.source import ModelSource
from plait.options import EngineOptions
from plait.scheduler.intake import Intake
from plait.scheduler.messages import FIRST_VERSION, Abort, NewRequest, Output, StepOutput
from plait.scheduler.offload.offload import Offload
from plait.scheduler.outputs import OutputBuilder, interruption, refusal
from plait.scheduler.policy.draft_count import BestDraftCount, DraftCount
from plait.scheduler.policy.plan import Plan
from plait.scheduler.policy.policy import Policy
from plait.scheduler.reports import Meter, describe
from plait.scheduler.sampling.grammar_compiler import GrammarCompiler
from plait.scheduler.sampling.state import SampleBuilder, SamplingState
from plait.scheduler.step import InFlightStep
from plait.scheduler.worker.costs.draft_costs import draft_costs
from plait.scheduler.worker.costs.prefill_costs import make_pacer
from plait.scheduler.worker.sampler_warmup import compile_sampler, warm_up_request
from plait.scheduler.worker.shapes import DPStepInfo
from plait.scheduler.worker.worker import Worker


class Engine:
    """One rank's scheduler and worker. Engines that are given the same calls make the same steps.

    All ranks of a replica must be given the same requests and aborts. Under data-parallel
    attention, all replicas must also step together.
    """

    def __init__(self, options: EngineOptions, ranks: Ranks | None = None) -> None:
        self.source = ModelSource.open(options)
        self.options = options = self.source.pin(options)
        self.grammars = GrammarCompiler(self.source)
        self.offload = Offload(options, self.source)
        self.worker = worker = Worker(options, ranks)
        self.offload.start(worker.model, worker.layout, self._blocks)
        self.vocabulary = self.grammars.vocabulary()
        self.draft_costs = draft_costs(worker) if worker.model.runtime.chooses_drafts else None
        self._pacer = make_pacer(worker, options.max_token_gap)
        self.ready = describe(worker, self.source, self.offload)

        # control/controller.py sets these three.
        self.halted = False  # if so, requests wait, and a step only hands over what is finished
        self.refusal: str | None = None  # of every request
        self.weight_version = FIRST_VERSION

        self._warm_up()
        self._meter = Meter(worker, self.offload)  # so that warm-up is not counted
        self._start_empty(caching=options.enable_prefix_caching)
        worker.ready()

    def _start_empty(self, caching: bool) -> None:
        """Makes anew everything that a request or a step changes on the host."""
        worker, model = self.worker, self.worker.model
        self.offload.copier.reset()
        worker.pictures.clear()
        drafts = DraftCount(model.runtime.decode_width - 1)
        if self.draft_costs is not None:
            drafts = BestDraftCount(self.draft_costs)
        self.policy = Policy(
            worker.limits,
            caching=caching,
            tiers=self.offload.limits,
            drafts=drafts,
            pacer=self._pacer,
            deterministic=model.runtime.deterministic,
        )
        self._intake = Intake(worker, self.grammars, self.vocabulary)
        self._sample_builder = SampleBuilder(
            worker.limits.vocab_size, worker.device, self.options.processed_logprobs
        )
        self._output_builder = OutputBuilder(self.policy, model.communicator, self._meter.totals)
        self._states: dict[int, SamplingState] = {}  # of the requests that the policy has, by id
        self._in_flight: InFlightStep | None = None
        self._dp_info: list[DPStepInfo] = []  # of the last step, under data-parallel attention
        self._outputs: list[Output] = []  # for the next `StepOutput`

    @property
    def busy(self) -> bool:
        """Whether this replica, or one that steps with it, has anything to do."""
        others = any(replica.busy for replica in self._dp_info)
        return not self.halted and (self._has_work() or others)

    def apply(self, messages: Iterable[NewRequest | Abort]) -> None:
        """Acts on the messages that arrived between two steps."""
        for message in messages:
            if isinstance(message, Abort):
                self.abort(message.id)
            else:
                self.submit(message)

    def submit(self, request: NewRequest) -> None:
        """Queues a request. One that cannot be served ends with an error in the next output."""
        if self.refusal is not None:
            self._outputs.append(interruption(request.id, request.sampling, False, self.refusal))
            return
        try:
            if self._intake.add(request):
                self._enqueue(request.id)
        except RequestError as error:
            self._outputs.append(refusal(request.id, error))

    def abort(self, request_id: int) -> None:
        """Drops a request wherever it is, with no further output."""
        self._intake.cancel(request_id)
        if state := self._states.pop(request_id, None):
            self.policy.finish(state.request)
        self._outputs = [output for output in self._outputs if output.id != request_id]

    # A step

    @torch.inference_mode()
    def step(self) -> StepOutput:
        """Launches a step and returns the outputs of the one before."""
        if self.halted:
            return self._hand_over()
        self._take_in()

        previous = self._in_flight
        current = self._in_flight = self._launch(self.policy.plan())

        if current and not current.needs_masks:
            current.sample(self._sample_builder)
        if previous:
            self._retire(previous)
        # A grammar's masks depend on the tokens just retired. The forward pass hides their cost.
        if current and current.needs_masks:
            current.sample(self._sample_builder)

        idle = not (self._in_flight or self._outputs)
        self.offload.start_copies(self.policy.tiers, self._blocks, wait=idle)
        return self._hand_over()

    def _take_in(self) -> None:
        """Tells the policy what other threads have finished: grammars, pictures and copies."""
        idle = not (self._states or self._in_flight or self._outputs)
        for request_id in self._intake.compiled(wait=idle):
            self._enqueue(request_id)
        self.offload.copier.collect()
        worker, waiting = self.worker, not (self._in_flight or self._outputs)
        decoded = worker.pictures.take_decoded(worker.ranks.tp_cp, wait=waiting)
        self.policy.prefills.note_decoded(decoded)

    def _enqueue(self, request_id: int) -> None:
        """Moves a request from the intake to the policy."""
        try:
            state = self._intake.take(request_id)
        except RequestError as error:
            self._outputs.append(refusal(request_id, error))
            return
        self._states[request_id] = state
        self.policy.add(state.request)

    def _launch(self, plan: Plan) -> InFlightStep | None:
        """Starts a plan's forward pass, unless there is nothing to run."""
        for request in plan.admitted:
            state = self._states[request.id]
            if state.queue_time is None:
                state.queue_time = time.monotonic() - state.arrival
        blocks = self._blocks
        for source, target in plan.clones:
            blocks[target].copy_(blocks[source])
        if plan.transit >= 0:  # a state on its way to host memory
            self.offload.copier.transit.copy_(blocks[plan.transit])

        self.worker.pictures.run(plan)
        has_rows = bool(plan)
        if self.worker.ranks.dp.size > 1:  # an idle replica still runs its part of the others' rows
            own = DPStepInfo.of(plan, busy=self._has_work())
            self._dp_info = own.exchange(self.worker.ranks.dp)
            has_rows = any(replica.shape.rows for replica in self._dp_info)
        return InFlightStep(self.worker, plan, self._states, self._dp_info) if has_rows else None

    def _retire(self, step: InFlightStep) -> None:
        """Waits for a step, and turns its tokens into outputs."""
        self._meter.totals.real_rows += step.real_rows
        self._meter.totals.pad_rows += step.pad_rows
        for scheduled, state, tokens, logprobs in step.results():
            if output := self._output_builder.retire(scheduled, state, tokens, logprobs):
                output.weight_version = self.weight_version
                output.routes = step.routes(output.id, len(output.tokens))
                self._outputs.append(output)
                if output.finish_reason:
                    del self._states[output.id]

    def _hand_over(self) -> StepOutput:
        outputs, self._outputs = self._outputs, []
        return StepOutput(outputs, self._meter.read(self.policy, len(self._intake), self.busy))

    def _has_work(self) -> bool:
        requests = self._states or self._intake or self._in_flight or self._outputs
        return bool(requests) or self.policy.tiers.awaited

    @property
    def _blocks(self) -> torch.Tensor:
        """The arena's memory."""
        return self.worker.runner.arena.blocks

    # Warming up and starting over

    def _warm_up(self) -> None:
        """Serves one request, which leaves nothing to compile."""
        self._meter = Meter(self.worker, self.offload)
        self._start_empty(caching=False)
        compile_sampler(self.worker, self.options.processed_logprobs)
        self.submit(warm_up_request(self.ready.max_model_len))
        while self.busy:
            self.step()

    def reset(self) -> None:
        """Drops every request and the prefix cache. It must follow any call that raised.

        A plan publishes pages before they are written, so after half a step none can be trusted.
        What is left on the device does no harm, since every sequence starts from unknown memory.
        """
        self.grammars = GrammarCompiler(self.source)
        self._start_empty(caching=self.options.enable_prefix_caching)

    # For control/, between steps

    @torch.inference_mode()
    def settle(self) -> None:
        """Waits for the step in flight. Its outputs come with the next `step`."""
        step, self._in_flight = self._in_flight, None
        if step:
            self._retire(step)

    def end_all(self, error: str | None = None) -> None:
        """Ends every request as aborted, or with an error. No step may be in flight."""
        for new in self._intake.requests:
            self._intake.cancel(new.id)
            self._outputs.append(interruption(new.id, new.sampling, False, error))
        for state in self._states.values():
            request = state.request
            self.policy.finish(request)
            begun = len(request.tokens) > request.prompt_length
            self._outputs.append(interruption(request.id, request.sampling, begun, error))
        self._states.clear()

    def forget_cache(self, weights: str | None = None) -> None:
        """Forgets all state, KV and pictures on the device and the host, and ends every copy.

        Running requests start again from nothing. Unless `weights` is None, it is the identity of
        the model's new weights, and only the folder's files with that identity are used from now
        on. It must be a digest of their content, or else unique. All ranks call this together.
        """
        self.policy.forget()
        self.worker.pictures.clear()
        self.offload.finish_copies(self.policy.tiers, self._blocks)
        if weights is not None:
            self.offload.set_weights(weights)
