"""Grammars for structured output and for forced tool calls, checked here so that the engine meets only sound ones."""

import json
import re
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, gbnf_to_lark, regex_to_lark

from plait.errors import RequestError
from plait.server import limits, trial
from plait.server.brief import brief
from plait.server.conversation import Conversation
from plait.server.params import StructuredOutputs
from plait.server.parsing.forms import CallForm
from plait.server.parsing.lark import json_value, literal
from plait.server.schema import invalid
from plait.server.tokenizer import Tokenizer

_TRIAL_FROM = 2048  # characters; a shorter grammar has no room for a chain that could overflow the stack

# A grammar cannot make a model end a string, and one that has never seen a tool call writes on until max_tokens.
# Such a model gives itself away at once: after the opening tag it writes something that starts no form of call.
# A forced call lets it, and then holds it to one call with brief values. A trained model's values stay unbounded.
_STRAY = r"STRAY: /[ \n]{0,2}([^\s<{\[]|<[^f<{\[])/"


class Grammars:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._added_ids = tokenizer.added_ids
        self._trial = lru_cache(maxsize=32)(self._run_trial)  # agents send the same tools with every request
        self._vocabulary: LLTokenizer | None = None
        self._obstacle = "the model has no tokenizer.json"
        if not tokenizer.generated:
            try:
                self._vocabulary = LLTokenizer(tokenizer.backend.to_str(), eos_token=tokenizer.eos_id, slices=[])
            except ValueError as error:
                self._obstacle = f"llguidance cannot use the model's tokenizer ({error})"

    def for_answer(self, wanted: StructuredOutputs | None, field: str) -> str | None:
        if wanted is None:
            return None
        if len(wanted.model_dump_json()) > limits.GRAMMAR_CHARACTERS:
            raise invalid(field, f"is longer than the limit of {limits.GRAMMAR_CHARACTERS} characters")
        try:
            lark = _lark(wanted)
        except Exception as error:  # the GBNF converter raises nothing narrower
            raise invalid(field, f"cannot be read: {error}") from None
        return self._checked(field, [{"name": "answer", "lark_grammar": lark}])

    def for_chat(self, chat: Conversation, form: CallForm | None, answer: str | None) -> str | None:
        """A forced call; or the choice between calls and `answer`; or, with strict tools, free text and then calls."""
        functions = chat.callable_functions
        if not functions or not (chat.must_call or answer or any(function.strict for function in functions)):
            return answer
        assert form is not None
        schemas = {f.name: f.parameters if f.strict or chat.must_call else None for f in functions}
        if len(json.dumps(schemas)) > limits.GRAMMAR_CHARACTERS:
            raise invalid("tools", f"their schemas are longer than the limit of {limits.GRAMMAR_CHARACTERS} characters")
        opener, closer = self._tag(form.opener), self._tag(form.closer)
        more = rf'("\n" {opener} body {closer})*' if form.repeats and not chat.single_call else ""
        rules = [rf'calls: body {closer} {more} "\n"?', *form.rules("body", schemas, chat.single_call)]
        # A form may take a schema apart, so each is also checked whole.
        if whole := [json_value({**schema, "type": "object"}) for schema in schemas.values() if schema]:
            self._checked("tools", [{"lark_grammar": f"start: {' | '.join(whole)}"}])
        others = []
        if chat.must_call:
            with suppress(RequestError):  # no brief call fits
                short = {name: brief({**(schema or {}), "type": "object"}) for name, schema in schemas.items()}
                start = rf'"\n"? {opener} (calls | STRAY brief {closer})'
                return self._for_tools(start, [*rules, _STRAY, *form.rules("brief", short, True)], [])
            start = rf'"\n"? {opener} calls'
        elif answer:
            start = rf'"\n"? {opener} calls | @answer'
            others = json.loads(answer)["grammars"]
        elif form.opener in self._added_ids:
            start = f"PROSE? ({opener} calls)?"
            rules.append(f"PROSE: /(?s:.+)/ & ~/(?s:.*){form.opener}(?s:.*)/")
        else:
            start = "PROSE | lead calls"
            rules += ["PROSE: /(?s:.*)/", f"lead[lazy]: PROSE {opener}"]
        return self._for_tools(start, rules, others)

    def _for_tools(self, start: str, rules: list[str], others: list[dict[str, Any]]) -> str:
        lark = "\n".join(dict.fromkeys([f"start: {start}", *rules]))
        return self._checked("tools", [{"lark_grammar": lark}, *others])

    def _tag(self, tag: str) -> str:
        """To llguidance, an added token is never text."""
        return f"<[{self._added_ids[tag]}]>" if tag in self._added_ids else literal(tag)

    def _checked(self, field: str, grammars: list[dict[str, Any]]) -> str:
        if self._vocabulary is None:
            raise invalid(field, f"cannot be enforced: {self._obstacle}")
        grammar = json.dumps({"grammars": grammars})
        if len(grammar) >= _TRIAL_FROM and (problem := self._trial(grammar, self._vocabulary.vocab_size)):
            raise invalid(field, f"cannot be enforced: {problem}")
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise invalid(field, f"cannot be enforced: {_gist(problem)}")
        return grammar

    def _run_trial(self, grammar: str, vocab_size: int) -> str | None:
        """What went fatally wrong, if anything. A tokenizer of bytes and the added tokens starts quickly."""
        small = Tokenizer.generate(256).backend
        small.add_special_tokens(list(self._added_ids))
        given = json.dumps([small.to_str(), max(vocab_size, small.get_vocab_size()), grammar]).encode()
        command = [sys.executable, "-P", trial.__file__]  # its complaints may quote the grammar, so are not logged
        try:
            ended = subprocess.run(command, input=given, capture_output=True, timeout=limits.GRAMMAR_SECONDS)
        except subprocess.TimeoutExpired:
            return f"it takes over {limits.GRAMMAR_SECONDS} s to compile"
        return "it is too deep: its definitions or properties form too long a chain" if ended.returncode else None


def _lark(wanted: StructuredOutputs) -> str:
    if wanted.grammar is not None:
        return gbnf_to_lark.any_to_lark(wanted.grammar)
    if wanted.regex is not None:
        return f"start: /{regex_to_lark(wanted.regex, 'dw')}/"
    if wanted.choice is not None:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, wanted.choice))}"
    if wanted.json_ is None:
        return f"start: {json_value({'type': 'object'})}"
    return f"start: {json_value(json.loads(wanted.json_) if isinstance(wanted.json_, str) else wanted.json_)}"


def _gist(problem: str) -> str:
    """llguidance's message without its listing of the grammar."""
    problem = problem.replace("NoExtensionBias", "no text satisfies it").replace("<non-verbose/>", "")
    lines = [line.strip() for line in problem.splitlines() if not line.lstrip(" 0123456789").startswith("|")]
    return re.sub(r"^at \d+\(\d+\): | \^$", "", " ".join(lines).strip())[:500]
