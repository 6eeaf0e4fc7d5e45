"""What `convert` does beyond the mixers: the loss, the experts' adapters, packed attention, casts and caches."""

import copy
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from mamba2_npu import convert, quantize
from mamba2_npu.hf.hybrids import mamba2_mixers
from mamba2_npu.hf.hybrids.masks import DocumentMask

from .tiny import close, gradients, padded, same_gradients, tiny_hybrid, tokens

VOCAB = 67  # no other size
_WIDE = {"hidden_size": 32, "intermediate_size": 32, "num_experts_per_tok": 2}
_MULTIPLIERS = {
    f"{name}_multiplier": 0.5 + index / 3
    for index, name in enumerate(["attention_in", "attention_out", "key", "ssm_in", "ssm_out"])
}
MODELS = {
    "mamba2": ("mamba2", {}),
    "bamba": ("bamba", {}),
    "zamba2": ("zamba2", {}),
    "falcon_h1": ("falcon_h1", {"lm_head_multiplier": 0.3, "mlp_multipliers": [0.7, 1.4]} | _MULTIPLIERS),
    "granite": ("granite", _WIDE | {"num_local_experts": 9, "logits_scaling": 3, "mamba_n_heads": 8}),
    "nemotron_h": (
        "nemotron_h",
        _WIDE
        | {
            "hybrid_override_pattern": "ME*-",
            "n_routed_experts": 9,
            "moe_intermediate_size": 64,
            "moe_shared_expert_intermediate_size": 24,
            "moe_latent_size": 32,
        },
    ),
}
every_model = pytest.mark.parametrize("name", MODELS)
with_experts = pytest.mark.parametrize("name", ["granite", "nemotron_h"])


def pair(name, **changes):
    family, sizes = MODELS[name]
    stock = tiny_hybrid(family, vocab_size=VOCAB, **sizes | changes)
    return stock, convert(copy.deepcopy(stock))


class Shapes(TorchDispatchMode):
    """Of the tensors that ops allocate, and those ops."""

    def __init__(self):
        super().__init__()
        self.seen, self.ops = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.ops.add(func)
        if not func.is_view:
            self.seen |= {tuple(each.shape) for each in tree_leaves(result) if torch.is_tensor(each)}
        return result


def summed_loss(model, documents):
    return sum(
        F.cross_entropy(model(d[None], use_cache=False).logits[0, :-1], d[1:], reduction="sum") for d in documents
    )


@every_model
@pytest.mark.parametrize("skip_logits", [False, True])
@pytest.mark.parametrize("layout", ["packed", "left"])
def test_the_loss_is_that_of_each_document_alone(name, skip_logits, layout):
    stock, converted = pair(name)
    documents = [tokens(length) for length in (6, 2, 11)]
    if layout == "packed":
        ids, inputs = (
            torch.cat(documents)[None],
            {"position_ids": torch.cat([torch.arange(len(d)) for d in documents])[None]},
        )
    else:
        ids, mask = padded(documents, layout)
        inputs = {"attention_mask": mask}
    with Shapes() as shapes:
        output = converted(ids, labels=ids, use_cache=False, skip_logits=skip_logits, **inputs)
    expected = summed_loss(stock, documents) / 16
    close(output.loss, expected)
    same_gradients(gradients(converted, output.loss), gradients(stock, expected))
    assert (output.logits is None) == skip_logits and output.hidden_states is None
    assert not skip_logits or not {(*ids.shape, VOCAB), (ids.numel(), VOCAB)} & shapes.seen
    assert layout != "packed" or not any(shape[-2:] == (19, 19) for shape in shapes.seen)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("granite", {"output_router_logits": True, "router_aux_loss_coef": 0.5}), ("bamba", {"z_loss_coefficient": 0.1})],
)
def test_a_family_s_further_losses_are_added(name, changes):
    (stock, converted), ids = pair(name, **changes), tokens(2, 7)
    expected = stock(ids, labels=ids, num_items_in_batch=5).loss
    close(converted(ids, labels=ids, num_items_in_batch=5, skip_logits=True).loss, expected)
    close(converted(ids, labels=ids, num_items_in_batch=5, return_dict=False)[0], expected)


