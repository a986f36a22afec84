"""`POST /v1/completions`."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from msgspec import UNSET, Struct, UnsetType
from pydantic import Field, StrictInt, field_validator

from plait.scheduler.messages import Logprob
from plait.server.api.endpoint import Endpoint
from plait.server.api.logprobs import PromptLogprobs, finite
from plait.server.api.openai.common import UNSUPPORTED, OpenAIReply, OpenAIRequest, Usage
from plait.server.api.openai.timing import RequestMetrics
from plait.server.api.reply import event
from plait.server.frontend import Frontend, Prompt
from plait.server.schemas import limits
from plait.server.schemas import prompt_embeds as embeds
from plait.server.schemas.base import invalid
from plait.server.schemas.sampling import Count, Prompts, Texts, TopLogprobs
from plait.server.text.choice import Delta, WeightVersionSpan
from plait.server.text.truncation import Truncation

Item = TypeVar("Item")


class CompletionRequest(OpenAIRequest):
    """One prompt or a batch, and how to continue them."""

    unsupported = {
        name: values for name, values in UNSUPPORTED.items() if name != "prompt_embeds"
    } | {
        "max_completion_tokens": (),
        "reasoning_effort": (),
        "top_logprobs": (0,),
        "tools": ([],),
    }

    prompt: Prompts | None = None
    prompt_embeds: str | Texts | None = Field(
        None,
        description="Rows [n, hidden], as the base64 of a .npy or torch.save file; "
        "or one such for each prompt.",
    )
    placeholder_token_id: StrictInt | None = Field(
        None, description="The token of `prompt` that those rows replace."
    )
    max_tokens: Count | None = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True
    keep_case: bool = Field(False, description="Do not upper-case a DNA model's prompt.")

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @property
    def prompts(self) -> list[tuple[str | list[int] | None, str | None]]:
        """Each prompt with its embeddings. Either may be missing."""
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts = cast(list[str | list[int] | None], [self.prompt] if single else self.prompt)
        files = [self.prompt_embeds] if isinstance(self.prompt_embeds, str) else self.prompt_embeds
        if not files:
            return [(prompt, None) for prompt in prompts]
        if not self.prompt:
            if self.echo:
                raise invalid("echo", "needs a prompt of tokens: prompt_embeds alone has none")
            prompts *= len(files)
        if len(files) != len(prompts):
            raise invalid(
                "prompt_embeds", f"should have one entry for each of the {len(prompts)} prompts"
            )
        return list(zip(prompts, files, strict=True))

    def prepare(self, frontend: Frontend) -> list[Prompt]:
        given = self.prompts
        if len(given) * self.n > limits.SEQUENCES:
            raise invalid(
                "prompt",
                f"{len(given)} prompts times n is over the limit of {limits.SEQUENCES} sequences",
            )
        grammar = self.answer_grammar(frontend)
        truncation = Truncation.of(self, frontend.max_model_len)
        prompts, tokens = [], 0
        for prompt, file in given:
            rows = None if file is None else embeds.decode(file)
            parts = (prompt, grammar, self.add_special_tokens, rows, self.placeholder_token_id)
            prompts.append(frontend.prompt(*parts, keep_case=self.keep_case, truncation=truncation))
            # Without reading the rest.
            if (tokens := tokens + len(prompts[-1].tokens)) > limits.PROMPT_TOKENS:
                raise invalid(
                    "prompt", f"comes to over {limits.PROMPT_TOKENS} tokens; split the request"
                )
        return prompts


class CompletionLogprobs(Struct):
    """The logprobs of a choice's tokens, as parallel lists."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct, omit_defaults=True):
    """One continuation, or in a stream what it has gained."""

    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None
    stop_reason: str | int | None = None
    token_ids: list[int] | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET
    weight_versions: list[WeightVersionSpan] | None = None
    routed_experts: str | None = None


class Completion(Struct, tag_field="object", tag="text_completion", omit_defaults=True):
    """An unstreamed reply, or one event of a stream."""

    id: str
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage | None = None
    metrics: RequestMetrics | None = None


