"""Positive arguments of kernels, such as lengthscales: learned as logarithms, or read from the caller's tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..state.logarithms import EXACT, LOG, Logarithms, restored

_GIVEN = "given_"


def checked_logarithm(value: Any, name: str, most_dimensions: int = 0) -> tuple[Tensor, torch.dtype]:
    """A positive quantity's float64 logarithm, and the dtype to learn it in: a float64 tensor's, or the default."""
    device = value.device if isinstance(value, Tensor) else "cpu"
    try:
        tensor = torch.as_tensor(value if isinstance(value, Tensor) else np.array(value), device=device)
    except (RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a number, an array or a single tensor, not {value!r}") from error
    tensor = tensor.detach().double()
    if tensor.numel() == 1 and tensor.ndim > most_dimensions:
        tensor = tensor.squeeze()
    if tensor.ndim > most_dimensions or tensor.numel() == 0:
        allowed = "one number, or one per feature" if most_dimensions else "one number"
        raise ValueError(f"{name} must be {allowed}, not shape {tuple(tensor.shape)}")
    if not ((tensor > 0) & tensor.isfinite()).all():
        raise ValueError(f"{name} must be positive and finite, not {value}")
    wide = isinstance(value, Tensor) and value.dtype == torch.float64
    return tensor.log(), torch.float64 if wide else torch.get_default_dtype()


class PositiveArguments(Logarithms):
    """A module that holds each of its positive arguments as ``log_<name>``, and reads it through `logarithm`.

    That is a parameter of its own, unless the caller gave an ``nn.Parameter`` or a tensor that requires a gradient.
    Such a tensor is kept as ``given_<name>``, and its logarithm is taken at each use, so that gradients reach it.
    ``state_dict`` holds ``log_<name>`` either way, so it loads into a module that was constructed the other way.
    """

    def add_positive(self, name: str, value: Any, most_dimensions: int = 0) -> None:
        """Check a positive argument, and keep it to be learned.

        Args:
            name: for `logarithm`, for messages, and for the parameter ``log_<name>``.
            value: a number, an array or a tensor. One that requires a gradient is followed, and not copied.
            most_dimensions: that it may have; default 0, for one number.
        """
        logarithm, dtype = checked_logarithm(value, name, most_dimensions)
        if isinstance(value, nn.Parameter):
            self.register_parameter(_GIVEN + name, value)
        elif isinstance(value, Tensor) and value.requires_grad:
            self.register_buffer(_GIVEN + name, value)  # an optimiser would refuse the result of a computation
        else:
            self.add_logarithm(name, logarithm, dtype)

    def take_over(self) -> None:
        """Replace the caller's tensors by float64 logarithms of this module's own, at their present values."""
        self.make_float64()
        for name, given in self._given().items():
            logarithm = getattr(self, LOG + name).detach()
            delattr(self, _GIVEN + name)
            self.register_parameter(LOG + name, nn.Parameter(logarithm, given.requires_grad))

    def __getattr__(self, name: str) -> Any:
        if name.startswith(LOG) and name not in self._parameters:
            given = getattr(self, _GIVEN + name.removeprefix(LOG), None)
            if given is not None:
                return given.double().log().squeeze()
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        # torch cannot copy the result of a computation, so a copy takes its value.
        buffers = {
            name: value if value is None or value.is_leaf else value.detach().requires_grad_()
            for name, value in self._buffers.items()
        }
        return super().__getstate__() | {"_buffers": buffers}

    def _given(self) -> dict[str, Tensor]:
        names = [name for name in (*self._parameters, *self._buffers) if name.startswith(_GIVEN)]
        return {name.removeprefix(_GIVEN): getattr(self, name) for name in names}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._given():
            del destination[prefix + _GIVEN + name]
            destination[prefix + LOG + name] = getattr(self, LOG + name).detach()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        for name, given in self._given().items():
            if (saved := state_dict.pop(prefix + LOG + name, None)) is not None:
                value = restored(saved, state_dict.pop(prefix + EXACT + name, None)).exp().to(given.dtype)
                fits = value.numel() in (1, given.numel())
                state_dict[prefix + _GIVEN + name] = value.flatten().expand(given.shape or 1) if fits else value
        super()._load_from_state_dict(state_dict, prefix, *rest)


def learnable_tensors(module: nn.Module) -> dict[str, Tensor]:
    """By name, the module's parameters, and the other tensors in it that require a gradient."""
    buffers = {name: value for name, value in module.named_buffers() if value.requires_grad}
    return dict(module.named_parameters()) | buffers
