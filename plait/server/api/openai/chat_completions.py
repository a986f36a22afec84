"""`POST /v1/chat/completions`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from msgspec import UNSET, Struct, UnsetType
from pydantic import Field, model_validator

from plait.errors import RequestError
from plait.server.api.endpoint import Endpoint
from plait.server.api.logprobs import PromptLogprobs, TokenLogprob
from plait.server.api.openai.common import UNSUPPORTED, OpenAIReply, OpenAIRequest, Usage
from plait.server.api.openai.timing import RequestMetrics
from plait.server.api.reply import event
from plait.server.frontend import Frontend, Prompt
from plait.server.parsing.cursor import Part
from plait.server.parsing.segments import Segment, Segments, gather, text_of
from plait.server.schemas.base import Schema
from plait.server.schemas.conversation import Conversation
from plait.server.schemas.sampling import Count, TokenIds, TopLogprobs
from plait.server.text.choice import Choice, Delta, WeightVersionSpan
from plait.server.text.truncation import Truncation


class TransferParams(Schema):
    """What a router or a trainer knows of a chat already."""

    prompt_token_ids: TokenIds | None = Field(
        None, min_length=1, description="Under --enable-prompt-token-ids, the prompt itself."
    )


class ChatRequest(OpenAIRequest, Conversation):
    """A conversation, and how to sample its reply."""

    unsupported = {  # noqa: RUF012
        name: values for name, values in UNSUPPORTED.items() if name != "chat_template"
    }

    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    echo: bool = Field(False, description="Start the content with a final assistant's message.")
    return_prompt_text: bool = False
    kv_transfer_params: TransferParams | None = None

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("needs logprobs to be true", "top_logprobs")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self

    def prompt(self, frontend: Frontend) -> Prompt:
        truncation = Truncation.of(self, frontend.max_model_len)
        prompt = frontend.chat_prompt(self, self.answer_grammar(frontend), self, truncation)
        ids = self.kv_transfer_params and self.kv_transfer_params.prompt_token_ids
        if not ids or not frontend.options.enable_prompt_token_ids or self.return_prompt_text:
            return prompt
        if prompt.pictures:  # other ids would not say where they lie
            return prompt
        # The messages still say how the reply is parsed and constrained.
        given = frontend.prompt(ids, None, truncation=truncation)
        field = "kv_transfer_params.prompt_token_ids"
        return replace(prompt, tokens=given.tokens, field=field, snapshot_hints=())

    def choices(
        self, frontend: Frontend, prompt: Prompt | None = None, *, clamp: bool = False
    ) -> list[Choice]:
        """`prompt` is this request's, if the caller has made it already."""
        count = frontend.sampler.alternatives
        return frontend.choices(
            [prompt or self.prompt(frontend)],
            self,
            logprobs=count(self.top_logprobs if self.logprobs else None, "top_logprobs"),
            prompt_logprobs=count(self.prompt_logprobs, "prompt_logprobs"),
            logprob_token_ids=self.logprob_token_ids,
            clamp=clamp,
        )

    @property
    def echoed(self) -> list[Part]:
        """What `echo` puts before the generated content."""
        last = self.messages[-1]
        if not self.echo or last.role != "assistant":
            return []
        text = last.for_template(show=lambda picture: "")["content"]
        return [Part("content", text)] if text else []


class ChatLogprobs(Struct):
    """The logprobs of a choice's tokens."""

    content: list[TokenLogprob]


class CalledFunction(Struct):
    """A function, and its arguments as JSON text."""

    name: str
    arguments: str


class MadeCall(Struct, tag="function"):
    """A tool call in a reply."""

    id: str
    function: CalledFunction


class AssistantMessage(Struct, tag_field="role", tag="assistant", omit_defaults=True):
    """The model's turn, parsed into content, reasoning and calls."""

    content: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[MadeCall] = []


class ChatChoice(Struct, omit_defaults=True):
    """One of a reply's `n` choices."""

    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: str | int | None = None
    token_ids: list[int] | UnsetType | None = UNSET
    weight_versions: list[WeightVersionSpan] | None = None
    routed_experts: str | None = None


class ChatCompletion(Struct, tag_field="object", tag="chat.completion", omit_defaults=True):
    """An unstreamed reply."""

    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    metrics: RequestMetrics | None = None
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET
    prompt_text: str | UnsetType | None = UNSET


class ChunkChoice(Struct, omit_defaults=True):
    """What a choice gained since its last chunk."""

    index: int
    delta: dict[str, Any]
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: str | int | None = None
    token_ids: list[int] | UnsetType | None = UNSET
    weight_versions: list[WeightVersionSpan] | None = None
    routed_experts: str | None = None


class ChatChunk(Struct, tag_field="object", tag="chat.completion.chunk", omit_defaults=True):
    """One event of a stream."""

    id: str
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: Usage | None = None
    metrics: RequestMetrics | None = None
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET
    prompt_text: str | UnsetType | None = UNSET


