import pytest

from mamba2_npu.finetune.identity import run_identity
from mamba2_npu.finetune.recipe import load_recipe

from .runs import settings


@pytest.mark.parametrize("name", ["", "base-00001-of-00002.gguf"])
def test_every_part_of_a_gguf_base_counts(name, tmp_path):
    parts = [tmp_path / f"base-0000{number}-of-00002.gguf" for number in (1, 2)]
    for part in parts:
        part.write_bytes(b"weights")
    recipe = load_recipe(None, settings("data.txt", "run", model=tmp_path / name))
    before = run_identity(recipe, {}, 1)
    parts[1].write_bytes(b"others")
    assert run_identity(recipe, {}, 1)["model"] != before["model"]
