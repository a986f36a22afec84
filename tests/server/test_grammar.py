"""What each grammar admits, checked with llguidance on tokens as a model would write them."""

import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from plait.errors import RequestError
from plait.server.conversation import Conversation
from plait.server.grammar import Grammars
from plait.server.params import StructuredOutputs
from plait.server.parsing.blocks import gather
from plait.server.parsing.forms import HERMES, NANO_V2, XML
from plait.server.parsing.parser import OutputParser, Syntax
from plait.server.tokenizer import Tokenizer
from tests.support.serving import tool, xml_call


@pytest.fixture(scope="module")
def grammar_of(checkpoint):
    tokenizer = Tokenizer.load(checkpoint)
    grammars, vocabulary = Grammars(tokenizer), LLTokenizer(str(checkpoint / "tokenizer.json"), eos_token=4)

    def make(form=None, answer=None, **fields):
        chat = Conversation.parse({"messages": [{"role": "user", "content": ""}], **fields})
        grammar = grammars.for_chat(
            chat, form, grammars.for_answer(answer and StructuredOutputs.parse(answer), "answer")
        )

        def admits(text):
            matcher = LLMatcher(vocabulary, grammar, log_level=0)
            return matcher.consume_tokens(tokenizer.encode(text).ids) and matcher.is_accepting()

        return admits

    return make


def written(form, *calls):
    if form is XML:
        return "\n".join(xml_call(name, **arguments) for name, arguments in calls)
    bodies = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    if form is NANO_V2:
        return f"<TOOLCALL>[{', '.join(bodies)}]</TOOLCALL>"
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


LONG, ADD = ("get_time", {"city": "a <b>\n" * 50}), ("add", {"n": 123456})
TOOLS = [tool(), tool("add", n={"type": "integer"})]
FORCED, LONG_ID = {"tool_choice": "required"}, {"type": "string", "pattern": "^a{100}$"}
FORMS = pytest.mark.parametrize("form", [XML, HERMES, NANO_V2], ids=["xml", "hermes", "nano_v2"])


@FORMS
def test_a_forced_call_admits_all_that_a_trained_model_would_write(grammar_of, form):
    admits = grammar_of(form, tools=TOOLS, tool_choice="required")
    assert admits(written(form, LONG)) and admits("\n" + written(form, ADD, LONG))
    for wrong in (("other", {}), ("add", {}), ("add", {"n": "x"}), ("add", {"n": 1, "more": 1})):
        assert not admits(written(form, wrong))
    assert not admits("Hello") and not admits("")


LOOSE = {
    "title": {"type": "string", "minLength": 1, "maxLength": 5000},
    "slug": {"type": "string", "pattern": "^[a-z]+$"},
    "mail": {"type": "string", "format": "email"},
    "size": {"type": ["number", "null"], "exclusiveMinimum": 2000.5},
    "tags": {"type": "array", "minItems": 3},
    "extra": {"type": "object", "required": ["id"], "additionalProperties": {"type": "integer", "maximum": -5000}},
    "either": {"oneOf": [{"type": "string"}, {"type": "object"}]},
    "anything": {},
}


@FORMS
def test_a_model_that_never_closes_a_value_still_ends_its_forced_call(checkpoint, form):
    tokenizer, offered = Tokenizer.load(checkpoint), tool("f", **LOOSE)
    chat = Conversation.parse({"messages": [{"role": "user", "content": ""}], "tools": [offered]} | FORCED)
    vocabulary = LLTokenizer(str(checkpoint / "tokenizer.json"), eos_token=4)
    matcher = LLMatcher(vocabulary, Grammars(tokenizer).for_chat(chat, form, None), log_level=0)
    output, rng = tokenizer.encode(form.opener + "x").ids, random.Random(0)
    assert matcher.consume_tokens(output)
    closing = {token for token in range(384) if set(tokenizer.token_bytes(token)) & set(b'"<]},\n\t ')}
    while not matcher.is_accepting():
        assert len(output) < 1000, tokenizer.decode(output)
        allowed = {token for token, bias in enumerate(matcher.compute_logit_bias()) if bias}
        output.append(rng.choice(sorted(allowed - closing or allowed)))
        assert matcher.consume_token(output[-1])
    parser = OutputParser(Syntax("absent", form, tuple(chat.callable_functions), grammar="call"))
    (call,) = gather(parser.feed(tokenizer.decode(output), last=True))
    jsonschema.validate(json.loads(call.text), offered["function"]["parameters"])


