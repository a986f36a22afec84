"""From text to validated engine requests. The HTTP routes and `plait.LLM` both come through here.

Its methods may take a while on a large request, and are safe to call from several threads.
"""

import itertools
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from msgspec import structs

from plait.errors import PlaitError
from plait.model.loading.source import ModelSource
from plait.options import EngineOptions
from plait.scheduler.messages import Embeds, NewRequest, Picture, Ready, Reasoning, Routing
from plait.server import lanes
from plait.server.grammar.build import Grammars
from plait.server.parsing.parser import END_THINK, THINK, OutputParser, Syntax
from plait.server.pictures.placing import Expansion
from plait.server.pictures.reader import PictureReader, without_pixels
from plait.server.sampler_settings import SamplerSettings
from plait.server.schemas import limits
from plait.server.schemas.base import invalid
from plait.server.schemas.conversation import Conversation
from plait.server.schemas.overflow import output_too_long, prompt_too_long
from plait.server.schemas.prompt_embeds import FIELD as EMBEDS
from plait.server.schemas.prompt_embeds import rows_of
from plait.server.schemas.sampling import SamplingFields
from plait.server.text.chat_prompt import RenderedChat
from plait.server.text.choice import Choice
from plait.server.text.detokenizer import Detokenizer
from plait.server.text.dna import read_dna
from plait.server.text.encoded_text import EncodedText
from plait.server.text.routed_experts import RoutedExperts
from plait.server.text.template_choice import ChatTemplates
from plait.server.text.tokenizer import Tokenizer
from plait.server.text.truncation import Truncation


@dataclass(frozen=True)
class Prompt:
    """A prompt in token ids, with all else that its choices have in common."""

    tokens: list[int]
    field: str  # where it came from, for errors
    grammar: str | None = None
    snapshot_hints: tuple[int, ...] = ()
    syntax: Syntax | None = None  # of a chat's reply
    thinking_budget: int | None = None
    embeds: Embeds | None = None
    pictures: tuple[Picture, ...] = ()
    text: str | None = None  # for results: as it was given, or as a chat's template wrote it
    # Only if it was truncated: for each token, whether the tokenizer added it to the text.
    added: Sequence[int] | None = None


