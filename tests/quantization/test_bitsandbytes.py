"""4-bit layers give the same results on a processor with AVX-512 bf16, where bitsandbytes would repack them."""

import pytest
import torch
import transformers

from mamba2_npu import Engine, Mamba2Block, Mamba2ForCausalLM, convert, load_model
from tests.hf.tiny import close, tiny_hybrid, tiny_model, tokens, uncached_greedy

pytestmark = pytest.mark.usefixtures("avx512_bf16")
AUTO = transformers.AutoModelForCausalLM


def stock(folder):
    return AUTO.from_pretrained(folder, device_map="cpu")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """No in_proj has a multiple of 32 outputs."""
    root = tmp_path_factory.mktemp("nf4")
    models = {
        "mamba2": tiny_model(hidden_size=64, head_dim=32, n_groups=1),
        "hybrid": tiny_hybrid("nemotron_h", hidden_size=64),
    }
    for name, model in models.items():
        model.save_pretrained(root / "float")
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        AUTO.from_pretrained(root / "float", quantization_config=config, device_map="cpu").save_pretrained(root / name)
    return root


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("mamba2", lambda folder: load_model(folder, device="cpu")),
        ("mamba2", lambda folder: Mamba2ForCausalLM.from_pretrained(folder, device_map="cpu")),
        ("hybrid", lambda folder: load_model(folder, device="cpu")),
        ("hybrid", lambda folder: convert(stock(folder))),
    ],
)
def test_a_model_generates_and_then_trains(folders, name, load):
    model, ids = load(folders / name), tokens(1, 7)

    def loss_and_gradient():
        loss = model.train()(ids, labels=ids).loss  # nothing is repacked in train mode
        return loss.detach(), torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]

    before = loss_and_gradient()
    with torch.no_grad():
        close(model.eval()(ids, labels=ids).loss, before[0])
    assert model.generate(ids, max_new_tokens=3)[0, 7:].tolist() == uncached_greedy(model, ids[0], 3).tolist()
    torch.testing.assert_close(loss_and_gradient(), before)


@pytest.mark.parametrize(("name", "load"), [("mamba2", str), ("hybrid", str), ("hybrid", stock)])
def test_the_engine(folders, name, load):
    ids = tokens(7)
    with Engine(load(folders / name)) as engine:
        answer = engine.submit(ids, max_new_tokens=3).result(60)
    assert answer == uncached_greedy(load_model(folders / name), ids, 3).tolist()


@torch.no_grad()
def test_a_projection_that_is_put_into_a_block():
    from bitsandbytes.nn import Linear4bit

    block, x = Mamba2Block(64, d_state=8, headdim=32), torch.randn(1, 5, 64)
    block.in_proj = Linear4bit(64, block.in_proj.out_features, bias=False).to("cpu")
    expected = block.train()(x)
    close(block.eval()(x), expected)
