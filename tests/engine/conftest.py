import threading

import pytest

from mamba2_npu import Engine

from .support import tiny_model


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture
def start(model):
    """Starts engines, by default on `model`, and closes them after the test."""
    engines = []

    def start(model=model, **options):
        engines.append(Engine(model, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close(cancel=True)
    assert not [thread for thread in threading.enumerate() if thread.name == "mamba2-engine"]


@pytest.fixture
def engine(start):
    return start(max_batch=4)
