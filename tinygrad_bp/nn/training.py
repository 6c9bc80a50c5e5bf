"""`fit`: epochs of mini-batch descent."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np

from ..compiler.executable import BACKENDS, check_backend
from ..core.arrays import Array
from ..core.modes import no_grad
from ..core.value import Value, commit
from ..ops.activations import sigmoid
from ..optim import Optimizer
from .costs import mse_loss, quadratic_cost
from .history import History
from .layers import MLP
from .samples import checked_samples
from .stepper import NOT_FINITE, Stepper

_SECONDS_A_CALL = 0.05  # between chances to answer Ctrl-C and to move the bar
_ROWS_A_CALL = 2**18


class DivergedError(RuntimeError):
    """The cost stopped being finite. `history` holds the epochs that were finished."""

    def __init__(self, message: str, history: History | None = None) -> None:
        super().__init__(message)
        self.history = history or History()


def fit(
    model: Callable[[Any], Any],
    x: Any,
    y: Any,
    *,
    optimizer: Optimizer,
    epochs: int,
    loss: Callable[[Any, Any], Value] = quadratic_cost,
    batch_size: int | None = None,
    rng: Any = None,
    validation: tuple[Any, Any] | None = None,
    on_epoch: Callable[[int, History], object] | None = None,
    progress: bool | None = None,
    backend: str = "auto",
) -> History:
    """Train `model` to lower `loss(model(x), y)`. Samples are rows.

    Each epoch shuffles the samples with `rng` and takes a step for each `batch_size` of them,
    the last few included. By default there is one batch, which is not shuffled. `validation` is
    a pair `(x, y)` to score after each epoch. `on_epoch(epoch, history)` is called then, counting
    from 0; it may change anything, and returns True to stop. The `progress` bar shows by default
    on terminals and in notebooks.

    `backend` is "eager", "numpy", "native" or "auto". "auto" compiles the library's modules,
    costs and optimizers, with any op as activation, and runs other code eagerly. Naming a
    compiled back end is your word that the step has no side effects, as with `jit`.

    Raises DivergedError, before that step's update, if the cost is not finite.
    """
    check_backend(backend, (*BACKENDS, "eager"))
    if not isinstance(optimizer, Optimizer):
        raise TypeError("optimizer must be one such as optim.SGD(model.parameters(), lr=0.1)")
    if validation is not None and not (
        isinstance(validation, tuple | list) and len(validation) == 2
    ):
        raise ValueError("validation must be a pair (x, y)")
    for name, function in (("model", model), ("loss", loss), ("on_epoch", on_epoch or print)):
        if not callable(function):
            raise TypeError(f"{name} must be callable, got {type(function).__name__}")
    dtype = np.result_type(*{param.dtype for param in optimizer.params})
    samples = checked_samples(x, y, dtype)
    held_out = None if validation is None else checked_samples(*validation, dtype, "validation ")
    _warn_if_out_of_reach(model, loss, samples[1])
    size = len(samples[0])
    batch_size = size if batch_size is None else min(_count("batch_size", batch_size, 1), size)
    stepper = Stepper(model, loss, optimizer, samples, dtype, backend)
    run = _Run(stepper, _count("epochs", epochs, 0), batch_size, np.random.default_rng(rng))
    history = run.history

    with run.progress_bar(progress), _undone_on_bad_data(run):
        while len(history.loss) < epochs:
            run.take_epochs(one=held_out is not None or on_epoch is not None)
            if held_out is not None:
                with no_grad():
                    history.val_loss.append(stepper.cost(*held_out).item())
            run.data_is_good = True
            if on_epoch is not None:
                stepper.clear_gradients()
                stop = on_epoch(len(history.loss) - 1, history)
                if stop is True or stop is np.True_:
                    break
                stepper.notice_changes()
    return history


class _Run:
    """Deals out the batches, and turns their costs into a history."""

    def __init__(
        self, stepper: Stepper, epochs: int, batch_size: int, rng: np.random.Generator
    ) -> None:
        self.stepper, self.epochs, self.batch_size, self.rng = stepper, epochs, batch_size, rng
        self.size = len(stepper.samples[0])
        self.full_batches, self.left_over = divmod(self.size, batch_size)
        sizes = [batch_size] * self.full_batches + [self.left_over] * bool(self.left_over)
        self.shares = np.array(sizes) / self.size
        self.history = History()
        self.data_is_good = False
        self._steps_a_call = 8
        self._bar: Any = None

    @contextmanager
    def progress_bar(self, shown: bool | None) -> Iterator[None]:
        if shown is False:
            yield
            return
        from tqdm.auto import tqdm  # slow to import

        steps = self.epochs * len(self.shares)
        with tqdm(total=steps, unit="step", disable=None if shown is None else False) as bar:
            self._bar = None if bar.disable else bar
            yield

    def take_epochs(self, *, one: bool) -> None:
        """Train for an epoch. Unless `one`, short epochs go many to a call."""
        left = self.epochs - len(self.history.loss)
        count = 1
        if not one and not self.left_over:
            count = max(
                min(left, self._steps_a_call // self.full_batches, _ROWS_A_CALL // self.size), 1
            )
        if self.batch_size == self.size:
            groups = [(np.empty((count, 0), np.intp), left)]
        else:
            if count == 1:
                order = self.rng.permutation(self.size)
            else:  # the same numbers as that many permutations
                order = self.rng.permuted(np.tile(np.arange(self.size), (count, 1)), axis=1).ravel()
            split = len(order) - self.left_over
            groups = [(order[:split].reshape(-1, self.batch_size), left * self.full_batches)]
            groups += [(order[None, split:], left)] * bool(self.left_over)
        costs: list[Array] = []
        try:
            for batches, steps_left in groups:
                while len(batches):
                    costs.append(self._take_steps(batches, steps_left))
                    batches = batches[len(costs[-1]) :]
        except ValueError as error:
            if error.args != (NOT_FINITE,):
                raise
            epoch, batch = divmod(sum(map(len, costs)), len(self.shares))
            raise DivergedError(
                f"the cost is not finite in epoch {len(self.history.loss) + epoch + 1}, batch "
                f"{batch + 1} (counting from 1), so training stopped before that update. "
                "Try a lower learning rate, or scale the data",
                self.history,
            ) from None
        finally:
            self._log(costs)

    def _take_steps(self, batches: Array, steps_left: int) -> Array:
        started = perf_counter()
        costs = self.stepper.run(batches[: self._steps_a_call], steps_left)
        if len(costs) == self._steps_a_call:
            growth = min(_SECONDS_A_CALL / max(perf_counter() - started, 1e-9), 16)
            self._steps_a_call = max(int(len(costs) * growth), 2)
        if self._bar is not None:
            self._bar.update(len(costs))
        return costs

    def _log(self, parts: list[Array]) -> None:
        history, steps = self.history, len(self.shares)
        history.backend = self.stepper.backend
        costs = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0), *parts])
        if steps > 1:
            costs = (costs[: len(costs) // steps * steps].reshape(-1, steps) * self.shares).sum(1)
        history.loss += costs.tolist()
        if self._bar is not None and history.loss:
            text = f"epoch {len(history.loss)}/{self.epochs}, cost {history.loss[-1]:.4g}"
            self._bar.set_postfix_str(text, refresh=False)


@contextmanager
def _undone_on_bad_data(run: _Run) -> Iterator[None]:
    """Only the loss knows which labels are bad, so an error in the first epoch undoes it."""
    stepper = run.stepper
    kept = [value for state in stepper.optimizer.state for value in state.values()]
    initial = [(value, value._read()) for value in (*stepper.parameters, *kept)]
    try:
        yield
    except (ValueError, TypeError, IndexError):
        if not run.data_is_good:
            commit(initial)
        raise
    finally:
        stepper.clear_gradients()


def _warn_if_out_of_reach(model: Any, loss: Any, y: Array) -> None:
    """Regression with the default output would settle at 1, with no other sign of trouble."""
    squashed = type(model) is MLP and model.output is sigmoid
    if squashed and loss in (quadratic_cost, mse_loss) and y.shape[1:]:
        low, high = y.min(), y.max()
        if low < -10 or high > 10:
            warnings.warn(
                f"the targets run from {low:g} to {high:g}, but a sigmoid output stays between 0 "
                "and 1; build the network with output=None",
                stacklevel=3,
            )


def _count(name: str, number: Any, least: int) -> int:
    if not isinstance(number, int | np.integer) or isinstance(number, bool):
        raise TypeError(f"{name} must be an integer, got {number!r}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return int(number)
