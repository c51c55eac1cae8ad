"""Which operators run on the host by name, and those that are written in terms of others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LAYOUT_ONLY = (
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("resize_", "set_.source_Storage", "set_.source_Storage_storage_offset"),
    *("set_.source_Tensor", "is_set_to"),
)

_DEVICE, _AUTOGRAD = "PrivateUse1", "AutogradPrivateUse1"
_kernels: list[tuple[str, Callable[..., Any], tuple[str, ...]]] = []
_library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]


def names_on_host() -> list[str]:
    """A kernel for every device outranks a fallback, but would not give the CPU's bits."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    for_every_device = {
        *registered("CompositeExplicitAutograd"),
        *registered("CompositeImplicitAutograd"),
    }
    both = for_every_device.intersection(registered("CPU"))
    ask_the_device = ["copy_", "convolution", "_convolution", "convolution_backward"]
    warn_in_their_out_form = ["mse_loss", "smooth_l1_loss"]
    return (
        ask_the_device
        + warn_in_their_out_form
        + sorted(name for name in both if name.startswith("aten::"))
    )


def register() -> None:
    for name, kernel, keys in _kernels:
        for key in keys:
            _library.impl(name, kernel, key)  # type: ignore[no-untyped-call]


def _kernel(name: str, *, with_autograd: bool = False) -> Callable[[Callable[..., Any]], None]:
    """`with_autograd` has autograd follow the operators inside, in place of its own formula."""
    keys = (_DEVICE, _AUTOGRAD) if with_autograd else (_DEVICE,)
    return lambda kernel: _kernels.append((name, kernel, keys))


@_kernel("set_")
def _set_empty(tensor: Tensor) -> Tensor:
    """The CPU's kernel would give it a storage on the CPU."""
    return tensor.set_(tensor.new_empty(0).untyped_storage(), 0, (0,), (1,))


@_kernel("_efficientzerotensor")
def _zeros(size: list[int], **options: Any) -> Tensor:
    """Torch's own has no memory, and kernels would read it."""
    return torch.zeros(size, **options)


@_kernel("_lazy_clone")
def _clone_now(tensor: Tensor) -> Tensor:
    """Torch's copy on write takes an allocation's address for its owner."""
    return tensor.clone()


@_kernel("_nested_tensor_from_mask_left_aligned")
def _can_nest(source: Tensor, mask: Tensor) -> bool:
    """So TransformerEncoder keeps its padded tensors, since the device has no nested ones."""
    return False


# ---- Dropout. The fused form takes no generator, and rounds otherwise than the CPU's. ----


@_kernel("dropout", with_autograd=True)
def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    if p == 0 or not train or not x.numel():
        return x
    return x * (x.new_zeros(()) if p == 1 else torch.empty_like(x).bernoulli_(1 - p).div_(1 - p))


@_kernel("native_dropout")
def _native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.empty_like(x, memory_format=torch.contiguous_format).bernoulli_(1 - p)
    return x.mul(mask).mul_(0 if p == 1 else 1 / (1 - p)), mask.bool()


# ---- Recurrent cells, which torch takes to be fused on every accelerator. ----


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@_kernel("_thnn_fused_lstm_cell", with_autograd=True)
def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_hidden, hidden_bias) + _biased(from_input, input_bias)
    take, keep, candidate, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + take.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


@_kernel("_thnn_fused_gru_cell", with_autograd=True)
def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x_reset, x_update, x_new = _biased(from_input, input_bias).chunk(3, 1)
    h_reset, h_update, h_new = _biased(from_hidden, hidden_bias).chunk(3, 1)
    new = (x_new + h_new * (h_reset + x_reset).sigmoid()).tanh()
    return (hidden - new) * (h_update + x_update).sigmoid() + new, hidden.new_empty(0)


# ---- The steps of SyncBatchNorm, which the CPU lacks. Statistics are per channel, on axis 1. ----


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _spread(per_channel: Tensor, x: Tensor) -> Tensor:
    return per_channel.view(-1, *[1] * (x.ndim - 2))


@_kernel("batch_norm_stats")
def _own_statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, _other_axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel("batch_norm_gather_stats_with_counts")
def _joint_statistics(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = counts.to(means.dtype)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((invstds.pow(-2) - eps + (means - mean).square()) * counts).sum(0)
    for running, latest in (running_mean, mean), (running_var, squares / (total - 1)):
        if running is not None:
            running.data.lerp_(latest.to(running.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


@_kernel("batch_norm_elemt")
def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    y = (x - _spread(mean, x)) * _spread(invstd if weight is None else invstd * weight, x)
    return (y if bias is None else y + _spread(bias, x)).to(x.dtype)


@_kernel("batch_norm_backward_reduce")
def _gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    plain = grad.sum(_other_axes(x), dtype=mean.dtype)
    centred = (grad * (x - _spread(mean, x))).sum(_other_axes(x))
    dtype = mean.dtype if weight is None else weight.dtype
    return plain, centred, (centred * invstd).to(dtype), plain.to(dtype, copy=True)


@_kernel("batch_norm_backward_elemt")
def _input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    along_x = (x - _spread(mean, x)) * _spread(invstd.square() * centred / total, x)
    scale = _spread(invstd if weight is None else invstd * weight, x)
    return ((grad - _spread(plain / total, x) - along_x) * scale).to(x.dtype)