class ChatReply(OpenAIReply):
    """Writes a chat's result, whole or in chunks."""

    def __init__(self, frontend: Frontend, request: ChatRequest) -> None:
        try:
            prompt = request.prompt(frontend)
            choices = request.choices(frontend, prompt)
        except RequestError as error:
            if error.field != "max_tokens" or request.max_completion_tokens is None:
                raise
            raise RequestError(
                str(error).replace("max_", "max_completion_", 1),
                "max_completion_tokens",
                error.code,
            ) from None
        super().__init__(frontend, choices, request, "chatcmpl-")
        self._prompt_text = prompt.text if request.return_prompt_text else None
        self._echoed = request.echoed
        self._segments = [Segments() for _ in choices]
        self._calls = [0] * len(choices)

    def whole(self, results: Sequence[Delta]) -> ChatCompletion:
        choices = [
            ChatChoice(
                result.index,
                _message(gather([*self._echoed, *result.parts])),
                **self._details(result),
            )
            for result in results
        ]
        usage = self.usage(sum(len(result.tokens) for result in results))
        about = self._about_prompt(self.choices[0])
        return ChatCompletion(
            self.id, self.created, self.model, choices, usage, self.metrics(), **about
        )

    def events(self, delta: Delta) -> bytes:
        self.streamed_tokens += len(delta.tokens)
        index, parts, about = delta.index, delta.parts, {}
        change: dict[str, Any] = {}
        # The role comes with the first token, which is what benchmarks time.
        if not self.started[index]:
            self.started[index] = True
            change, parts = {"role": "assistant", "content": ""}, [*self._echoed, *parts]
            about = self._about_prompt(self.choices[index])
        for step, segment, text in self._segments[index].add(parts):
            if segment.kind == "call" and step != "close":
                self._add_to_call(change.setdefault("tool_calls", []), index, step, segment, text)
            elif text and segment.kind == "content":
                change["content"] = change.get("content", "") + text
            elif text:
                change["reasoning"] = change["reasoning_content"] = (
                    change.get("reasoning", "") + text
                )
        if not (change or delta.finish_reason or self.with_logprobs or self.return_token_ids):
            return b""
        choice = ChunkChoice(index, change, **self._details(delta))
        return event(
            ChatChunk(self.id, self.created, self.model, [choice], self.running_usage(), **about)
        )

    def usage_chunk(self, usage: Usage) -> ChatChunk:
        return ChatChunk(self.id, self.created, self.model, [], usage, self.metrics())

    def _add_to_call(
        self, calls: list[dict[str, Any]], index: int, step: str, segment: Segment, text: str
    ) -> None:
        """A chunk holds at most one entry for each call."""
        if step == "open":
            function = {"name": segment.name, "arguments": ""}
            calls.append(
                {
                    "index": self._calls[index],
                    "id": f"call_{segment.id}",
                    "type": "function",
                    "function": function,
                }
            )
            self._calls[index] += 1
        elif calls:
            calls[-1]["function"]["arguments"] += text
        else:
            calls.append({"index": self._calls[index] - 1, "function": {"arguments": text}})

    def _details(self, delta: Delta) -> dict[str, Any]:
        """What a choice holds after its message, whether streamed or not."""
        details: dict[str, Any] = {
            "logprobs": self._logprobs(delta) if self.with_logprobs else None,
            "finish_reason": delta.finish_reason,
            "token_ids": delta.tokens if self.return_token_ids else self.absent,
        }
        if delta.finish_reason:
            choice = self.choices[delta.index]
            details["stop_reason"] = choice.stop_reason
            details["weight_versions"] = self.weight_versions(choice)
            details["routed_experts"] = self.routed_experts(choice)
        return details

    def _logprobs(self, delta: Delta) -> ChatLogprobs:
        return ChatLogprobs(list(map(self.logprobs.generated, delta.tokens, delta.logprobs)))

    def _about_prompt(self, choice: Choice) -> dict[str, Any]:
        """The fields of a whole reply, or of a choice's first chunk, that describe the prompt."""
        return {
            "prompt_token_ids": self.prompt_ids(choice),
            "prompt_logprobs": self.prompt_logprobs(choice),
            "prompt_text": self._prompt_text or self.absent,
        }


def _message(segments: list[Segment]) -> AssistantMessage:
    calls = [
        MadeCall(f"call_{segment.id}", CalledFunction(segment.name, segment.text))
        for segment in segments
        if segment.kind == "call"
    ]
    content, reasoning = text_of(segments, "content"), text_of(segments, "reasoning") or None
    return AssistantMessage(content or (None if calls else ""), reasoning, reasoning, calls)


ENDPOINTS = (
    Endpoint(
        "/v1/chat/completions", "Reply to a conversation", ChatRequest, ChatCompletion, ChatReply
    ),
)
