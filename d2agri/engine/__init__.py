"""Training: automatic configuration, the solver, the training loop and validation."""

from d2agri import compat as compat