@pytest.mark.parametrize("name", ["granite", "falcon_h1"])
@pytest.mark.parametrize("option", [{"skip_logits": True}, {"logits_to_keep": 2}])
def test_the_loss_without_all_logits_is_that_of_the_models_own_logits(name, option):
    def doubled(module, args, output):
        output.last_hidden_state = output.last_hidden_state * 2

    (stock, converted), ids = pair(name), tokens(2, 7)
    for model in (stock, converted):
        model.model.register_forward_hook(doubled)
        model.lm_head.register_forward_hook(lambda _, args, output: output.tanh() * 3)
    expected = stock(ids, labels=ids, output_hidden_states=[1])
    found = converted(ids, labels=ids, output_hidden_states=[1], **option)
    close(found.loss, expected.loss)
    same_gradients(gradients(converted, found.loss), gradients(stock, expected.loss))
    torch.testing.assert_close(found.logits, None if "skip_logits" in option else expected.logits[:, -2:])
    assert [each is None for each in found.hidden_states] == [each is None for each in expected.hidden_states]


def adapted(model):
    stacks = [name for name, weight in model.named_parameters() if ".experts." in name]
    torch.manual_seed(1)
    modules = r".*\.(in_proj|q_proj|up_proj|input_linear|fc1_latent_proj)"
    config = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=modules, target_parameters=stacks, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def lora_gradients(model, loss):
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))


@with_experts
@pytest.mark.parametrize("kind", [None, "int8"])
def test_lora_on_experts_is_pefts_without_a_copy_of_their_weights(name, kind):
    (stock, converted), ids = pair(name), tokens(1, 4)  # some experts get no token
    if kind:
        stock.load_state_dict(
            {key: value.dequantize() for key, value in quantize(converted, kind).state_dict().items()}
        )
    stacks = {tuple(weight.shape) for key, weight in stock.named_parameters() if ".experts." in key}
    stock, converted = adapted(stock), adapted(converted)
    with Shapes() as shapes:
        loss = converted(ids, labels=ids, skip_logits=True).loss
        found = lora_gradients(converted, loss)
    expected = stock(ids, labels=ids).loss
    close(loss, expected, 2e-4)
    same_gradients(found, lora_gradients(stock, expected), 3e-3 if kind else 2e-4)
    assert not stacks & shapes.seen
    with stock.disable_adapter(), converted.disable_adapter(), torch.no_grad():
        close(converted(ids).logits, stock(ids).logits, 1e-3)


@with_experts
def test_experts_follow_autocast(name):
    (stock, converted), ids = pair(name, num_experts_per_tok=9), tokens(2, 9)
    with torch.autocast("cpu", torch.bfloat16):
        loss = converted(ids, labels=ids, skip_logits=True).loss
    close(loss, stock(ids, labels=ids).loss, 0.03)
    assert all(each.dtype == torch.float32 and each.isfinite().all() for each in gradients(converted, loss).values())


@torch.no_grad()
@pytest.mark.parametrize(
    "path",
    ["shared_mlp.activation", "shared_mlp.input_linear", "block_sparse_moe.experts", "block_sparse_moe.experts.act_fn"],
)
def test_hooks_inside_converted_modules_still_run(path):
    ids, models = tokens(1, 5), pair("granite")
    for model in models:
        model.model.layers[0].get_submodule(path).register_forward_hook(lambda _, args, output: output * 2)
    close(*(model(ids).logits for model in models))


def test_the_mask_of_documents_is_its_values_to_any_other_use():
    starts, real = torch.tensor(
        [[[0, 0, 1, 0, 0, 1], [0, 1, 0, 0, 1, 0]], [[0, 1, 1, 0, 1, 1], [1, 1, 1, 1, 1, 0]]]
    ).bool()
    mask, (query, key, value) = DocumentMask(starts, real), torch.randn(3, 2, 2, 6, 4)
    assert mask[0, 0].int().tolist()[1:5] == [
        [0, 1, 0, 0, 0, 0],
        [0, 0, 1, 0, 0, 0],
        [0, 0, 1, 1, 0, 0],
        [0, 0, 1, 0, 1, 0],
    ]
    apart, whole = (F.scaled_dot_product_attention(query, key, value, attn_mask=each) for each in (mask, mask.clone()))
    close(apart.transpose(1, 2)[real], whole.transpose(1, 2)[real])


