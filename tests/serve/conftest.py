import contextlib
import http.client
import json
import threading
import time

import openai
import pytest
import torch
from transformers import LogitsProcessorList

from mamba2_npu.serve.app import create_app
from mamba2_npu.serve.limits import Limits
from mamba2_npu.serve.listening import bind, http_server, url
from mamba2_npu.serve.service import Service

from ..hf.tiny import tiny_hybrid, tiny_model
from .templates import VOCAB, tokenizer_for

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 30000, "logit_bias": {"97": 100}}


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@torch.no_grad()
def seeded_model(family=None):
    """A model that never chooses a special token, so that it does not stop by itself."""
    torch.manual_seed(0)
    model = tiny_hybrid(family, vocab_size=VOCAB) if family else tiny_model(vocab_size=VOCAB)
    model.lm_head.weight[256:] = model.lm_head.weight[:256].mean(0)
    return model


def scripted(tokens, prompt_length):
    """A logits processor that makes the model say `tokens`."""

    def force(input_ids, scores):
        scores = torch.full_like(scores, -1e9)
        scores[0, tokens[input_ids.shape[1] - prompt_length]] = 0
        return scores

    return force


class Server:
    """The real server on a thread, at a free loopback port."""

    def __init__(
        self,
        stack,
        family="granite",
        model=None,
        special=True,
        api_key=None,
        max_batch=4,
        origins=(),
        options=None,
        **limits,
    ):
        self.model, self.tokenizer = model or seeded_model(), tokenizer_for(family, special)
        self.service = Service(self.model, self.tokenizer, "tiny", Limits(**limits), max_batch, **options or {})
        self.engine, self.prompts, self.script = self.service.engine, [], None
        stack.callback(self.engine.close, cancel=True)
        self._submit, self.engine.submit = self.engine.submit, self._recording_submit
        self.listener = stack.enter_context(bind("127.0.0.1", 0))
        self.listener.listen()
        self.url, self.port = url(self.listener), self.listener.getsockname()[1]
        app = create_app(self.service, api_key, local_only=api_key is None, origins=origins)
        server = http_server(app, self.service.capacity, self.service.metrics.count_response)
        thread = threading.Thread(target=server.run, args=([self.listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(vars(server).update, should_exit=True, force_exit=True)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=api_key if isinstance(api_key, str) else "none", max_retries=0
        )
        stack.callback(self.client.close)

    def _recording_submit(self, ids, **options):
        self.prompts.append(ids)
        if self.script is not None:
            tokens = self.tokenizer.encode(self.script) if isinstance(self.script, str) else self.script
            processors = scripted(tokens, len(ids)), options.get("logits_processor")
            options["logits_processor"] = LogitsProcessorList(filter(None, processors))
        return self._submit(ids, **options)

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(model="tiny", messages=messages, **fields)

    def complete(self, prompt="Hello", **fields):
        return self.client.completions.create(model="tiny", prompt=prompt, **fields)

    def send(self, body, path="/v1/completions", headers=None, method="POST"):
        """The connection, on which the answer has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path, body, {"content-type": "application/json"} | (headers or {}))
        return connection

    def post(self, *arguments, **options):
        with contextlib.closing(self.send(*arguments, **options)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: Server(stack, *arguments, **options)


@pytest.fixture(scope="module")
def _shared_server():
    with contextlib.ExitStack() as stack:
        yield Server(stack)


@pytest.fixture
def server(_shared_server):
    _shared_server.script = None
    _shared_server.engine.clear_cache()
    return _shared_server
