"""The items of a Responses conversation, and the chat messages that they become."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from plait.server.api.responses.tools import (
    CUSTOM_PARAMETER,
    SEARCH_FUNCTION,
    AnyResponsesTool,
    Toolbox,
    function_name,
)
from plait.server.schemas import limits
from plait.server.schemas.base import Schema
from plait.server.schemas.content import ImageUrl, MediaPart, TextPart, flatten

_CHAT_TYPES = {
    "input_image": "image_url",
    "input_file": "file",
    "input_audio": "input_audio",
    "input_video": "video_url",
}


class InputMedia(Schema):
    """An image, a file, a recording or a video."""

    type: Literal["input_image", "input_file", "input_audio", "input_video"]
    image_url: ImageUrl | str | None = None

    def as_part(self, field: str) -> MediaPart:
        part = {"type": _CHAT_TYPES[self.type], "image_url": self.image_url}
        return MediaPart.model_validate(part).translated_from(field)


def _as_parts(
    content: str | list[TextPart | InputMedia], field: str
) -> str | list[TextPart | MediaPart]:
    if isinstance(content, str):
        return content
    return [
        part.as_part(f"{field}[{index}]") if isinstance(part, InputMedia) else part
        for index, part in enumerate(content)
    ]


class InputMessage(Schema):
    """One turn of a conversation."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart | InputMedia]


class TaskPart(Schema):
    """The payload of an agent's message. Only OpenAI's servers encrypt it, so here it is text."""

    type: Literal["encrypted_content"]
    encrypted_content: str


class AgentMessage(Schema):
    """What one of Codex's agents tells another, which reads it as its user's turn."""

    type: Literal["agent_message"]
    content: list[TextPart | TaskPart]

    @property
    def text(self) -> str:
        return "".join(
            part.encrypted_content if isinstance(part, TaskPart) else part.text
            for part in self.content
        )


class ReasoningText(Schema):
    """A part of earlier reasoning, or of its summary."""

    text: str


class InputReasoning(Schema):
    """The reasoning of an earlier turn."""

    type: Literal["reasoning"]
    content: list[ReasoningText] = []
    summary: list[ReasoningText] = []


class InputCall(Schema):
    """An earlier call to a function."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def as_function(self) -> dict[str, Any]:
        return {"name": function_name(self.name, self.namespace), "arguments": self.arguments}


class InputCustomCall(Schema):
    """An earlier call to a custom tool."""

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def as_function(self) -> dict[str, Any]:
        arguments = {CUSTOM_PARAMETER: self.input}
        return {"name": function_name(self.name, self.namespace), "arguments": arguments}


class InputSearchCall(Schema):
    """An earlier search for tools."""

    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: dict[str, Any] | str = {}

    def as_function(self) -> dict[str, Any]:
        return {"name": SEARCH_FUNCTION, "arguments": self.arguments}


class InputCallOutput(Schema):
    """What a call returned."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | list[TextPart | InputMedia]


class InputTools(Schema):
    """Tools that are offered from here on: a search's result, or the client's addition."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: list[AnyResponsesTool] = Field(max_length=limits.TOOLS)

    def content(self) -> str:
        names = [function["name"] for _, function in Toolbox([], self.tools).functions]
        return f"These tools are now available: {', '.join(names)}" if names else "None was found."


class InputHostedCall(Schema):
    """The work of a tool that OpenAI's servers ran earlier. It is left out, like the tool."""

    type: Literal[
        "web_search_call",
        "file_search_call",
        "code_interpreter_call",
        "image_generation_call",
        "mcp_list_tools",
        "mcp_call",
    ]


class ItemReference(Schema):
    """An item of a stored response's output."""

    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    """Messages and references may leave their type out."""
    if not isinstance(item, dict) or item.get("type"):
        return item
    is_reference = "id" in item and not item.keys() & {"role", "content"}
    return {**item, "type": "item_reference" if is_reference else "message"}


Call = InputCall | InputCustomCall | InputSearchCall
InputItem = Annotated[
    InputMessage
    | AgentMessage
    | InputReasoning
    | Call
    | InputCallOutput
    | InputTools
    | InputHostedCall
    | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


def as_messages(items: Iterable[InputItem], stored: int = 0) -> list[dict[str, Any]]:
    """The items of one assistant turn (its reasoning, text and calls) make one message.

    The first `stored` of them come from an earlier response.
    """
    messages: list[dict[str, Any]] = []

    def turn() -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "reasoning": [], "tool_calls": []})
        return messages[-1]

    for index, item in enumerate(items):
        field = f"input[{index - stored}]" if index >= stored else f"previous_response_id[{index}]"
        if isinstance(item, InputMessage) and item.role != "assistant":
            content = _as_parts(item.content, f"{field}.content")
            messages.append({"role": item.role, "content": content})
        elif isinstance(item, InputMessage):
            content = _as_parts(item.content, f"{field}.content")
            if flatten(content):
                turn()["content"] += (
                    [TextPart(text=content)] if isinstance(content, str) else content
                )
        elif isinstance(item, AgentMessage):
            messages.append({"role": "user", "content": item.text})
        elif isinstance(item, InputReasoning):
            turn()["reasoning"].append("\n".join(p.text for p in item.content or item.summary))
        elif isinstance(item, Call):
            turn()["tool_calls"].append({"id": item.call_id, "function": item.as_function()})
        elif isinstance(item, InputCallOutput | InputTools) and item.type != "additional_tools":
            output = item.content() if isinstance(item, InputTools) else item.output
            content = _as_parts(output, f"{field}.output")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})

    for message in messages:
        if message["role"] == "assistant":
            if all(isinstance(part, TextPart) for part in message["content"]):
                message["content"] = flatten(message["content"])
            message["reasoning"] = "".join(message["reasoning"])
    return messages