class Frontend:
    """A model's text side: its tokenizer, chat templates, grammars and sampling defaults."""

    def __init__(
        self, options: EngineOptions, source: ModelSource, chat_template: str | None
    ) -> None:
        self.options = options
        self.traits = source.traits
        self.tokenizer = _load_tokenizer(options, source)
        self._chat_templates = ChatTemplates(options, self.tokenizer, chat_template)
        self.templates = self._chat_templates.by_name
        self._pictures = PictureReader(source.pictures, self.tokenizer, options.pictures.most)
        self.grammars = Grammars(self.tokenizer)
        self.sampler = SamplerSettings(options, source, self.tokenizer)
        self.vocab_size = source.vocab_size
        self.hidden_size = source.hidden_size
        self.bos_id = _bos_id(source, self.tokenizer)
        self._ids = itertools.count()

        # These are settled by `adopt`, once the engine is ready.
        self.max_model_len = source.max_position_embeddings
        self.layers: tuple[str, ...] = ()  # those that can be embedded
        self._routing: Routing | None = None
        self._largest = float("inf")  # the largest finite value of the model's dtype

    def adopt(self, ready: Ready) -> None:
        """Takes on the limits that the engine found."""
        self.max_model_len = ready.max_model_len
        self.layers = ready.layers
        self._routing = ready.routing
        self._largest = ready.largest
        if not ready.sees:
            self._pictures.lacks_encoder()

    def check_ids(self, ids: Collection[int], field: str) -> None:
        self.sampler.check_ids(ids, field)

    def read(self, text: str, field: str, keep_case: bool = False) -> str:
        """A text as the model is given it: unchanged, unless the model reads DNA."""
        if self.tokenizer.absent:
            raise invalid(field, "should be token ids, under --skip-tokenizer-init")
        return read_dna(text, field, keep_case) if self.traits.reads_dna else text

    def encode(
        self,
        text: str,
        field: str,
        add_special_tokens: bool,
        limit: int | None = None,
        *,
        ids_only: bool = True,
        keep_case: bool = False,
    ) -> EncodedText:
        """Tokenizes a text.

        One far past `limit`, which is the context unless given, is refused before its end is read.
        """
        if len(text) > limits.LONG_TEXT_CHARACTERS:
            lanes.need(lanes.Lane.LONG_TEXT)
        text = self.read(text, field, keep_case)
        try:
            if not self.tokenizer.exceeds(text, limit or self.max_model_len):
                return self.tokenizer.encode(
                    text, add_special_tokens=add_special_tokens, ids_only=ids_only
                )
        except (TypeError, UnicodeError):
            raise invalid(
                field, "is not valid Unicode: it holds half of a surrogate pair"
            ) from None
        if limit:
            raise invalid(field, f"is longer than the limit of {limit} tokens")
        raise prompt_too_long(field, None, self.max_model_len, self.max_model_len)

    def prompt(
        self,
        prompt: str | list[int] | None,
        grammar: str | None,
        add_special_tokens: bool = True,
        embeds: Any = None,
        placeholder: int | None = None,
        *,
        keep_case: bool = False,
        truncation: Truncation | None = None,
    ) -> Prompt:
        """The prompt of a completion, from a text or token ids.

        `embeds` take the places of its `placeholder` tokens. Without a prompt, they are all of it.
        """
        if embeds is None and placeholder is not None:
            raise invalid("placeholder_token_id", f"needs {EMBEDS}")
        if embeds is not None and truncation is not None:
            raise invalid("truncate_prompt_tokens", f"cannot be combined with {EMBEDS}")
        rows = None if embeds is None else rows_of(embeds, self.hidden_size, self._largest)
        if rows is not None and not prompt and placeholder is None:
            # Penalties and drafts need an id at every position. This is one that a model hardly
            # ever generates.
            unused = self.tokenizer.special_ids - self.sampler.eos_ids
            filler = min((token for token in unused if token < self.vocab_size), default=0)
            return Prompt(
                [filler] * len(rows), EMBEDS, grammar, embeds=Embeds(rows.tobytes(), filler)
            )
        if prompt is None:
            # The rest is vLLM's wording, which its clients' tests look for.
            advice = f"Either prompt or {EMBEDS} must be provided and non-empty."
            raise invalid("prompt", f"is required. {advice}")
        if isinstance(prompt, str):
            limit = limits.TOKENIZED if truncation else None
            encoding = self.encode(prompt, "prompt", add_special_tokens, limit, keep_case=keep_case)
            tokens = encoding.ids
        else:
            encoding, tokens = None, prompt
        if rows is None:
            return _truncated(Prompt(tokens, "prompt", grammar), encoding, truncation)
        if placeholder is None:
            raise invalid(
                "placeholder_token_id", f"is required when there is both a prompt and {EMBEDS}"
            )
        self.check_ids([placeholder], "placeholder_token_id")
        if (count := tokens.count(placeholder)) != len(rows):
            raise invalid(
                EMBEDS,
                f"has {len(rows)} rows, but the prompt has {count} of the placeholder "
                f"{placeholder}",
            )
        return Prompt(tokens, "prompt", grammar, embeds=Embeds(rows.tobytes(), placeholder))

    def encode_chat(
        self, chat: Conversation, limit: int | None = None, salt: str | None = None
    ) -> tuple[RenderedChat, EncodedText, Expansion]:
        """A conversation as the text of its prompt, that text's tokens, and its pictures' share.

        `limit` is as for `encode`.
        """
        marks = self._pictures.mark(chat, salt)
        rendered, pictures = marks.resolve(self._chat_templates.render(chat, marks))
        encoding = self.encode(
            rendered.text, "messages", chat.add_special_tokens, limit, ids_only=False
        )
        expansion = Expansion(encoding, pictures)
        if pictures and expansion.length > limits.TOKENIZED:
            if limit:
                raise invalid("messages", f"is longer than the limit of {limit} tokens")
            most = self.max_model_len
            raise prompt_too_long("messages", expansion.length, most, most)
        return rendered, encoding, expansion

    def chat_prompt(
        self,
        chat: Conversation,
        answer_grammar: str | None,
        params: SamplingFields,
        truncation: Truncation | None = None,
    ) -> Prompt:
        """The prompt of a chat, with its pictures, and the grammar and the syntax of its reply."""
        limit = limits.TOKENIZED if truncation else None
        rendered, encoding, expansion = self.encode_chat(chat, limit, params.cache_salt)
        snapshot_hints = {
            expansion.prefix(bisect_right(range(len(encoding)), place, key=encoding.end_of))
            for place in rendered.snapshot_hints
        }
        grammar = self.grammars.for_chat(chat, rendered.form, answer_grammar)
        syntax = Syntax(
            rendered.reasoning,
            rendered.form,
            tuple(self.grammars.functions(chat, rendered.form)),
            chat.single_call,
            _constraint(chat, answer_grammar, grammar),
            rendered.needs_content,
        )
        prompt = Prompt(
            tokens=expansion.of(encoding.ids),
            field="messages",
            grammar=grammar,
            snapshot_hints=tuple(sorted(snapshot_hints - {0})),
            syntax=syntax,
            thinking_budget=rendered.budget,
            text=rendered.text,
        )
        if not expansion.pictures:
            return _truncated(prompt, encoding, truncation)

        if truncation and expansion.length > truncation.length:
            raise invalid("truncate_prompt_tokens", "cannot shorten a conversation that has images")
        # Decoding is slow, so it comes after every limit.
        if params.n * sum(len(shown.file) for shown in expansion.pictures) > limits.PICTURES_BYTES:
            problem = f"with n, their images come to over {limits.PICTURES_BYTES >> 20} MiB"
            raise invalid("messages", f"{problem}; split the request")
        self._max_tokens(prompt, params, clamp=True)
        pictures = self._pictures.decode(expansion.pictures, params.cache_salt)
        if pictures is None:
            return self.chat_prompt(chat, answer_grammar, params, truncation)
        return replace(prompt, pictures=pictures)

    def choices(
        self,
        prompts: Sequence[Prompt],
        params: SamplingFields,
        *,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        logprob_token_ids: Sequence[int] = (),
        clamp: bool = False,
    ) -> list[Choice]:
        """The sequences to generate: `n` for each prompt, in order.

        With `clamp`, a `max_tokens` that overruns the context is cut to fit.
        """
        _check_size(prompts, params.n, prompt_logprobs)
        common = self.sampler.resolve(params, logprobs, prompt_logprobs, logprob_token_ids)
        priority = params.priority if self.options.scheduling_policy == "priority" else 0
        choices: list[Choice] = []
        for prompt in prompts:
            self.check_ids(prompt.tokens, prompt.field)
            max_tokens = self._max_tokens(prompt, params, clamp)
            reasoning = self._reasoning(prompt, params, max_tokens)
            hidden = self._hidden_ids(prompt, params)
            for number in range(params.n):
                seed = self.sampler.seed_of(params, number)
                request = NewRequest(
                    id=next(self._ids),
                    prompt=prompt.tokens,
                    sampling=structs.replace(common, max_tokens=max_tokens, seed=seed),
                    grammar=prompt.grammar,
                    reasoning=reasoning,
                    snapshot_hints=prompt.snapshot_hints,
                    cache_salt=params.cache_salt,
                    embeds=prompt.embeds,
                    pictures=without_pixels(prompt.pictures) if number else prompt.pictures,
                    priority=priority,
                )
                detokenizer = Detokenizer(
                    self.tokenizer, [] if prompt.syntax else prompt.tokens[-4:], hidden
                )
                parser = OutputParser(prompt.syntax) if prompt.syntax else None
                choices.append(Choice(len(choices), request, params, detokenizer, parser))
                self._ask_for_routes(choices[-1], params.routed_experts_prompt_start)
        return choices

    def _ask_for_routes(self, choice: Choice, start: int) -> None:
        if self._routing is None:
            return
        if start > (length := len(choice.request.prompt)):
            raise invalid("routed_experts_prompt_start", f"is past the prompt's {length} tokens")
        choice.request.routes_from = min(start, length - 1)
        choice.routed_experts = RoutedExperts(self._routing, length, start)

    def _max_tokens(self, prompt: Prompt, params: SamplingFields, clamp: bool) -> int:
        length, wanted = len(prompt.tokens), params.max_tokens
        room = self.max_model_len - length
        if not length:
            raise invalid(prompt.field, "has no tokens")
        if length > (most := self.max_model_len - (wanted != 0)):
            raise prompt_too_long(prompt.field, length, most, self.max_model_len)
        if wanted is None:
            wanted = min(room, self.sampler.defaults.max_tokens or room)
        wanted = min(wanted, self.sampler.most_tokens or wanted)
        if wanted > room and not clamp:
            raise output_too_long(wanted, length, self.max_model_len)
        if params.min_tokens > min(wanted, room):
            raise invalid(
                "min_tokens", f"is more than the {min(wanted, room)} tokens that may be generated"
            )
        return min(wanted, room)

    def _reasoning(
        self, prompt: Prompt, params: SamplingFields, max_tokens: int
    ) -> Reasoning | None:
        syntax, budget = prompt.syntax, params.thinking_token_budget
        if syntax is None and budget is not None:
            raise invalid("thinking_token_budget", "needs a chat")
        if syntax is None or syntax.reasoning == "absent":
            return None
        optional = syntax.reasoning == "possible"
        if optional and syntax.constrained:  # the grammar starts at once, with the answer
            return None
        if budget is None:
            budget = prompt.thinking_budget
            # An answer was promised, so the reasoning must leave room for it.
            if syntax.constrained:
                most = max(0, max_tokens - max(256, max_tokens // 4))
                budget = most if budget is None else min(budget, most)
        # Where a call may start inside the reasoning, any grammar covers the reasoning too.
        form = None if syntax.constrained else syntax.form
        opener = form.opener if form else ""
        if budget is None and (optional or opener or not prompt.grammar):
            return None

        def ids(tag: str) -> tuple[int, ...]:
            return tuple(self.tokenizer.encode(tag).ids)

        return Reasoning(
            end=ids(END_THINK),
            budget=budget,
            opener=ids(opener),
            leads=form.leads if form else (),
            start=ids(THINK) if optional else (),
        )

    def _hidden_ids(self, prompt: Prompt, params: SamplingFields) -> frozenset[int]:
        """Special tokens are left out of the text, except the tags that the parser reads."""
        if not params.skip_special_tokens:
            return frozenset()
        if prompt.syntax is None:
            return self.tokenizer.special_ids
        form = prompt.syntax.form
        tags = (THINK, END_THINK, *((form.opener, form.closer) if form else ()))
        return self.tokenizer.special_ids - {self.tokenizer.added_ids.get(tag) for tag in tags}


def _load_tokenizer(options: EngineOptions, source: ModelSource) -> Tokenizer:
    if options.skip_tokenizer_init:
        return Tokenizer.empty()
    if source.traits.tokenizer == "bytes":
        return Tokenizer.of_bytes()
    if source.folder is not None and (source.folder / "tokenizer.json").is_file():
        return Tokenizer.load(source.folder)
    if options.load_format == "dummy":
        return Tokenizer.generate(source.vocab_size)
    raise PlaitError(f"{options.model} has no tokenizer.json")


def _bos_id(source: ModelSource, tokenizer: Tokenizer) -> int | None:
    """The tokenizer's BOS token, or else the config's."""
    name = tokenizer.named_tokens.get("bos_token")
    token = tokenizer.backend.token_to_id(name) if name else None
    if token is None:
        token = source.config.get("bos_token_id")
    return token if type(token) is int else None


def _truncated(
    prompt: Prompt, encoding: EncodedText | None, truncation: Truncation | None
) -> Prompt:
    """`encoding` is the one that gave the prompt's tokens, if they came from a text."""
    if truncation is None or len(prompt.tokens) <= truncation.length:
        return prompt
    tokens, added = truncation.cut(prompt.tokens, encoding.special_tokens_mask if encoding else ())
    return replace(prompt, tokens=tokens, added=added, snapshot_hints=())


def _constraint(
    chat: Conversation, answer_grammar: str | None, grammar: str | None
) -> Literal["call", "answer", "strict"] | None:
    """What a chat's grammar holds the reply to."""
    if chat.must_call:
        return "call"
    if answer_grammar:
        return "answer"
    return "strict" if grammar else None


def _check_size(prompts: Sequence[Prompt], n: int, prompt_logprobs: int | None) -> None:
    """Each choice carries its own prompt and grammar, and may bring back every token's logprobs."""
    size = sum(
        len(prompt.tokens) * (1 + (prompt_logprobs or 0)) + len(prompt.grammar or "") // 4
        for prompt in prompts
    )
    if n * size > limits.PROMPT_TOKENS:
        problem = f"with n, scores and any grammar, comes to over {limits.PROMPT_TOKENS} tokens"
        raise invalid(prompts[0].field, f"{problem}; split the request")
    embedded = sum(len(prompt.embeds.rows) for prompt in prompts if prompt.embeds)
    if n * embedded > limits.EMBEDS_BYTES:
        problem = f"with n, comes to over {limits.EMBEDS_BYTES >> 20} MiB of float32"
        raise invalid(EMBEDS, f"{problem}; split the request")
    if prompt_logprobs is not None and any(prompt.field == EMBEDS for prompt in prompts):
        raise invalid(EMBEDS, "alone has no tokens to score")
