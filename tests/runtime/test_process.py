"""Private and process-wide calls stay in one file, and leave the process as they found it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import torch_covshift as cs
from torch_covshift.runtime import process

PACKAGE = Path(cs.__file__).parent
CONFINED = re.compile(
    r"torch(\.\w+)*\._(?!_)|from torch[\w.]* import _|numba\.(core|np)|cgutils|\b_nrt\b|\bctypes\.[A-Zc]|import ctypes"
    r"|GOMP_|\bomp_|threadpoolctl|register_at_fork|atexit|os\.environ\[[^]]*\] =|environ\.(setdefault|update)"
    r"|redirect_std|fp32_precision|allow_tf32|set_float32_matmul|torch\.set_(num|default)"
)

# Each prints every switch, and what it reads after a later change, with and without a fit in between.
SWITCHES = """
import os, torch
from torch_covshift.runtime.precision import full_precision
b = torch.backends
NEW = ["b", "b.cudnn", "b.cuda.matmul", "b.cudnn.conv", "b.cudnn.rnn", "b.mkldnn.matmul", "b.mkldnn.conv"]
OLD = ["torch.get_float32_matmul_precision()", "b.cuda.matmul.allow_tf32", "b.cudnn.allow_tf32"]

def read(expression):
    try:
        return eval(expression)
    except RuntimeError:
        return "raises"

def switches():
    return [read(name + ".fp32_precision") for name in NEW] + [read(name) for name in OLD]

def in_a_child(before, after, fit):
    if os.fork() == 0:
        exec(before)
        if fit:
            with full_precision():
                print("inside", before, switches(), sep="|", flush=True)
        exec(after)
        print("after", before, switches(), sep="|", flush=True)
        os._exit(0)
    os.wait()

for before, after in [
    ("", ""),
    ("b.fp32_precision = 'tf32'", ""),
    ("b.fp32_precision = 'tf32'", "b.fp32_precision = 'ieee'"),
    ("b.fp32_precision = 'tf32'", "b.fp32_precision = 'none'"),
    ("b.cudnn.fp32_precision = 'tf32'", "b.cudnn.fp32_precision = 'ieee'"),
    ("b.cuda.matmul.fp32_precision = 'tf32'", "b.fp32_precision = 'ieee'; b.cudnn.allow_tf32 = False"),
    ("b.cudnn.conv.fp32_precision = 'ieee'", ""),
    ("torch.set_float32_matmul_precision('high')", ""),
    ("torch.set_float32_matmul_precision('medium')", ""),
    ("b.cuda.matmul.allow_tf32 = True; b.cudnn.allow_tf32 = False", ""),
]:
    in_a_child(before, after, True)
    in_a_child(before, after, False)
"""


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_no_other_file_makes_private_or_process_wide_calls():
    files = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    assert CONFINED.search(files.pop(Path(process.__file__)))
    assert {path.name: found[0] for path, text in files.items() if (found := CONFINED.search(text))} == {}


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_the_fork_hook_waits_for_the_first_fit():
    code = """
import os, torch
hooks = []
os.register_at_fork = lambda **given: hooks.extend(getattr(hook, "__module__", None) or "" for hook in given.values())
import torch_covshift as cs
print(sum(name.startswith("torch_covshift") for name in hooks))
for _ in range(2):
    cs.KernelRidge(cs.kernels.RBF()).fit(torch.rand(9, 2), torch.rand(9))
print(sum(name.startswith("torch_covshift") for name in hooks))
"""
    assert run(code).split() == ["0", "1"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_tf32_is_off_inside_and_leaves_no_trace():
    lines = [line.split("|") for line in run(SWITCHES).splitlines()]
    assert len(lines) == 30
    for (_, before, inside), with_fit, without in zip(lines[::3], lines[1::3], lines[2::3]):
        assert "tf32" not in inside and "bf16" not in inside and "True" not in inside, before
        if "fp32_precision" not in before:  # with only the old switches, all stay readable
            assert inside.endswith("'highest', False, False]"), before
        assert with_fit == without
