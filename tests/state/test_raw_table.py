"""A fit of a raw table in patches, as format 3 saved it."""

import torch

import torch_covshift as cs
from tests import saved_models


def test_the_file_from_earlier_code_still_loads():
    state, report, expected = saved_models.load(3)["raw table"]
    model = cs.ShiftRegressor()
    model.load_state_dict(state)
    torch.testing.assert_close(saved_models.table_outputs(model), expected, rtol=1e-7, atol=1e-9)
    assert model.report.solver.startswith("Patches")
    assert all(repr(column.name) in report for column in model.report.columns)
