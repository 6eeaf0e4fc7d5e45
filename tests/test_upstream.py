"""The private names of other libraries that we rely on are all in one file, and each still does what we need."""

import ast
import asyncio
import inspect
import re
import subprocess
import sys
from contextlib import ExitStack
from enum import Enum
from importlib import import_module
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
import uvicorn
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils.flop_counter import FlopCounterMode

from mamba2_npu import Mamba2ForCausalLM, Mamba2State, upstream

from .hf.tiny import tiny_hybrid, tiny_model
from .test_imports import MODULES

PACKAGE = Path(upstream.__file__).parent
# Public in spite of the underscore: a named tuple's methods, and what transformers documents for models' authors.
DOCUMENTED = {
    *("_asdict", "_fields", "_make", "_replace"),
    *("_init_weights", "_no_split_modules", "_tied_weights_keys", "_keep_in_fp32_modules_strict"),
    *("_skip_keys_device_placement", "_can_record_outputs", "_can_compile_fullgraph"),
}
OURS = {"_native"}  # our extension
EXTENDED = [nn.Module(), torch.Tensor, transformers.PreTrainedModel, transformers.GenerationMixin, transformers.Cache]
EXTENDED += [transformers.PreTrainedConfig, transformers.Trainer, peft.PeftModel, accelerate.Accelerator]


def private(names):
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)}


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def foreign_names(tree, ours):
    """The private names in the tree that we do not define, or that are reached through another library."""
    libraries, found, endings, defined_here = set(), set(), set(), set(defined_names(tree))
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases) | ast.ImportFrom(_, aliases, 0):
                paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in aliases]
                found |= private(".".join(paths).split(".")) | {path for path in paths if "uvicorn.protocols" in path}
                libraries |= {alias.asname or alias.name.split(".")[0] for alias in aliases}
            case ast.JoinedStr(parts) | ast.Call(ast.Attribute(_, "endswith" | "removesuffix"), parts):
                endings.update(parts)  # of a tensor's or a kernel's name
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self"), name) if name in defined_here:
                pass
            case ast.Attribute(owner, name) if name.startswith("_"):
                if name not in ours or ast.unparse(owner).split(".")[0] in libraries:
                    found |= private([name])
            case ast.Constant(str(text)) if node not in endings and re.fullmatch(r"[\w.]+", text):
                found |= private(text.split(".")) - ours
            case ast.keyword(str(name)):
                found |= private([name])
    return found - DOCUMENTED


def test_no_other_file_uses_a_private_name_of_another_library():
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if path != Path(upstream.__file__)}
    ours = OURS | {name for tree in trees.values() for name in defined_names(tree)}
    ours -= {name for each in EXTENDED for name in dir(each)}
    found = {str(path.relative_to(PACKAGE)): foreign_names(tree, ours) for path, tree in trees.items()}
    assert {path: names for path, names in found.items() if names} == {}


