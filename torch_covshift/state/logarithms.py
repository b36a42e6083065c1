"""Positive quantities as parameters like any other in a network, which still keep the float64 value that was given."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

LOG = "log_"
EXACT = "exact_log_"


class Logarithms(nn.Module):
    """A module that learns positive quantities through their logarithms, and reads those in float64.

    The parameter ``log_<name>`` has torch's default dtype and at least one dimension, because FSDP2 and
    ``parameters_to_vector`` expect that of every parameter. The buffer ``exact_log_<name>`` holds the float64 value
    that it was rounded from, in the shape given, and stands for it until training or an assignment changes it.
    """

    def add_logarithm(self, name: str, exact: Tensor, dtype: torch.dtype) -> None:
        """Keep the float64 logarithm ``exact``, with a parameter of this ``dtype`` to learn."""
        self.register_parameter(LOG + name, nn.Parameter(torch.atleast_1d(exact).to(dtype, copy=True)))
        self.register_buffer(EXACT + name, exact)

    def logarithm(self, name: str) -> Tensor:
        """The logarithm of the quantity in float64, with its gradient.

        Args:
            name: that of the constructor's argument, such as "lengthscale".
        """
        return restored(getattr(self, LOG + name), self._buffers.get(EXACT + name))

    def make_float64(self) -> None:
        """Replace each parameter and its buffer by one float64 parameter, in a copy that belongs to no network."""
        for name in self._names(self._buffers, EXACT):
            learned = getattr(self, LOG + name).requires_grad
            self._parameters[LOG + name] = nn.Parameter(self.logarithm(name).detach(), learned)
            del self._buffers[EXACT + name]

    @staticmethod
    def _names(keys: Any, prefix: str) -> list[str]:
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        names = self._names(self._buffers, EXACT)
        before = [(getattr(self, LOG + name).data, getattr(self, EXACT + name)) for name in names]
        super()._apply(fn, recurse)
        for name, (value, exact) in zip(names, before):
            parameter = getattr(self, LOG + name)
            if parameter.dtype != value.dtype and type(value) is Tensor:  # and so is no shard
                exact = restored(value, exact)
                parameter.data.copy_(exact)
            elif getattr(self, EXACT + name).dtype == exact.dtype:
                continue
            self._buffers[EXACT + name] = exact.to(parameter.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        """Takes a logarithm with or without its float64 value, whichever form this module has."""
        for name in self._names(self._parameters, LOG):
            key, exact_key = prefix + LOG + name, prefix + EXACT + name
            saved, own, own_exact = state_dict.get(key), self._parameters[LOG + name], self._buffers.get(EXACT + name)
            if not isinstance(saved, Tensor) or own is None or saved.numel() != own.numel():
                continue  # for torch to refuse
            if own_exact is None and exact_key not in state_dict:
                continue
            if own_exact is None or exact_key not in state_dict or saved.dtype != own.dtype:
                state_dict[exact_key] = restored(saved, state_dict.get(exact_key))
                state_dict[key] = state_dict[exact_key].to(own.dtype, copy=True).reshape(own.shape)
            exact = state_dict.pop(exact_key)
            if own_exact is not None:
                state_dict[exact_key] = exact.reshape(own_exact.shape) if exact.numel() == own_exact.numel() else exact
        super()._load_from_state_dict(state_dict, prefix, *rest)


def restored(value: Tensor, exact: Tensor | None) -> Tensor:
    """``value`` in float64, with the digits of ``exact`` put back wherever it is still the rounding of that."""
    if exact is None:
        return value.double()
    value = value.squeeze(0) if exact.ndim == 0 else value
    if value.shape != exact.shape:
        return value.double()
    exact = exact.to(value.device)  # functional_call may have put a parameter from another device in place
    # A float64 value may be the float32 one, cast for a call.
    rounded = exact.to(torch.float32 if value.dtype == torch.float64 else value.dtype)
    return value.double() + (exact - rounded).where(value == rounded, 0)
