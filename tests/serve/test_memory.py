import ctypes
import gc

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from mamba2_npu.hf.tokenizers.tokenizer import turn_off_word_cache


class MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


def test_the_servers_tokenizer_keeps_no_prompts(server):
    if (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        pytest.skip("only glibc 2.33 and later count the bytes that are allocated")
    mallinfo.restype = MallocInfo
    server.service.tokenizer.encode("first")
    gc.collect()
    before = mallinfo().in_use
    for number in range(1000, 1500):
        server.service.tokenizer.encode(f"{number} " * 40)
    assert mallinfo().in_use - before < 500 * 200  # less than their text


def test_a_tokenizer_without_its_cache_is_otherwise_the_same():
    options = {"unk_token": "?", "fuse_unk": True, "byte_fallback": True, "ignore_merges": True}
    model = models.BPE({"?": 0, "a": 1, " ": 2, "a ": 3}, [("a", " ")], **options)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(model), eos_token="<end>")
    stored = tokenizer.backend_tokenizer.to_str()
    turn_off_word_cache(tokenizer)
    assert (tokenizer.backend_tokenizer.to_str(), tokenizer.encode("a xya<end>")) == (stored, [3, 0, 1, 4])
