"""`plait.LLM`: offline batches, through the same engine and the same text side as the server.

It turns each call's arguments into choices or a control message, which its `Session` then runs.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from plait.from_vllm.keywords import read_keywords
from plait.inputs import Given, PromptType, Tokenizing, read_prompts, read_sequences
from plait.model.loading.source import ModelSource
from plait.model.update.given import NamedTensors
from plait.outputs import CompletionOutput, OutputWriter, RequestOutput
from plait.scheduler.control import messages as control
from plait.server.embeddings import Embedding, EmbedFields
from plait.server.engine_client.session import Session
from plait.server.frontend import Frontend, Prompt
from plait.server.schemas.base import Schema, invalid
from plait.server.schemas.conversation import Conversation
from plait.server.schemas.sampling import SamplingParams
from plait.server.scoring import Score, ScoreFields, Scoring
from plait.server.text.choice import Choice, Delta
from plait.server.text.hf_tokenizer import as_transformers
from plait.server.text.truncation import Truncation

__all__ = ["LLM", "CompletionOutput", "RequestOutput"]

Fields = TypeVar("Fields", bound=Schema)
Params = SamplingParams | Sequence[SamplingParams] | None
Version = str | int | None  # the label of new weights; by default, the count of updates


class LLM:
    """A model, in this process if it has one rank.

    `options` are the engine flags of `plait serve`, with underscores, or the keywords of vLLM's.

    Several ranks run in processes of their own. `close`, the end of a `with` block, or the end of
    this object or this process frees them and the model's memory.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | None = None, **options: Any
    ) -> None:
        engine_options, _ = read_keywords(model, options)
        source = ModelSource.open(engine_options)
        engine_options = source.pin(engine_options)
        if engine_options.max_token_gap == "auto":  # replies come whole, so no stream waits
            engine_options = replace(engine_options, max_token_gap="off")
        # The caller is the only client, and may bring any template.
        trusting = replace(engine_options, trust_request_chat_template=True)
        self._frontend = Frontend(trusting, source, chat_template)
        self._session = Session(engine_options)
        self._frontend.adopt(self._session.ready)
        self._tokenizer: Any = None  # made by the first `get_tokenizer`

    def close(self) -> None:
        """Frees the model's memory and ends its ranks. Closing twice does no harm."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def get_tokenizer(self) -> Any:
        """The model's tokenizer and chat template, as a tokenizer of transformers."""
        if self._tokenizer is None:
            frontend = self._frontend
            templates = {name: template.source for name, template in frontend.templates.items()}
            self._tokenizer = as_transformers(frontend.tokenizer, templates, frontend.max_model_len)
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json asks for, to use or to change."""
        return self._frontend.sampler.default_params()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        keep_case: bool = False,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Continue one prompt or many. Results come in the order of the prompts.

        Each is a text, token ids, or one of the mappings of `plait.inputs`. `sampling_params` and
        `priority` are one for all, or one for each; a lower priority is served first. `keep_case`
        stops a DNA model's prompts from being upper-cased.
        """
        given, tokenizing = read_prompts(prompts), Tokenizing.of(tokenization_kwargs)
        params = sampling_params or SamplingParams()
        params = _for_each(params, len(given), priority, tokenizing, lora_request)
        params = [
            each.model_copy(update={"cache_salt": parts.cache_salt}) if parts.cache_salt else each
            for parts, each in zip(given, params, strict=True)
        ]
        prepared = []
        for parts, each, grammar in zip(given, params, self._grammars(params), strict=True):
            prompt = self._frontend.prompt(
                parts.given,
                grammar,
                tokenizing.add_special_tokens is not False,
                parts.embeds,
                parts.placeholder,
                keep_case=keep_case,
                truncation=Truncation.of(each, self._frontend.max_model_len),
            )
            prepared.append(replace(prompt, text=parts.text))
        return self._run(prepared, params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: None = None,
        chat_template_content_format: Literal["auto", "string"] = "auto",
        **fields: Any,
    ) -> list[RequestOutput]:
        """Reply to one conversation or many.

        Without `sampling_params`, a reply runs until the model ends it. `fields` are those of a
        chat request that shape the prompt: `tools`, `chat_template_kwargs` and so on.
        """
        if unknown := sorted(fields.keys() - Conversation.model_fields.keys()):
            raise invalid(
                unknown[0], "is not a field of a conversation; sampling goes in SamplingParams"
            )
        if chat_template_content_format not in ("auto", "string"):
            raise invalid("chat_template_content_format", "a template is given content as a string")
        tokenizing = Tokenizing.of(tokenization_kwargs)
        fields.setdefault("add_special_tokens", tokenizing.add_special_tokens)

        batch = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        params = sampling_params or SamplingParams(max_tokens=None)
        params = _for_each(params, len(batch), priority, tokenizing, lora_request)
        prepared = [
            self._frontend.chat_prompt(
                Conversation.parse({"messages": turns, **fields}),
                grammar,
                each,
                Truncation.of(each, self._frontend.max_model_len),
            )
            for turns, each, grammar in zip(batch, params, self._grammars(params), strict=True)
        ]
        return self._run(prepared, params, use_tqdm)

    def score(
        self, sequences: Given | Sequence[Given], *, use_tqdm: bool = True, **fields: Any
    ) -> list[Score]:
        """The log-likelihood of one sequence or many, each a text or token ids.

        Shared prefixes are computed once.

        `fields` are those of /v1/score: `reduce`, `prepend_bos`, `average_reverse_complement` and
        `per_token`.
        """
        scoring = Scoring(
            self._frontend, read_sequences(sequences, "sequences"), _parsed(ScoreFields, fields)
        )
        self._session.run(scoring.choices, "Scoring", use_tqdm)
        return scoring.scores()

    def embed(
        self, inputs: Given | Sequence[Given], *, use_tqdm: bool = True, **fields: Any
    ) -> list[NDArray[np.float32]]:
        """An array for each input: [hidden], or [tokens, hidden] with no pooling.

        `fields` are those of /v1/embeddings: `layer` and `pooling`. The layer "logits" has the
        vocabulary's width.
        """
        embedding = Embedding(
            self._frontend, read_sequences(inputs, "input"), _parsed(EmbedFields, fields)
        )
        self._session.run(embedding.choices, "Embedding", use_tqdm)
        return embedding.vectors()

    # Control

    @property
    def weight_version(self) -> str:
        return self._session.status.version

    def update_weights(
        self, tensors: NamedTensors | Mapping[str, Any], version: Version = None
    ) -> None:
        """Replace some or all weights, given as names with whole tensors on any device.

        A name is the checkpoint's, or that of transformers' model in memory. All are checked before
        any is written, so the tensors must stay unchanged until this returns.
        """
        pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
        self._session.load_tensors(pairs, _label(version))

    def update_weights_from_disk(
        self, model: str | os.PathLike[str], version: Version = None
    ) -> None:
        """Serve another checkpoint of the same model."""
        self._session.control(control.LoadCheckpoint(os.fspath(model), version=_label(version)))

    def load_adapter(self, adapter: str | os.PathLike[str] | None, version: Version = None) -> None:
        """Merge a LoRA adapter in place of any other. With None, serve the base alone."""
        name = None if adapter is None else os.fspath(adapter)
        self._session.control(control.LoadAdapter(name, version=_label(version)))

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forget cached prefixes; with `reset_connector`, those in `cache_dir` too."""
        self._session.control(control.ResetCache(folder=reset_connector))
        return True

    def pause(self) -> None:
        """Refuse to generate until `resume`."""
        self._session.control(control.Pause())

    def resume(self) -> None:
        self._session.control(control.Resume())

    def sleep(self, level: int = 1) -> None:
        """Give the GPU's memory back. The weights wait in host memory, and the cache is lost."""
        if level not in control.SLEEP_LEVELS:
            raise invalid("level", "should be 0, 1 or 2")
        self._session.control(control.Sleep(control.SLEEP_LEVELS[level]))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take the memory again: all of it, or that of "weights" or "kv_cache"."""
        if tags and not set(tags) <= {*control.MEMORIES, "scheduling"}:
            raise invalid("tags", f"should be a list of {' or '.join(control.MEMORIES)}")
        memories = tuple(each for each in control.MEMORIES if not tags or each in tags)
        self._session.control(control.Wake(memories))

    def is_sleeping(self) -> bool:
        return self._session.status.sleeping

    # From prompts to results

    def _grammars(self, params: list[SamplingParams]) -> list[str | None]:
        distinct = {id(each): each.structured_outputs for each in params}
        made = {
            key: self._frontend.grammars.for_answer(wanted, "structured_outputs")
            for key, wanted in distinct.items()
        }
        return [made[id(each)] for each in params]

    def _run(
        self, prompts: list[Prompt], params: list[SamplingParams], show: bool
    ) -> list[RequestOutput]:
        groups = list(map(self._choices, prompts, params))
        choices = [choice for group in groups for choice in group]
        deltas = self._session.run(choices, "Generating", show)
        results = []
        for prompt, each, group in zip(prompts, params, groups, strict=True):
            writer = OutputWriter(prompt, self._frontend.tokenizer if each.detokenize else None)
            results.append(writer.result({choice: Delta.join(deltas[choice]) for choice in group}))
        return results

    def _choices(self, prompt: Prompt, params: SamplingParams) -> list[Choice]:
        count = self._frontend.sampler.alternatives
        choices = self._frontend.choices(
            [prompt],
            params,
            logprobs=count(params.logprobs, "logprobs"),
            prompt_logprobs=count(params.prompt_logprobs, "prompt_logprobs"),
            logprob_token_ids=params.logprob_token_ids,
            clamp=True,
        )
        for choice in choices:  # the scheduler gives a whole group one priority
            choice.request.group = choice.request.priority = params.priority
        return choices


def _label(version: Version) -> str | None:
    return None if version is None else str(version)


def _parsed(schema: type[Fields], fields: dict[str, Any]) -> Fields:
    if unknown := sorted(fields.keys() - schema.model_fields.keys()):
        raise invalid(unknown[0], f"is not one of {', '.join(schema.model_fields)}")
    return schema.parse(fields)


def _for_each(
    params: SamplingParams | Sequence[SamplingParams],
    count: int,
    priority: int | Sequence[int] | None,
    tokenizing: Tokenizing,
    lora_request: object,
) -> list[SamplingParams]:
    """Each prompt's parameters, with what the call's other arguments add to them."""
    if lora_request is not None:
        raise invalid("lora_request", "an adapter cannot be chosen for each request")
    each = [params] * count if isinstance(params, SamplingParams) else list(params)
    if len(each) != count or not all(isinstance(one, SamplingParams) for one in each):
        raise invalid(
            "sampling_params",
            f"should be one SamplingParams, or one for each of the {count} prompts",
        )
    priorities = list(priority) if isinstance(priority, Iterable) else [priority] * count
    if len(priorities) != count:
        raise invalid("priority", f"should be one, or one for each of the {count} prompts")

    for index, value in enumerate(priorities):
        if changes := tokenizing.sampling_fields | ({} if value is None else {"priority": value}):
            each[index] = each[index].model_copy()
            for name, change in changes.items():
                setattr(each[index], name, change)
    return each