@every_model
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}])
def test_generate_takes_padding_on_the_right(name, options):
    (stock, converted), rows = pair(name), [tokens(7), tokens(2), tokens(4)]
    ids, mask = padded(rows, "right")
    new = converted.generate(ids, attention_mask=mask, max_new_tokens=4, **options)[:, 7:]
    assert new.tolist() == [
        stock.generate(row[None], max_new_tokens=4, **options)[0, len(row) :].tolist() for row in rows
    ]
    with pytest.raises(ValueError, match="prefill_chunk_size was given with a prompt that ends in padding"):
        converted.generate(ids, attention_mask=mask, max_new_tokens=4, prefill_chunk_size=2)


@torch.no_grad()
@every_model
@pytest.mark.parametrize("length", [1, 3])
def test_an_interrupted_call_leaves_the_cache_as_it_was(name, length):
    (stock, converted), ids = pair(name), tokens(1, 5 + length)
    cache = converted(ids[:, :5], use_cache=True).cache

    def interrupt(*_):
        raise KeyboardInterrupt

    with converted.lm_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        converted(ids[:, 5:], cache=cache)
    close(converted(ids[:, 5:], cache=cache).logits, stock(ids).logits[:, 5:])


@every_model
def test_a_cast_leaves_the_recurrence_in_fp32(name):
    stock, converted = pair(name)
    for ours, theirs in zip(*(mamba2_mixers(model).values() for model in (converted.bfloat16(), stock)), strict=True):
        assert ours.in_proj.weight.dtype == converted.dtype == torch.bfloat16
        assert all(torch.equal(getattr(ours, key), getattr(theirs, key)) for key in ("A_log", "D", "dt_bias"))
    assert all(mixer.A_log.dtype == torch.float64 for mixer in mamba2_mixers(converted.double()).values())


def all_linear(model, **options):
    torch.manual_seed(1)
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    modules = sorted(names - {"lm_head", "out_proj"})
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=modules, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize("name", ["bamba", "falcon_h1", "granite", "nemotron_h"])
@pytest.mark.parametrize("lengths", [[70], [66, 3]], ids=["whole", "packed"])
def test_lora_on_long_rows_runs_on_our_attention(name, lengths):
    (stock, converted), documents = map(all_linear, pair(name)), [tokens(length) for length in lengths]
    ids, positions = torch.cat(documents)[None], torch.cat([torch.arange(length) for length in lengths])[None]
    converted.activation_checkpointing_enable()
    with Shapes() as shapes:
        loss = converted(ids, position_ids=positions, labels=ids, use_cache=False, num_items_in_batch=1).loss
        found = lora_gradients(converted, loss)
    expected = summed_loss(stock, documents)
    close(loss, expected)
    same_gradients(found, lora_gradients(stock, expected))
    assert torch.ops.mamba2_npu.causal_attention_bwd.default in shapes.ops


def test_lora_leaves_the_products_that_selective_checkpointing_keeps():
    ids, found = tokens(1, 9), []
    products = [torch.ops.aten.mm.default, torch.ops.mamba2_npu.linear_fwd.default]
    options = {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, products)}
    for model in map(all_linear, pair("falcon_h1")):
        model.activation_checkpointing_enable(options)
        found.append(lora_gradients(model, model(ids, labels=ids, use_cache=False).loss))
    same_gradients(*found[::-1])


@pytest.mark.parametrize("name", ["falcon_h1", "granite"])
def test_lora_has_second_derivatives(name):
    ids, found = tokens(1, 64), []
    for model in map(all_linear, pair(name)):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            loss = model(ids, labels=ids, use_cache=False).loss
        first = torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad], create_graph=True)
        found.append(lora_gradients(model, sum(each.square().sum() for each in first)))
    same_gradients(*found[::-1], 1e-3)


@pytest.mark.parametrize("setting", ["dropout", "autocast", "bf16 base"])
def test_lora_is_pefts_in_each_setting(setting):
    ids, losses, found = tokens(1, 9), [], []
    for model in pair("bamba"):
        model = model.bfloat16() if setting == "bf16 base" else model
        model = all_linear(model, lora_dropout=0.5 if setting == "dropout" else 0)
        with torch.autocast("cpu", torch.bfloat16, enabled=setting == "autocast"):
            losses.append(model(ids, labels=ids, use_cache=False).loss)
        found.append(torch.cat([each.flatten() for each in lora_gradients(model, losses[-1]).values()]))
    close(*losses, 0.02)
    assert (found[1] - found[0]).norm() < (1e-4 if setting == "dropout" else 0.1) * found[0].norm()
