"""Every model, ratio and feature map through each way of saving, copying and moving it."""

import copy
import io
import pickle
from functools import cache

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torch_covshift as cs
from tests import saved_models
from tests.saved_models import MODELS, data, outputs
from torch_covshift.state import Model
from torch_covshift.state.layout import map_tensors

pytestmark = pytest.mark.parametrize("name", MODELS)


@cache
def _fitted(name, count, device, dtype):
    return saved_models.fitted(name, *data(count, device, dtype))


def fitted(name, count=24, device="cpu", dtype=torch.float64):
    return copy.deepcopy(_fitted(name, count, torch.device(device), dtype))


def through_a_file(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def assert_same(found, expected, query):
    torch.testing.assert_close(outputs(found, query), outputs(expected, query), rtol=0, atol=0)


def state_tensors(model):
    found = []
    map_tensors(model.state, lambda tensor: found.append(tensor) or tensor)
    return [tensor for tensor in found if tensor.numel()]


def test_state_dicts_load_nested_and_over_other_shapes(name, device):
    model, query = fitted(name, device=device), data(7, device)[0]
    for other in (MODELS[name][0](), fitted(name, 31, dtype=torch.float32)):
        state = through_a_file(nn.ModuleDict({"inner": nn.Sequential(model)}).state_dict())
        nn.ModuleDict({"inner": nn.Sequential(other)}).load_state_dict(state)
        for tensor in state.values():
            tensor.zero_()
        assert_same(other, model, query)
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_restores_the_fit_as_the_manual_says(name, tmp_path):
    model, loaded = fitted(name), MODELS[name][0]()
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    entries = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    state = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
    dcp.load(state, checkpoint_id=tmp_path)
    loaded.load_state_dict(state)
    assert_same(loaded, model, data(7)[0])


def test_copies_after_use(name, device):
    model, query = fitted(name, device=device), data(7, device)[0]
    outputs(model, query.clone().requires_grad_())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(other, model, query)


def test_casts_round_nothing_and_moves_take_everything(name, device):
    model, query = fitted(name), data(7)[0]
    assert_same(fitted(name).half().float(), model, query)
    assert all(tensor.is_meta for tensor in state_tensors(fitted(name).to("meta")))
    torch.testing.assert_close(fitted(name).to(device)(query.to(device)), model(query).to(device))
    single = fitted(name, 31, dtype=torch.float32)
    expected = single(query.float())
    assert all(tensor.dtype != torch.float32 for tensor in state_tensors(single.double()))
    torch.testing.assert_close(single(query).float(), expected, rtol=1e-3, atol=1e-4)


def test_an_unfitted_model_says_so(name):
    model = MODELS[name][0]()
    assert isinstance(model, Model)
    model.load_state_dict(through_a_file(model.state_dict()))
    with pytest.raises(cs.NotFittedError, match="call fit"):
        model(data(7)[0])


@pytest.mark.parametrize("version", saved_models.FILES)
def test_files_from_earlier_code_still_load(name, version):
    if version < saved_models.FIRST_GUARDS.get(name, 1):
        pytest.skip("the model is newer than this file")
    state, query, expected = saved_models.load(version)[name]
    model = MODELS[name][0]()
    model.load_state_dict(state)
    torch.testing.assert_close(outputs(model, query), expected, rtol=1e-7, atol=1e-9)


def test_every_class_of_ours_is_saved_under_a_registered_name(name):
    assert b'"user:' not in fitted(name).state_dict()["layout"].numpy().tobytes()
