"""The built-in operators. Each checks its arguments in the caller, then launches one job."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ccl import dlpack
from ccl.errors import ArgumentError
from ccl.npu import elementwise, jobs
from ccl.npu.arguments import FLOAT32, Array, address_of, is_extension_float, is_number
from ccl.npu.layout import TensorBase
from ccl.npu.overflow import saturate
from ccl.npu.runtime import runtime
from ccl.npu.uses import Run

_T = TypeVar("_T", bound=TensorBase)


def apply(op_type: str, *operands: _T | complex | np.generic, out: _T | None = None) -> _T:
    """Apply an elementwise operator. An operand that is no tensor or number is a TypeError."""
    tensors = [operand for operand in operands if isinstance(operand, TensorBase)]
    for operand in operands:
        if not isinstance(operand, TensorBase) and not is_number(operand):
            raise TypeError(f"{op_type}: expected a tensor or a number, not {type(operand)}")
    ufunc = elementwise.UFUNCS[op_type]
    try:
        *dtypes, result_dtype = ufunc.resolve_dtypes((*map(_promotion_type, operands), None))
        with np.errstate(over="ignore"):
            inputs = [
                operand._array if isinstance(operand, TensorBase) else np.array(operand, dtype)
                for operand, dtype in zip(operands, dtypes, strict=True)
            ]
        shape = np.broadcast(*inputs).shape
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"{op_type} of {' and '.join(map(repr, operands))}: {error}") from None
    if out is None:
        out = tensors[0].new_empty(shape, result_dtype)
    elif shape != out.shape or not np.can_cast(result_dtype, out.dtype, "same_kind"):
        # Not a TypeError, after which Python would quietly rebind the name to a new tensor.
        raise ArgumentError(
            f"{op_type} gives {result_dtype} {shape}, which {out!r} cannot hold; "
            "use the form that makes a new tensor"
        )
    output, device = out._array, runtime.device(out._device)
    compiled = elementwise.compiled(
        op_type, output.size, (*dtypes, result_dtype), runtime.tiling_modes()
    )

    def issue() -> Run:
        workspace = None
        if compiled.workspace_bytes:
            workspace = device.workspace.get(
                runtime.current_queue(device.index), compiled.workspace_bytes
            )
        saturating = runtime.saturating

        def run() -> None:
            with np.errstate(all="ignore"):
                for *sources, target in compiled.tiles([_apart(a, output) for a in inputs], output):
                    ufunc(*sources, out=target)
                    if saturating:
                        saturate(target, device.index, workspace)

        return run

    jobs.launch(op_type, device.index, tensors, [out], issue)
    return out


def matmul(left: _T, right: _T) -> _T:
    """Multiply two matrices into a new tensor, as `@` does, by numpy's rules for batches.

    Raises:
        ArgumentError: The shapes do not fit, or the operands are not tensors on one device.

    Example:
        >>> npu.matmul(npu.ones((2, 3)), npu.ones(3)).tolist()
        [3.0, 3.0]
    """
    if not (isinstance(left, TensorBase) and isinstance(right, TensorBase)):
        raise ArgumentError(f"matmul of {type(left)} and {type(right)}: expected two tensors")
    a, b = left._array, right._array
    try:
        if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(2, b.ndim)]:
            raise ValueError("the inner sizes must be equal")
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        dtype = np.result_type(a, b)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"matmul of {left!r} and {right!r}: {error}") from None
    out = left.new_empty(batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ()), dtype)
    return _compute("MatMul", [left, right], out, lambda c: np.matmul(a, b, c, casting="unsafe"))


def reduce(
    op_type: str,
    function: Callable[..., Any],
    source: _T,
    axis: int | tuple[int, ...] | None,
    keepdims: bool,
) -> _T:
    """Apply a numpy reduction. Narrower floats are accumulated in float32, and rounded once."""
    array = source._array
    try:
        axes = normalize_axis_tuple(range(array.ndim) if axis is None else axis, array.ndim)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{op_type} of {source!r}: axis={axis!r}: {error}") from None
    sizes = [
        1 if at in axes else n for at, n in enumerate(array.shape) if keepdims or at not in axes
    ]
    # In its own type, a sum of bfloat16 ones would stop at 256.
    is_narrow = array.dtype == np.float16 or is_extension_float(array.dtype)
    accumulator = FLOAT32 if is_narrow else None
    out = source.new_empty(sizes, function(np.zeros(1, array.dtype)).dtype)

    def kernel(output: Array) -> None:
        output[...] = function(array, axes, accumulator, keepdims=keepdims)

    return _compute(op_type, [source], out, kernel)


def gather(source: _T, index: tuple[Any, ...]) -> _T:
    """The elements that an index with arrays in it selects."""
    array = source._array
    out = source.new_empty(_selected_shape(array, index))
    output = out._array
    jobs.launch("Gather", out._device, [source], [out], lambda: lambda: _put(output, array[index]))
    return out


def copy_into(target: TensorBase, source: Any, index: tuple[Any, ...] | None = None) -> None:
    """Assign a tensor or host values to `target`, or to the elements that `index` selects."""
    output = target._array
    if index is not None and isinstance(source, TensorBase) and source.dtype != output.dtype:
        uncast, source = source, source.new_empty(source.shape, output.dtype)
        copy_into(source, uncast)  # Apart, so that saturation spares the other elements.
    reads = [source] if isinstance(source, TensorBase) else []
    values = source._array if reads else host_values(source, output.dtype, copy=True)
    shape = output.shape if index is None else _selected_shape(output, index)
    try:
        np.broadcast_to(values, shape)
    except ValueError:
        raise ArgumentError(
            f"cannot copy shape {values.shape} into shape {shape} of {target!r}"
        ) from None

    def run() -> None:
        _put(output, values, ... if index is None else index)

    if values.dtype != output.dtype:
        _compute("Cast", reads, target, lambda _: run())
    else:
        jobs.launch("Copy", target._device, reads, [target], lambda: run)


def initialize(target: TensorBase, values: Array) -> None:
    """Give a new tensor its first values, which do not count as a write.

    On the default stream this is over when it returns, so any stream may use the tensor at once.
    """
    queue = runtime.current_queue(target._device)
    if queue.is_default:
        jobs.prepare_caller(queue, "making a tensor")
        _put(target._array, values)
    else:
        copy_into(target, values)
        target._storage._usage.version = 0


def host_values(values: Any, dtype: np.dtype[Any] | None, *, copy: bool | None = None) -> Array:
    """Numbers from the host as an array."""
    try:
        with np.errstate(over="ignore"):
            try:
                kind = np.asarray(values).dtype.kind
            except TypeError:  # Torch gives numpy no bfloat16 or float8.
                if not hasattr(values, "__dlpack__"):
                    raise
                kind = (values := dlpack.from_dlpack(values)).dtype.kind
            if kind in "OSU":
                raise TypeError("expected numbers")
            return np.array(values, dtype, copy=copy)
    except (BufferError, TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(
            f"cannot put this {type(values).__name__} on a device: {error}"
        ) from None


def _compute(
    op_type: str, reads: Sequence[TensorBase], out: _T, kernel: Callable[[Array], object]
) -> _T:
    """Launch arithmetic that is not tiled."""
    output, device = out._array, out._device

    def issue() -> Run:
        saturating = runtime.saturating

        def run() -> None:
            with np.errstate(all="ignore"):
                kernel(output)
            if saturating:
                saturate(output, device)

        return run

    jobs.launch(op_type, device, reads, [out], issue)
    return out


def _promotion_type(operand: Any) -> Any:
    """A Python number counts by its kind alone, so that it does not widen a tensor."""
    if hasattr(operand, "dtype"):
        return operand.dtype
    if isinstance(operand, bool):
        return np.dtype(bool)
    return next(kind for kind in (int, float, complex) if isinstance(operand, kind))


def _selected_shape(array: Array, index: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(np.broadcast_to(False, array.shape)[index].shape)


def _put(output: Array, values: Array, index: Any = ...) -> None:
    with np.errstate(all="ignore"):
        output[index] = values


def _apart(source: Array, output: Array) -> Array:
    """`source`, or a copy if writing one tile of `output` could change a later tile of it."""
    if source is output or not np.may_share_memory(source, output):
        return source
    same_layout = (source.shape, source.strides) == (output.shape, output.strides)
    return source if same_layout and address_of(source) == address_of(output) else source.copy()
