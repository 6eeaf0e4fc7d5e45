"""/v1/completions."""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from ..engine import Request
from ..engine.answer_form import AnswerForm
from ..hf.tokenizers.streaming import Detokenizer
from ..hf.tokenizers.tokenizer import encode_prompt
from .completion import Choice, Completion, Json
from .fields import CompletionFields
from .forms import compiled
from .service import Service, Stops

_DEFAULT_NEW_TOKENS = 16  # OpenAI's


class Echo(NamedTuple):
    """A prompt's text, and where each of its tokens starts in it.

    is_open: its tokens end inside a character, which is left to the answer.
    """

    text: str
    offsets: list[int]
    is_open: bool = False


def _echo(tokenizer: Any, given: str | list[int], ids: list[int]) -> Echo:
    if isinstance(given, str):
        spans = tokenizer(given, return_offsets_mapping=True, verbose=False).offset_mapping or [(0, 0)]
        # Some tokenizers leave a word's space out of its span, so a token starts where the last one ended.
        ends = [0, *accumulate((end for _, end in spans), max)]
        return Echo(given, [min(start, end) if stop else end for (start, stop), end in zip(spans, ends, strict=False)])
    text = Detokenizer(tokenizer, [], skip_special_tokens=False)
    pieces = [text.add(token) for token in ids]
    return Echo("".join(pieces), [0, *accumulate(map(len, pieces[:-1]))], is_open=bool(text.flush()))


class TextChoice(Choice):
    def __init__(
        self, request: Request, service: Service, prompt: list[int], stops: Stops, echo: Echo | None, scored: bool
    ) -> None:
        super().__init__(request)
        self._prompt, self._echo, self._logprobs = prompt, echo, service.logprobs if scored else None
        text = partial(Detokenizer, service.tokenizer, prompt, stops.tokens, keep_open=bool(echo and echo.is_open))
        self._text, self._uncut = text(stops.strings), text()  # the second holds nothing back for a stop string
        self._count, self._offset = 0, len(echo.text) if echo else 0

    def start(self) -> Json | None:
        if self._echo is None:
            return None
        if self._logprobs is None:
            return {"text": self._echo.text}
        logprobs = self._logprobs.for_completion(self._prompt, self.request.prompt_logprobs, self._echo.offsets)
        return {"text": self._echo.text, "logprobs": logprobs}

    def add(self, token: int) -> Json | None:
        text = self._text.add(token)
        if self._logprobs is None:
            return {"text": text} if text else None
        logprobs = self._logprobs.for_completion([token], [self.request.logprobs[self._count]], [self._offset])
        self._count += 1
        self._offset += len(self._uncut.add(token))
        return {"text": text, "logprobs": logprobs}

    def finish(self) -> list[Json]:
        return [{"text": self._text.flush(), "finish_reason": self.request.finish_reason}]

    def whole(self) -> Json:
        chunks = [chunk for chunk in (self.start(), *map(self.add, self.request.tokens), *self.finish()) if chunk]
        choice = chunks[-1] | {"text": "".join(chunk["text"] for chunk in chunks)}
        if self._logprobs is not None:
            keys = self._logprobs.for_completion([], [], [])
            choice["logprobs"] = {key: [x for chunk in chunks[:-1] for x in chunk["logprobs"][key]] for key in keys}
        return choice


def start(service: Service, fields: CompletionFields) -> Completion:
    service.check_choices(fields.n * len(fields.prompt))
    prompts = []
    for given in fields.prompt:
        if isinstance(given, str):
            service.check_length(given, "prompt")
        ids = encode_prompt(service.tokenizer, given) if isinstance(given, str) else service.checked_ids(given)
        prompts.append((ids, service.new_token_limit(len(ids), fields.max_tokens, _DEFAULT_NEW_TOKENS, "prompt")))
    echoes = [
        _echo(service.tokenizer, given, ids) if fields.echo else None
        for given, (ids, _) in zip(fields.prompt, prompts, strict=True)
    ]
    stops, scored = service.stops(fields), fields.logprobs is not None
    content = fields.content()
    requests = service.submit(
        fields,
        prompts,
        stops,
        json_schema=compiled(service, None if content is None else AnswerForm(content)),
        logprobs=fields.logprobs,
        prompt_logprobs=fields.logprobs if fields.echo else None,
    )
    choices = [
        TextChoice(request, service, prompts[index // fields.n][0], stops, echoes[index // fields.n], scored)
        for index, request in enumerate(requests)
    ]
    kinds = ("text_completion", "text_completion")
    return Completion(fields, service.name, kinds, choices, sum(len(ids) for ids, _ in prompts))
