"""The library's own errors and warnings."""


class ConvergenceError(RuntimeError):
    """A solver could not reach its tolerance, even after raising its rank and precision."""


class ConvergenceWarning(UserWarning):
    """A solver stopped at the caller's ``max_iter``, short of its tolerance."""


class NotFittedError(RuntimeError, AttributeError):
    """A model was used before ``fit`` or ``load_state_dict``."""


class OverlapWarning(UserWarning):
    """Much of the target lies where the source has no rows."""


class StateError(ValueError, RuntimeError):
    """Saved state is damaged, or comes from a newer version."""
