import os
import re
from contextlib import nullcontext

import pytest
import torch
from hypothesis import settings

from tests.simulated_cuda import CUDA, simulated_cuda

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# The CUDA cases that the simulated card cannot stand in for, by patterns in their ids.
NEED_A_REAL_CARD = {
    r"test_keops\.py|\[cuda-.*backend='keops'|switch_from_tiles\[cuda-0": "KeOps compiles for the card",
    r"test_triton\.py|\[cuda-.*backend='triton'": "Triton's interpreter has run these on the CPU",
    r"test_export|test_inside_a_compiled_model\[cuda-None": "a traced graph replaces tensors by its own",
    r"ratios/.*\[cuda-network": "it seeds the card's own generator",
    r"-real\]": "its simulated twin runs instead",
}


def pytest_addoption(parser):
    help_text = "without a GPU, run the tests marked cuda on a simulated card instead of skipping them"
    parser.addoption("--simulated-cuda", action="store_true", help=help_text)


def lacks_card(item):
    return item.get_closest_marker("cuda") is not None and not torch.cuda.is_available()


def pytest_collection_modifyitems(config, items):
    for item in filter(lacks_card, items):
        reasons = [reason for pattern, reason in NEED_A_REAL_CARD.items() if re.search(pattern, item.nodeid)]
        if reasons or not config.getoption("simulated_cuda"):
            item.add_marker(pytest.mark.skip(reason=": ".join(["no CUDA device", *reasons])))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Around the fixtures too, because they make the test's tensors."""
    with simulated_cuda() if item.config.getoption("simulated_cuda") and lacks_card(item) else nullcontext():
        return (yield)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return CUDA if request.param == "cuda" else torch.device("cpu")
