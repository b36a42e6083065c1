import torch
from torch.func import functional_call

import torch_covshift as cs
from tests import reference


def test_random_features_pass_gradients_to_the_shape_of_a_rational_quadratic(device):
    x, y, weights, query = reference.problem(20, queries=3, device=device)
    head = cs.RidgeHead(cs.kernels.RationalQuadratic(2, 0.7), 1e-2, cs.solvers.RandomFeatures(41)).to(x)

    def predictions(log_alpha):
        return functional_call(head, {"kernel.log_alpha": log_alpha}, (x, y, query, weights))

    assert torch.autograd.gradcheck(predictions, head.kernel.log_alpha.detach().clone().requires_grad_())
