from mamba2_npu.hf.loading import byte_tokenizer

from ..hf.tiny import tiny_hybrid

HYBRIDS = {
    "bamba": {},
    "falcon_h1": {},
    "granite": {},
    "nemotron_h": {},
    "zamba2": {"layers_block_type": ["mamba", "hybrid", "hybrid"]},  # two layers that share one attention
}


def save_hybrid(family, folder):
    special = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256}
    tiny_hybrid(family, vocab_size=257, **special, **HYBRIDS[family]).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
