"""An engine under test, and the things that it is asked to do."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from plait.check import texts
from plait.check.comparison import Finding, Passage, Score
from plait.constants import FOLD
from plait.errors import RequestError
from plait.llm import LLM
from plait.options import EngineOptions
from plait.scheduler.messages import Stats
from plait.server.schemas.sampling import SamplingParams

LONGEST_PROMPT = 400
GENERATED = 3 * FOLD  # so that decode folds its tail several times

# Whatever the model's generation_config.json says.
_GREEDY: dict[str, Any] = {
    "temperature": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
_TOOL_CONTEXT = 1024
_CITIES = ["Paris", "Tokyo"]
_WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city today.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": _CITIES}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


class Subject(LLM):
    """An `LLM` that reports the model's own logprobs, and its engine's counters."""

    def __init__(self, options: EngineOptions, chat_template: str | None = None) -> None:
        options = dataclasses.replace(
            options, logprobs_mode="raw_logprobs", max_logprobs=1, skip_tokenizer_init=False
        )
        super().__init__(chat_template=chat_template, **dataclasses.asdict(options))

    @property
    def stats(self) -> Stats:
        return self._session.stats

    def prompts(self) -> list[list[int]]:
        """The built-in texts, cut to fit the context."""
        frontend = self._frontend
        room = max(2, min(LONGEST_PROMPT, frontend.max_model_len - GENERATED - 1))
        return [
            frontend.tokenizer.encode(text, add_special_tokens=True).ids[:room]
            for text in texts.prompts(frontend.traits.reads_dna)
        ]

    def write(self, prompts: Sequence[list[int]], *, score_prompts: bool = True) -> list[Passage]:
        """Continues the prompts greedily, in one batch."""
        params = SamplingParams(
            max_tokens=GENERATED,
            ignore_eos=True,
            logprobs=0,
            prompt_logprobs=0 if score_prompts else None,
            **_GREEDY,
        )
        passages = []
        for prompt, result in zip(prompts, self._complete(prompts, params), strict=True):
            (output,) = result.outputs
            scored = result.prompt_logprobs[1:] if score_prompts else []
            passages.append(
                Passage(
                    prompt,
                    list(output.token_ids),
                    [float(each[token]) for each, token in zip(scored, prompt[1:], strict=False)],
                    [
                        float(each[token])
                        for each, token in zip(output.logprobs, output.token_ids, strict=True)
                    ],
                )
            )
        return passages

    def judge(self, tokens: list[int]) -> list[Score]:
        """The scores of the tokens after the first, from one prefill with nothing beside it."""
        (result,) = self._complete([tokens], SamplingParams(max_tokens=0, prompt_logprobs=1))
        return [
            (float(each[token]), max(map(float, each.values())))
            for each, token in zip(result.prompt_logprobs[1:], tokens[1:], strict=True)
        ]

    def _complete(self, prompts: Sequence[list[int]], params: SamplingParams) -> list[Any]:
        return self.generate(prompts, params, use_tqdm=False)

    def try_chat(self) -> Finding:
        if "default" not in self._frontend.templates:
            return Finding("skipped", "the model has no chat template")
        reply = self._reply([{"role": "user", "content": "What is the capital of France?"}], 24)
        text = (reply.text or reply.reasoning or "").strip()
        return Finding("ok" if text else "FAILED", json.dumps(text[:60]))

    def try_tool_call(self) -> Finding:
        """Forces a call, and then gives the template that call and its result."""
        if not any(template.form for template in self._frontend.templates.values()):
            return Finding("skipped", "the chat template has no tool calls that plait reads")
        if self._frontend.max_model_len < _TOOL_CONTEXT:
            return Finding("skipped", f"it needs a context of {_TOOL_CONTEXT} tokens")
        tools = [{"type": "function", "function": _WEATHER}]
        chat: list[dict[str, Any]] = [{"role": "user", "content": "What is the weather in Paris?"}]
        try:
            reply = self._reply(
                chat, 256, tools=tools, tool_choice="required", parallel_tool_calls=False
            )
            if not reply.tool_calls:
                return Finding("FAILED", f"no call was read from {json.dumps(reply.text[:60])}")
            call = reply.tool_calls[0]
            chat.append({"role": "assistant", "content": "", "tool_calls": [call]})
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": "Sunny"})
            self._reply(chat, 1, tools=tools)
        except RequestError as error:
            return Finding("FAILED", str(error))

        name, arguments = call["function"]["name"], call["function"]["arguments"]
        right = name == _WEATHER["name"] and arguments in [{"city": city} for city in _CITIES]
        return Finding("ok" if right else "FAILED", f"{name}({json.dumps(arguments)})")

    def _reply(self, chat: list[dict[str, Any]], max_tokens: int, **fields: Any) -> Any:
        params = SamplingParams(max_tokens=max_tokens, **_GREEDY)
        (result,) = self.chat(chat, params, use_tqdm=False, reasoning_effort="none", **fields)
        return result.outputs[0]
