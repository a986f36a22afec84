"""From a conversation to the text of its prompt, and what that text implies for the output."""

import json
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, Literal

from plait.errors import RequestError
from plait.server.conversation import Conversation
from plait.server.parsing.forms import HERMES, CallForm, form_of
from plait.server.parsing.parser import END_THINK, THINK
from plait.server.schema import invalid
from plait.server.template import ChatTemplate, Message

# For each effort: the template variables that ask for it, and the budget that stands in where a template has none.
_EFFORTS = {
    "minimal": (("low_effort", "medium_effort"), 256),
    "low": (("low_effort", "medium_effort"), 1024),
    "medium": (("medium_effort",), 8192),
}


@dataclass(frozen=True)
class RenderedChat:
    text: str
    revisits: tuple[int, ...]  # in characters: the end of the system prompt, and the start of the generation prompt
    reasoning: Literal["open", "possible", "absent"]
    budget: int | None  # of reasoning tokens, from `reasoning_effort`
    form: CallForm | None


def render_chat(template: ChatTemplate, chat: Conversation) -> RenderedChat:
    messages = [message.for_template() for message in chat.messages]
    if "developer" not in template.source:
        messages = [
            {**message, "role": "system"} if message["role"] == "developer" else message for message in messages
        ]
    tools = [tool.for_template() for tool in chat.tools]
    form = form_of(template.source)
    if "tools" not in template.source and form is None:
        messages, form = _with_tools_as_text(messages, tools), HERMES
    if chat.callable_functions and form is None:
        raise invalid("tools", "this model's chat template writes tool calls in a form that plait does not read")
    if chat.documents and "documents" not in template.source:
        raise invalid("documents", "this model's chat template does not read them")
    switches, budget = _effort(template, chat.reasoning_effort)
    variables = {"tools": tools or None, "documents": chat.documents, **switches, **chat.chat_template_kwargs}

    if chat.continue_final_message:
        text, history = template.render_unfinished(messages, variables), messages[:-1]
    else:
        generation_prompt = chat.add_generation_prompt is not False
        text, history = template.render(messages, variables, add_generation_prompt=generation_prompt), messages
    system = [*messages[: messages[0]["role"] in ("system", "developer")], {"role": "user", "content": "\0"}]
    revisits = tuple(_shared_length(template, start, variables, text) for start in (system, history))

    turn = text[revisits[1] :]  # only the assistant's own turn counts: a user may well write the tags
    reasoning: Literal["open", "possible", "absent"] = "absent"
    if turn.rfind(THINK) > turn.rfind(END_THINK):
        reasoning = "open"
    elif END_THINK in template.source and END_THINK not in turn and not chat.continue_final_message:
        reasoning = "possible"
    if reasoning != "absent" and chat.reasoning_effort == "none" and "enable_thinking" not in chat.chat_template_kwargs:
        # The template has no switch, so the prompt closes the reasoning itself.
        before, _, begun = text.rpartition(THINK) if reasoning == "open" else (text, "", "")
        text = before + THINK + END_THINK + begun.removeprefix("\n")
        reasoning = "absent"
    if reasoning == "possible" and budget is not None:
        problem = f"this model's chat template has no switch for it, and does not open the reasoning with {THINK}"
        raise invalid("reasoning_effort", problem)
    return RenderedChat(text, revisits, reasoning, budget, form if chat.callable_functions else None)


def _effort(template: ChatTemplate, effort: str | None) -> tuple[dict[str, Any], int | None]:
    if effort is None:
        return {}, None
    switches, budget = _EFFORTS.get(effort, ((), None))
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none", **dict.fromkeys(switches, True)}
    return variables, None if any(name in template.source for name in ("reasoning_effort", *switches)) else budget


def _shared_length(template: ChatTemplate, messages: list[Message], variables: dict[str, Any], text: str) -> int:
    """How many characters of `text` a conversation of only `messages` also starts with."""
    try:
        other = template.render(messages, variables, add_generation_prompt=False)
    except RequestError:
        return 0
    return bisect_left(range(1, len(other) + 1), True, key=lambda length: not text.startswith(other[:length]))


def _with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """For a template that knows nothing of tools: they, their calls and their results, as Hermes-style text."""
    rewritten = []
    for message in messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        if message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif calls:
            lines = [message["content"], *(f"{HERMES.opener}\n{call}\n{HERMES.closer}" for call in calls)]
            message = {"role": message["role"], "content": "\n".join(filter(None, lines))}
        rewritten.append(message)
    if not tools:
        return rewritten
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    guide = (
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\nTo call one, write:\n"
        f'{HERMES.opener}\n{{"name": "the_function", "arguments": {{"a_parameter": "its value"}}}}\n{HERMES.closer}'
    )
    if rewritten[0]["role"] == "system":
        guide = f"{rewritten.pop(0)['content']}\n\n{guide}"
    return [{"role": "system", "content": guide}, *rewritten]
