"""What a caller gives the model is obeyed or refused, and is not spoilt."""

import json
import signal

import pytest
import torch
import torch.nn.functional as F

from mamba2_npu import Mamba2Block, Mamba2ForCausalLM, convert, load_model, load_tokenizer
from mamba2_npu.backends.cpu import extension
from mamba2_npu.hf import Mamba2Cache
from tests.closeness import assert_close, assert_identical

from .tiny import tiny_hybrid, tiny_model, tokens

LOSS_PATHS = [{}, {"skip_logits": True}, {"logits_to_keep": 1}]


@pytest.mark.parametrize("options", LOSS_PATHS)
def test_ignore_index(options):
    model, ids = tiny_model(), torch.tensor([[5, 6, 0, 7, 0, 0]])
    expected = F.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], ignore_index=0)
    assert_close(model(ids, labels=ids, ignore_index=0, **options).loss, expected)


@pytest.mark.parametrize("options", LOSS_PATHS)
def test_a_loss_function_of_the_users_gets_all_the_logits(options):
    model, ids = tiny_model(), tokens(2, 6)
    model.loss_function = lambda logits, labels, **_: logits.gather(2, labels[..., None]).square().mean()
    assert_close(model(ids, labels=ids, **options).loss, model.loss_function(model(ids).logits, ids))


def test_a_cache_implementation_is_refused():
    with pytest.raises(ValueError, match="cache_implementation is 'static'"):
        tiny_model().generate(tokens(1, 3), max_new_tokens=2, cache_implementation="static")


@torch.no_grad()
def test_a_cache_leaves_the_states_that_it_was_given_alone():
    model = tiny_model()
    states = model(tokens(1, 5)).cache.states
    before, cache = [state.clone() for state in states], Mamba2Cache(states)
    model(tokens(1, 1), cache=cache)
    assert_identical(states, before)
    assert cache.has_previous_state(0) and not Mamba2Cache().has_previous_state()


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
@torch.no_grad()
def test_ctrl_c_within_a_decode_step_leaves_the_cache_as_it_was(name):
    model, ids = tiny_model(eos_token_id=None), tokens(1, 8)
    cache = model(ids[:, :5]).cache
    before = cache.copy()

    def interrupt(module, args, output):
        if output.shape[1] == 1:
            raise KeyboardInterrupt

    model.backbone.layers[0].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.generate(ids, max_new_tokens=4, **{name: cache})
    assert cache.get_seq_length() == 5
    assert_identical(cache.states, before.states)


@torch.no_grad()
def test_a_failure_within_a_direct_decode_step_leaves_the_cache_as_it_was():
    model = tiny_model()
    cache = model(tokens(1, 5)).cache
    before = cache.copy()
    model.backbone.layers[1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(tokens(1, 1), cache=cache)
    assert cache.get_seq_length() == 5
    assert_identical(cache.states, before.states)


@torch.no_grad()
def test_a_signal_at_any_moment_of_the_native_step_leaves_the_length_with_its_states():
    model, ids = tiny_model(hidden_size=256, num_heads=8, head_dim=64, state_size=64), tokens(1, 1)
    cache, twin = model(ids).cache, model(ids).cache
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for trial in range(30):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001 + trial * 1e-4, 1)  # again, if it came inside a finalizer
                while True:
                    model(ids, cache=cache)
            signal.setitimer(signal.ITIMER_REAL, 0)
            while twin.get_seq_length() < cache.get_seq_length():
                model(ids, cache=twin)
            assert_identical(cache.states, twin.states)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_the_public_methods_that_a_cache_inherits_work():
    cache = tiny_model()(tokens(3, 5)).cache
    assert (len(cache), cache.batch_size, cache.is_linear, cache.get_seq_length(1)) == (2, 3, [True, True], 5)
    assert cache.has_previous_state(1) and cache.get_max_length() == -1 and cache.get_query_offset(1) == 5
    assert cache.get_recurrent_state(1) is cache.states[1].ssm
    assert_identical(cache.get_conv_state(1), cache.states[1].conv.mT)
    cache.batch_select_indices(torch.tensor([0, 2]))
    cache.batch_repeat_interleave(2)
    assert cache.batch_size == 4
    with pytest.raises(TypeError, match="only mamba2_npu's own models can advance it"):
        cache.update_recurrent_state(cache.states[0].ssm, 0)
    cache.reset()
    assert not cache.has_previous_state() and cache.get_recurrent_state(0) is None


@pytest.mark.parametrize("switch", ["block", "model", "convert", "convert ours"])
def test_one_switch_reaches_every_kernel(switch, monkeypatch):
    model, ids = convert(tiny_hybrid("falcon_h1-gate-first")) if switch == "convert" else tiny_model(), tokens(1, 5)
    if switch == "block":
        model = Mamba2Block(16, headdim=8, backend="cpu")
    if switch.startswith("convert"):
        convert(convert(model, backend="portable"))
    else:
        model.backend = "portable"
    monkeypatch.setattr(extension, "run", lambda name, *_: pytest.fail(f"{name} ran on the native back end"))
    if switch == "block":
        model(torch.randn(1, 5, 16)).sum().backward()
        with pytest.raises(ValueError, match="backend is 'gpu'"):
            model.backend = "gpu"
    else:
        model.resize_token_embeddings(70, mean_resizing=False)
        model(ids, labels=ids).loss.backward()
        assert model.generate(ids, max_new_tokens=3).shape == (1, 8)


def test_the_config_keys_of_flash_linear_attention(tmp_path):
    model, ids = tiny_model(layer_norm_epsilon=0.3, time_step_limit=(0.0, 0.2)), tokens(1, 5)
    model.save_pretrained(tmp_path)
    values = json.loads((tmp_path / "config.json").read_text())
    values |= {"norm_eps": values.pop("layer_norm_epsilon"), "dt_limit": values.pop("time_step_limit")}
    (tmp_path / "config.json").write_text(json.dumps(values | {"rmsnorm": True, "norm_before_gate": False}))
    assert_close(load_model(tmp_path)(ids).logits, model(ids).logits)
    (tmp_path / "config.json").write_text(json.dumps(values | {"norm_before_gate": True}))
    with pytest.raises(ValueError, match="norm_before_gate is True"):
        load_model(tmp_path)


@pytest.mark.parametrize("load", [load_model, load_tokenizer, Mamba2ForCausalLM.from_pretrained])
@pytest.mark.parametrize("path", ["./runs/chta", "runs/chta", "chta"])
def test_a_mistyped_path_is_reported_as_one(load, path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="chta is not a folder"):
        load(path)
