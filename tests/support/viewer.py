"""An engine stepped by hand, which is given chats with pictures."""

import itertools
from unittest import mock

import pytest
from msgspec.structs import replace

from plait.model.loading.source import ModelSource
from plait.options import EngineOptions
from plait.server.frontend import Frontend
from plait.server.schemas.conversation import Conversation
from plait.server.schemas.sampling import SamplingParams
from tests.support.driver import TOLERANCE, Driver, Reply, values
from tests.support.pictures import PLACEHOLDER, reference_logprobs, user


class Viewer(Driver):
    """A driver of chats, which counts the pictures that it begins to encode."""

    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        settings = EngineOptions(str(folder))
        self.frontend = Frontend(settings, ModelSource.open(settings), None)
        encoder = self.engine.worker.model.encoder
        self.encode = encoder.encode = mock.Mock(wraps=encoder.encode)

    def chat(self, *turns, max_tokens=6, prompt_logprobs=None, **fields):
        """Each turn is a list of texts and images."""
        chat = Conversation.parse({"messages": [user(*turn) for turn in turns]})
        params = SamplingParams(
            max_tokens=max_tokens, ignore_eos=True, logit_bias={PLACEHOLDER: -100}, **fields
        )
        prompt = self.frontend.chat_prompt(chat, None, params)
        (choice,) = self.frontend.choices(
            [prompt], params, logprobs=0, prompt_logprobs=prompt_logprobs
        )
        request = replace(choice.request, id=next(self._ids))
        self.replies[request.id] = reply = Reply(request)
        reply.images = [each for each in itertools.chain(*turns) if not isinstance(each, str)]
        self.engine.submit(request)
        return reply

    def check(self, *replies):
        self.drain()
        for reply in replies:
            prompt = reply.request.prompt
            assert reply.error is None and reply.tokens
            wanted = reference_logprobs(self.folder, prompt + reply.tokens, reply.images)
            assert values(reply.logprobs) == pytest.approx(wanted[len(prompt) - 1 :], abs=TOLERANCE)

    def encoded_by(self, *turns, **fields):
        self.encode.reset_mock()
        self.check(reply := self.chat(*turns, **fields))
        return self.encode.call_count, reply.cached_tokens