@FORMS
def test_a_forced_call_may_have_no_brief_form(grammar_of, form):
    admits = grammar_of(form, tools=[tool("f", v={"type": "array", "items": LONG_ID, "minItems": 1})], **FORCED)
    assert admits(written(form, ("f", {"v": ["a" * 100]})).replace("'", '"'))


@FORMS
def test_a_named_or_single_call(grammar_of, form):
    named = grammar_of(form, tools=TOOLS, tool_choice={"function": {"name": "add"}})
    assert named(written(form, ADD)) and not named(written(form, LONG))
    single = grammar_of(form, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert single(written(form, ADD)) and not single(written(form, ADD, ADD))


@FORMS
def test_strict_tools_bind_only_calls_to_them(grammar_of, form):
    admits = grammar_of(form, tools=[tool(), tool("add", strict=True, n={"type": "integer"})])
    assert admits("Just <text>.") and admits("") and admits("First,\n" + written(form, ADD))
    assert admits(written(form, ("get_time", {"anything": "x"})))
    assert not admits("First,\n" + written(form, ("add", {"n": "x"})))


@FORMS
def test_tools_beside_a_response_format_admit_either(grammar_of, form):
    admits = grammar_of(form, {"json_object": True}, tools=TOOLS)
    assert admits('{"a": 1}') and admits(written(form, ADD)) and not admits("Hello")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "boolean"}, ["True", "false"], ["yes"]),
        ({"enum": ["a b", 2, None]}, ["a b", "2", "None"], ["a", "3"]),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["<a", "a\nb"], ["a", "<a<b"]),
        ({"type": "string", "pattern": "^a+$"}, ['"aa"'], ['"b"']),
        ({"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]}, ["7", "null"], ["0", "x"]),
        ({"type": "array", "items": {"$ref": "#/$defs/point"}}, ['[{"x": 1}]'], ['[{"x": "a"}]']),
        ({"$ref": "#/$defs/point", "description": "Where."}, ['{"x": 1}'], ["{}"]),
        ({}, ["[1]", '"a"'], ["["]),
    ],
)
def test_xml_values_follow_their_schemas(grammar_of, schema, good, bad):
    offered = tool("f", v=schema)
    point = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
    offered["function"]["parameters"]["$defs"] = {"point": point}
    admits = grammar_of(XML, tools=[offered], tool_choice="required")
    assert [value for value in good + bad if admits(xml_call("f", v=value))] == good


@pytest.mark.parametrize(
    ("answer", "good", "bad"),
    [
        ({"json_object": True}, '{\n  "a": [1, 2],\n  "b": {}\n}', "[1]"),
        ({"json": '{"type": "array", "maxItems": 1}'}, "[1]", "[1, 2]"),
        ({"json": {"type": "array"}}, "[ 1]", "[" + " " * 100 + "1]"),
        ({"regex": r"^\d+/[a-c]$"}, "12/b", "12/d"),
        ({"choice": ["yes", "yes é😀", 'n"o']}, "yes é😀", "no"),
        ({"choice": [f"option {n}" for n in range(1000)]}, "option 999", "option"),
        ({"grammar": 'root ::= "a" root? "b"'}, "aabb", "aab"),
        ({"grammar": 'start: "(" start? ")"'}, "(())", "(()"),
    ],
)
def test_structured_outputs(grammar_of, answer, good, bad):
    admits = grammar_of(answer=answer)
    assert admits(good) and not admits(bad)


@pytest.mark.parametrize(
    "answer",
    [
        {"json": {"type": "strng"}},
        {"json": {"type": "string", "pattern": "("}},
        {"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
        {"json": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"json": {"$ref": "#/$defs/absent"}},
        {"json": {"$ref": "other.json"}},
        {"json": "{"},
        {"json": {"description": "x" * 2**20}},
        {"json": {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(9000)}}},
        {"grammar": "start: <think> <[300]> r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(9000)) + 'r9000: "a"'},
        {"regex": "(?=a)"},
        {"grammar": "start: absent"},
        {"grammar": "root ::= ("},
    ],
)
def test_what_cannot_be_enforced_is_refused(grammar_of, answer):
    with pytest.raises(RequestError, match=r"^answer: ") as raised:
        grammar_of(answer=answer)
    assert len(str(raised.value)) < 600


@FORMS
@pytest.mark.parametrize("schema", [{"type": "strng"}, {"type": "array", "uniqueItems": True}, {"type": 5}, False])
def test_a_forced_tool_that_cannot_be_enforced_is_refused(grammar_of, form, schema):
    with pytest.raises(RequestError, match=r"^tools: "):
        grammar_of(form, tools=[tool("f", v=schema)], tool_choice="required")