class CompletionReply(OpenAIReply):
    """Writes a completion's result, whole or in chunks."""

    def __init__(self, frontend: Frontend, request: CompletionRequest) -> None:
        prompts = request.prepare(frontend)
        top = frontend.sampler.alternatives(request.logprobs, "logprobs")
        scores = frontend.sampler.alternatives(request.prompt_logprobs, "prompt_logprobs")
        self._echo_top = top or 0
        if request.echo and (top is not None or request.logprob_token_ids):
            scores = max(scores or 0, self._echo_top)
        choices = frontend.choices(
            prompts,
            request,
            logprobs=top,
            prompt_logprobs=scores,
            logprob_token_ids=request.logprob_token_ids,
        )
        super().__init__(frontend, choices, request, "cmpl-")
        self._tokenizer = frontend.tokenizer
        self._prompts = prompts
        self._echoes: list[str] = []
        self._echo_offsets: list[list[int]] = []
        echoed = zip(request.prompts, prompts, strict=True) if request.echo else ()
        for (given, _), prompt in echoed:
            if isinstance(given, str) and prompt.added is None:
                text = frontend.read(given, "prompt", request.keep_case)
                self._echo_text(text, request.add_special_tokens)
            else:
                self._echo_tokens(prompt)
        self._hidden = self._tokenizer.special_ids if request.skip_special_tokens else frozenset()
        self._offsets = [0] * len(choices)  # where each one's next token starts in its text

    def whole(self, results: Sequence[Delta]) -> Completion:
        usage = self.usage(sum(len(result.tokens) for result in results))
        choices = [self._choice(result) for result in results]
        return Completion(self.id, self.created, self.model, choices, usage, self.metrics())

    def events(self, delta: Delta) -> bytes:
        self.streamed_tokens += len(delta.tokens)
        choice = self._choice(delta)
        details = choice.logprobs or choice.token_ids or choice.prompt_logprobs
        if not (choice.text or choice.finish_reason or details):
            return b""
        return event(Completion(self.id, self.created, self.model, [choice], self.running_usage()))

    def usage_chunk(self, usage: Usage) -> Completion:
        return Completion(self.id, self.created, self.model, [], usage, self.metrics())

    def _choice(self, delta: Delta) -> CompletionChoice:
        index, source = delta.index, self.choices[delta.index]
        choice = CompletionChoice(index, delta.text, None, delta.finish_reason)
        tokens: Sequence[int] = delta.tokens
        logprobs: Sequence[Logprob | None] = delta.logprobs
        offsets: list[int] = []
        if not self.started[index]:
            self.started[index] = True
            choice.prompt_token_ids = self.prompt_ids(source)
            choice.prompt_logprobs = self.prompt_logprobs(source)
            if self._echoes:
                choice.text = self._echoes[index // self.n] + delta.text
                prompt = self._prompts[index // self.n]
                scores = [None, *map(self._for_echo, source.prompt_logprobs or ())]
                tokens = [*_without_added(prompt.tokens, prompt), *tokens]
                logprobs = [*_without_added(scores, prompt), *logprobs]
            if self._echo_offsets:
                offsets += self._echo_offsets[index // self.n]
                self._offsets[index] = len(self._echoes[index // self.n])
        if self.with_logprobs:
            for token in delta.tokens:
                offsets.append(self._offsets[index])
                self._offsets[index] += 0 if token in self._hidden else self._width(token)
            choice.logprobs = self._logprobs(tokens, logprobs, offsets)
        choice.token_ids = delta.tokens if self.return_token_ids else self.absent
        if delta.finish_reason:
            choice.stop_reason = source.stop_reason
            choice.weight_versions = self.weight_versions(source)
            choice.routed_experts = self.routed_experts(source)
        return choice

    def _width(self, token: int) -> int:
        """How many characters start in a token."""
        return sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))

    def _echo_text(self, text: str, add_special_tokens: bool) -> None:
        """Notes an echo, and where each of its tokens starts. A BOS that was added is not in it."""
        self._echoes.append(text)
        if self.with_logprobs:
            ends = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ends[:-1]
            self._echo_offsets.append(list(itertools.accumulate(ends, max, initial=0)))

    def _echo_tokens(self, prompt: Prompt) -> None:
        """The same for a prompt that was given as ids, or was truncated."""
        tokens = _without_added(prompt.tokens, prompt)
        self._echoes.append(self._tokenizer.decode(tokens))
        if self.with_logprobs:
            *starts, _ = itertools.accumulate(map(self._width, tokens), initial=0)
            self._echo_offsets.append(starts)

    def _for_echo(self, score: Logprob) -> Logprob:
        """Without the further alternatives that `prompt_logprobs` may have asked for."""
        top = self._echo_top
        return Logprob(score.value, score.top_ids[:top], score.top_values[:top])

    def _logprobs(
        self,
        tokens: Sequence[int],
        logprobs: Sequence[Logprob | None],
        offsets: list[int],
    ) -> CompletionLogprobs:
        name_of = self.logprobs.name
        result = CompletionLogprobs([], [], [], offsets)
        for token, logprob in zip(tokens, logprobs, strict=True):
            name = name_of(token)
            top: dict[str, float] | None = None
            if logprob is not None:
                ranked = [
                    *zip(map(name_of, logprob.top_ids), logprob.top_values, strict=True),
                    (name, logprob.value),
                ]
                top = {}
                for text, value in ranked:  # if two tokens share a name, the likelier keeps it
                    top.setdefault(text, finite(value))
            result.tokens.append(name)
            result.token_logprobs.append(None if logprob is None else finite(logprob.value))
            result.top_logprobs.append(top)
        return result


def _without_added(items: list[Item], prompt: Prompt) -> list[Item]:
    """A truncated prompt's echo leaves out the tokens that the tokenizer added, such as BOS."""
    if prompt.added is None:
        return items
    return [item for item, added in zip(items, prompt.added, strict=False) if not added]


ENDPOINTS = (
    Endpoint("/v1/completions", "Continue a text", CompletionRequest, Completion, CompletionReply),
)
