"""Running a model through the decoder, as the engine does, and comparing that with the model's own forward."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mamba2_npu.backends.graphs import is_recording
from mamba2_npu.decoder.batch import Chunk
from mamba2_npu.decoder.cache import PAGE_SIZE
from mamba2_npu.engine.runner import Runner
from tests.engine.support import prompt

TEXTS = [prompt(PAGE_SIZE + 9, 1), prompt(7, 2), prompt(12, 3)]
SLOTS, TABLES = [2, 0, 3], [[3, 1], [0], [2]]
# Each step's decoded tokens, then its prompts' chunks, as (text, length).
STEPS = [
    ([], [(0, 40), (1, 1), (2, 3)]),
    ([1], [(0, PAGE_SIZE - 38), (2, 2)]),
    *[([0, 1, 2], [])] * 4,
    ([1], [(2, 3), (0, 1)]),
    *[([0], [])] * 2,
]


class OnlyKernels(TorchDispatchMode):
    """A CPU's graph would leave out any op of torch's that computes from an activation."""

    def __init__(self):
        super().__init__()
        self.scratch = {}  # kept alive, or another tensor could get one of their addresses

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if is_recording() and op.namespace == "aten":
            if op is torch.ops.aten.empty.memory_format and result.dtype == torch.uint8:
                self.scratch[result.data_ptr()] = result
            elif not op.is_view and "empty" not in op.__name__:
                tensors = (arg for arg in args if type(arg) is torch.Tensor)
                assert not any(each.untyped_storage().data_ptr() in self.scratch for each in tensors), op
        return result


@torch.no_grad()
def decoded_logits(model, graphs=True, texts=TEXTS, mixed=None, adapters=(0, 0, 0)):
    """Each text's logits [T, V], from steps that mix prompts and decoded tokens; and the runner."""
    runner = Runner(model, 4, graphs, mixed)
    runner.prepare()
    runner.cache.reserve(4, 4)
    for layer in runner.cache.layers:
        for name in layer.keys() & {"keys", "values"}:
            layer[name].fill_(torch.nan)  # as a page that another request has given back may be
    done, logits = [0] * len(texts), [[] for _ in texts]
    for decodes, prompts in STEPS:
        parts = [*((text, 1) for text in decodes), *prompts]
        chunks = [Chunk(texts[i][done[i] : done[i] + n], SLOTS[i], done[i], TABLES[i], adapters[i]) for i, n in parts]
        hidden, first = runner.step(chunks, len(decodes))
        rows = (
            first.clone() if not prompts else runner.logits(hidden, [adapters[i] for i, n in parts for _ in range(n)])
        )
        if decodes:
            torch.testing.assert_close(first, rows[: len(decodes)], rtol=0.02, atol=0.05, equal_nan=True)
        for (text, length), part in zip(parts, rows.split([length for _, length in parts]), strict=True):
            logits[text].append(part)
            done[text] += length
    assert done == list(map(len, texts))
    return [torch.cat(parts) for parts in logits], runner


@torch.no_grad()
def own_logits(model):
    return [model(torch.tensor([text])).logits[0] for text in TEXTS]


def assert_like_its_forward(model, tolerance=3e-5, reference=None, captured=True):
    """With and without graphs."""
    expected = own_logits(model if reference is None else reference)
    for graphs in (True, False):
        actual, runner = decoded_logits(model, graphs)
        assert runner.graph_batch_sizes == ((1, 3) if graphs and captured else ())
        for ours, theirs in zip(actual, expected, strict=True):
            torch.testing.assert_close(
                ours.to(theirs.dtype), theirs, rtol=0, atol=tolerance * theirs.abs().max().item()
            )