def overridden(kind):
    """The private methods of other libraries' classes that `kind` or one of our bases of it replaces."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("mamba2_npu")]
    theirs = {name for base in kind.__mro__ if base not in ours for name in vars(base)}
    methods = [each for base in ours if base.__module__ != upstream.__name__ for each in vars(base).items()]
    return private(name for name, value in methods if inspect.isroutine(value)) & theirs - DOCUMENTED


def test_no_other_file_overrides_a_private_method_of_another_library():
    assert overridden(type("Probe", (nn.Module,), {"_apply": print, "__module__": "mamba2_npu"})) == {"_apply"}
    unimportable = r"__main__$|\.entries\.|\.vllm\.layers$"  # the last needs vLLM, which has a venv of its own
    modules = [import_module(name) for name in MODULES if not re.search(unimportable, name)]
    classes = {kind for module in modules for kind in vars(module).values() if inspect.isclass(kind)}
    classes = {kind for kind in classes if not issubclass(kind, Enum)}  # enum copies its own methods into each
    assert {kind: names for kind in classes if (names := overridden(kind))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils import _pytree",
        "import torch._dynamo",
        "from uvicorn.protocols.http.h11_impl import H11Protocol",
        "import torch\ntorch._ours()",
        "module._forward_hooks",
        "getattr(model, '_orig_mod')",
        "import_module('torch._C')",
        "load(_fast_init=False)",
        "self._modules",
    ],
)
def test_each_way_of_using_one_is_found(source):
    assert foreign_names(ast.parse(source), {"_ours"})


def test_it_imports_no_large_library_and_its_exit_hook_runs_before_threads_are_joined():
    program = """if True:
        import sys, threading
        from mamba2_npu import upstream
        assert not {"transformers", "peft", "accelerate", "uvicorn"} & sys.modules.keys()
        exiting = threading.Event()
        threading.Thread(target=lambda: print(exiting.wait(30))).start()
        upstream.before_threads_are_joined(exiting.set)
    """
    assert subprocess.check_output([sys.executable, "-c", program], cwd=PACKAGE.parent, text=True) == "True\n"


def test_transforms_are_noticed():
    def mark(x):
        return x * (2 if upstream.is_transformed() else 1)

    one = torch.ones(1)
    assert mark(one) == 1 and torch.vmap(mark)(one) == 2
    with forward_ad.dual_level():
        assert mark(one) == 2
    for function, expected in ((mark, 1), (torch.vmap(mark), 2)):
        assert torch.compile(function, fullgraph=True, backend="eager")(one) == expected


@pytest.mark.parametrize("observer", [torch.profiler.profile, lambda: FlopCounterMode(display=False)])
def test_observers_are_noticed(observer):
    with observer():
        assert upstream.is_observed()
    assert not upstream.is_observed()


def test_fake_tensors_and_checks_in_a_graph():
    with FakeTensorMode():
        assert upstream.is_fake(torch.ones(1))
    assert not upstream.is_fake(torch.ones(1))
    with pytest.raises(RuntimeError, match="our message"):
        upstream.assert_async(torch.tensor(False), "our message")


def test_a_state_is_a_pytree():
    state = Mamba2State(torch.ones(1), torch.ones(2))
    assert upstream.tree_leaves(upstream.tree_map_only(torch.Tensor, len, state)) == [1, 2]
    assert upstream.GetAttrKey("ssm").get(state) is state.ssm


def test_a_wrapper_tensor_sees_its_ops():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with upstream.without_subclass_functions():
                return func(*args, **kwargs or {})

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise LookupError(func)

    tensor = upstream.wrapper_tensor(Wrapper, (2, 3), torch.float16, torch.device("cpu"))
    assert (type(tensor), tensor.shape, tensor.dtype) == (Wrapper, (2, 3), torch.float16)
    with pytest.raises(LookupError) as caught:
        tensor.float()
    assert caught.value.args == (upstream.TO_COPY,)


def test_aliased_arguments():
    aten = torch.ops.aten
    assert upstream.aliased_arguments(aten.add.Tensor, ("a", "b"), {}) == []
    assert upstream.aliased_arguments(aten.add.out, ("a", "b"), {"out": "c"}) == ["c"]
    assert upstream.aliased_arguments(aten.t.default, ("a",), {}) == ["a"]


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind, is_global):
    module = nn.Identity()
    assert not upstream.has_hooks(module)
    owner, name = (torch_module, f"register_module_{kind}_hook") if is_global else (module, f"register_{kind}_hook")
    with ExitStack() as stack:
        stack.callback(getattr(owner, name)(print).remove)
        assert upstream.has_hooks(module)
        found = upstream.forward_hooks(module), upstream.backward_hooks(module)
        assert found == (([print], []) if "forward" in kind else ([], [print]))


def test_the_compiled_module_is_unwrapped():
    module = nn.Identity()
    assert upstream.uncompiled(torch.compile(module, backend="eager")) is module is upstream.uncompiled(module)


def test_fsdp_marks_its_modules():
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Linear(2, 2))
    assert not upstream.is_fsdp_managed(model[0])
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(model, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (1,)))
    finally:
        torch.distributed.destroy_process_group()
    assert upstream.is_fsdp_managed(model[0])


def test_conversions_go_through_our_method():
    class Stubborn(upstream.WrapsConversions, nn.Linear):
        def wrap_conversion(self, convert):
            return lambda tensor: convert(tensor).double()

    assert nn.Sequential(Stubborn(1, 1)).half()[0].weight.dtype == torch.float64


def wrapped_ones(*args):
    raise AssertionError("TorchScript was to call torch.ones")


def test_torchscript_takes_a_wrapper_for_its_function():
    def make():
        return wrapped_ones([2])

    upstream.script_like(wrapped_ones, torch.ones)
    assert torch.jit.script(make)().tolist() == [1, 1]


def test_a_lazy_parameter_allows_a_new_method(monkeypatch):
    mixin, parameter = nn.parameter.UninitializedTensorMixin, nn.UninitializedParameter()
    monkeypatch.setattr(mixin, "_allowed_methods", list(mixin._allowed_methods))
    with pytest.raises(ValueError, match="uninitialized"):
        parameter.numel()
    upstream.allow_on_lazy_parameters(torch.Tensor.numel)
    assert parameter.numel() == 0


def test_a_device_as_a_context(monkeypatch):
    start = upstream.DeviceContext.__init__
    monkeypatch.setattr(upstream.DeviceContext, "__init__", lambda self, device: start(self, "meta"))
    with torch.device("cpu"):
        assert torch.ones(1).is_meta


def test_the_processor_s_bf16_instructions_are_reported():
    if (info := Path("/proc/cpuinfo")).exists():
        assert upstream.has_avx512_bf16() == ("avx512_bf16" in info.read_text())
    if torch.backends.mkldnn.is_available():
        assert upstream.onednn_has_bf16() in ((True,) if upstream.has_avx512_bf16() else (True, False))


def test_mamba_ssm_s_marks():
    parameter = nn.Parameter(torch.ones(1))
    assert not upstream.keeps_initial_values(parameter)
    upstream.keep_initial_values(parameter)
    upstream.exempt_from_weight_decay(parameter)
    assert parameter._no_weight_decay and parameter._no_reinit and upstream.keeps_initial_values(parameter)


def test_uvicorn_s_protocol():
    async def make():
        config = uvicorn.Config(lambda *_: None, http="h11", ws="none", log_config=None)
        protocol = upstream.h11_protocol(config=config, server_state=uvicorn.Server(config).server_state, app_state={})
        assert type(protocol) is config.http_protocol_class

    asyncio.run(make())


def test_transformers_loads_weights_through_our_method(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path)
    monkeypatch.setattr(Mamba2ForCausalLM, "load_weights", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Mamba2ForCausalLM.from_pretrained(tmp_path)


def test_the_wrappers_of_trainers_are_seen_through():
    from trl.trainer import add_fused_lm_head

    config = transformers.Mamba2Config(hidden_size=8, num_heads=2, head_dim=8, num_hidden_layers=1, vocab_size=8)
    model = transformers.Mamba2ForCausalLM(config)
    add_fused_lm_head(model)
    model.forward = accelerate.utils.convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
    assert upstream.without_trainer_wrappers(model.forward) is type(model).forward


def test_accelerate_s_hook_calls_the_forward_that_we_rebind():
    module, hook = nn.Identity(), ModelHook()
    assert upstream.accelerate_hook(module) is None and upstream.instance_forward(module) is None
    add_hook_to_module(module, hook)
    assert upstream.accelerate_hook(module) is hook
    assert upstream.instance_forward(module).__func__ is nn.Identity.forward
    module.__class__ = nn.Tanh
    assert module(torch.ones(())) == 1
    upstream.rebind_forward(module)
    assert module(torch.ones(())) == torch.ones(()).tanh()


def test_an_added_adapter_is_told_from_a_peft_model_s():
    added, wrapped = tiny_model(), tiny_model()
    added.add_adapter(peft.LoraConfig(target_modules=["in_proj"]))
    peft.get_peft_model(wrapped, peft.LoraConfig(target_modules=["in_proj"]))
    assert upstream.has_added_adapter(added) and not upstream.has_added_adapter(wrapped)


def test_peft_says_what_it_refuses():
    config, falcon = peft.LoraConfig(), tiny_hybrid("falcon_h1")
    assert upstream.peft_refuses(config, falcon, "out_proj") and not upstream.peft_refuses(config, falcon, "in_proj")
    assert not upstream.peft_refuses(config, tiny_hybrid("bamba"), "out_proj")


def test_a_model_that_was_loaded_under_new_names_saves_under_the_original_ones(tmp_path):
    tiny_hybrid("nemotron_h").save_pretrained(tmp_path, save_original_format=False)
    upstream.save_under_original_names(model := transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    model.save_pretrained(tmp_path / "copy")
    assert b"backbone.norm_f" in (tmp_path / "copy/model.safetensors").read_bytes()
