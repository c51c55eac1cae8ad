"""A tensor's autograd data, under PyTorch's names. It is kept for the program, never computed."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

from ccl.errors import ArgumentError
from ccl.npu.layout import TensorBase


class AutogradData(NamedTuple):
    grad: TensorBase | None = None
    grad_fn: Callable[..., Any] | None = None


NO_AUTOGRAD_DATA = AutogradData()


class GradientHolder(TensorBase):
    """The base of `Tensor`: where a hand-written backward pass keeps its gradients and nodes."""

    __slots__ = ("_autograd",)
    _autograd: AutogradData

    def _fits_as_grad(self, other: object) -> bool:
        layout = self.shape, self.dtype, self.device
        return isinstance(other, TensorBase) and (other.shape, other.dtype, other.device) == layout

    @property
    def grad(self) -> Self | None:
        """A place for a hand-written backward pass to keep this tensor's gradient.

        Nothing computes it. It can be set to None, or to a tensor of the same shape, dtype and
        device.
        """
        return cast("Self | None", self._autograd.grad)

    @grad.setter
    def grad(self, grad: Self | None) -> None:
        if grad is not None and not self._fits_as_grad(grad):
            raise ArgumentError(f"grad={grad!r}: expected None, or a tensor like {self!r}")
        self._autograd = self._autograd._replace(grad=grad)

    _grad = grad

    @property
    def _grad_fn(self) -> Callable[..., Any] | None:
        return self._autograd.grad_fn

    @_grad_fn.setter
    def _grad_fn(self, function: Callable[..., Any] | None) -> None:
        if function is not None and not callable(function):
            raise ArgumentError(f"_grad_fn={function!r}: expected None or a function")
        self._autograd = self._autograd._replace(grad_fn=function)

    @property
    def grad_fn(self) -> Callable[..., Any] | None:
        """The node that a hand-written backward pass assigned to `_grad_fn`, or None."""
        return self._autograd.grad_fn

    @property
    def is_leaf(self) -> bool:
        """Whether it has no `grad_fn`."""
        return self._autograd.grad_fn is None

    @property
    def retains_grad(self) -> bool:
        """Whether it holds a gradient although it is no leaf."""
        return not self.is_leaf and self._autograd.grad is not None
