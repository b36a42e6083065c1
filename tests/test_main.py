import re

import pytest
import torch

from torch_covshift import __main__ as command
from torch_covshift.operators.tiled import TiledOperator


def test_versions_devices_and_backends_are_printed(capsys, monkeypatch):
    pytest.importorskip("torch_covshift.operators.triton")  # while the interpreter is still on, for later tests
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    command.main()
    output = capsys.readouterr().out
    assert re.search(rf"torch +{re.escape(torch.__version__.split('+')[0])}", output)
    assert all(re.search(f"{backend} +works", output) for backend in ("fused", "tiled", "keops"))
    assert re.search("triton +unavailable: it needs a CUDA device", output)


def test_a_broken_backend_is_reported_and_not_raised(monkeypatch, device):
    monkeypatch.setattr(TiledOperator, "multiply", lambda self, v: v.double())
    assert command.verdict("tiled", device).startswith("gives wrong results")
    monkeypatch.setattr(TiledOperator, "multiply", lambda self, v: 1 / 0)
    assert command.verdict("tiled", device).startswith("broken: ZeroDivisionError")
