"""Torch's npu device in one process, against the CPU and against `ccl.npu`."""

import _thread
import copy
import io
import operator
import os
import pickle
import signal
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import case, run_cases, same, values
from torch import nn
from torch.utils.checkpoint import checkpoint

import ccl
import ccl.torch.npu
from ccl import npu


@case
def starts_at_the_first_use():
    torch.manual_seed(1)
    assert torch.npu.is_available() and torch.npu.device_count() == torch.accelerator.device_count()
    assert torch.accelerator.current_accelerator().type == "npu"
    nn.Linear(2, 2)(torch.ones(2)).sum().backward()
    npu.set_option("compile_mode", "jit")  # Only possible before the start.
    assert not torch.npu.is_initialized()
    x = values(0, 5).npu()
    assert x.is_npu and x.device == torch.device("npu:0") and npu.is_initialized()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
        self.head.weight = self.embed.weight
        self.local = nn.Sequential(nn.Conv1d(32, 32, 3, padding=1), nn.BatchNorm1d(32), nn.SiLU())
        self.dropping = nn.TransformerEncoderLayer(32, 4, 64, 0.1, "gelu", batch_first=True)
        self.fused = nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True)
        self.norm = nn.RMSNorm(32)

    def forward(self, tokens):
        x = self.local(self.embed(tokens).transpose(1, 2)).transpose(1, 2)
        x = checkpoint(self.dropping, x, use_reentrant=False)
        return self.head(self.norm(self.fused(x)))


def trained(device, make_optimizer):
    torch.manual_seed(0)
    model = Model().to(device)
    assert model.head.weight is model.embed.weight
    optimizer, losses = make_optimizer(model.parameters()), []
    torch.manual_seed(1)
    for step in range(3):
        tokens = values(step, 4, 9, dtype=torch.int64, high=50).to(device)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.detach())
    return [x.cpu() for x in (*losses, *model.state_dict().values())]


@case
def training_has_the_cpus_bits():
    for make_optimizer in (
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
        torch.optim.AdamW,
        lambda p: torch.optim.Adam(p, fused=True),
    ):
        same(trained("npu:2", make_optimizer), trained("cpu", make_optimizer))


@case
def recurrent_and_padded_models_agree_to_rounding():
    for model in nn.LSTM(4, 6, 2), nn.GRU(4, 6, bidirectional=True):
        x, moved = torch.randn(5, 3, 4), copy.deepcopy(model).npu()
        model(x)[0].square().sum().backward()
        moved(x.npu())[0].square().sum().backward()
        for ours, cpus in zip(moved.parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.cpu(), cpus.grad)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)[~padding]
        actual = encoder.npu()(x.npu(), src_key_padding_mask=padding.npu())[~padding]
    torch.testing.assert_close(actual.cpu(), expected)


@case
def autocast_and_loss_scaling():
    layer, x = nn.Linear(4, 4).npu(), torch.randn(3, 4, device="npu")
    for dtype in torch.float16, torch.bfloat16:
        with torch.autocast("npu", dtype):
            y = layer(x)
            assert (y.dtype, y.softmax(0).dtype, y.sum().dtype) == (dtype, *[torch.float32] * 2)
        same(y, nn.functional.linear(x.to(dtype), layer.weight.to(dtype), layer.bias.to(dtype)))
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval().npu()
    with torch.autocast("npu"):
        unfused = encoder(layer(x[None]))
        with torch.no_grad():  # Torch 2.13 then takes its fused kernel, whose result is float16.
            assert torch.allclose(encoder(layer(x[None])).float(), unfused, atol=0.02)
    scaler, optimizer = torch.npu.amp.GradScaler(2.0**40), torch.optim.SGD(layer.parameters(), 1)
    before = layer.weight.detach().clone()
    with torch.npu.amp.autocast():
        scaler.scale(layer(x).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**39 and layer.weight.equal(before)


@case
def random_numbers():
    torch.manual_seed(5)
    expected = [torch.randn(3), torch.rand(100), torch.randperm(9)]
    host_state = torch.get_rng_state()
    same(torch.randn(3, device="npu").cpu(), expected[0])
    state = torch.npu.get_rng_state()
    for _ in range(2):
        same(
            [torch.rand(100, device="npu").cpu(), torch.randperm(9, device="npu").cpu()],
            expected[1:],
        )
        torch.npu.set_rng_state(state)
    same(torch.randn(3, device="npu:1").cpu(), expected[0])
    same(torch.get_rng_state(), host_state)
    own = torch.Generator("npu").manual_seed(5)
    same(torch.randn(3, device="npu", generator=own).cpu(), expected[0])
    with pytest.raises(RuntimeError, match="'npu' device type for generator"):
        torch.randn(3, device="npu", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="state of 5056 bytes"):
        torch.npu.set_rng_state(host_state)


@case
def save_load_and_copy():
    base = values(0, 4, 6).npu(3)
    torch.save({"base": base, "view": base.T[1:]}, file := io.BytesIO())
    for place, device in (None, "npu:3"), ("cpu", "cpu"), ("npu:1", "npu:1"):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert str(loaded["view"].device) == device
        loaded["base"] += 1
        same(loaded["view"].cpu(), values(0, 4, 6).T[1:] + 1)
    for twin in copy.deepcopy(base), pickle.loads(pickle.dumps(base)), base._lazy_clone():
        same(twin.add_(1), base + 1)


@case
def pinned_memory():
    pinned = values(0, 8).pin_memory()
    assert pinned.is_pinned() and pinned[4:].is_pinned() and not values(0, 8).is_pinned()
    same(pinned.to("npu", non_blocking=True).cpu(), values(0, 8))
    loader = torch.utils.data.DataLoader(values(0, 4, 2), 2, pin_memory=True, num_workers=1)
    assert [batch.is_pinned() for batch in loader] == [True, True]


@case
def mistakes_raise_as_on_hardware():
    x = values(0, 3, 3).npu()
    for other in x.cpu(), x.to("npu:1"):
        for mix in (
            torch.add,
            torch.mm,
            lambda a, b: torch.cat([a, b]),
            lambda a, b: b.copy_(a).mul_(a),
        ):
            with pytest.raises(RuntimeError, match="same device"):
                mix(x, other)
    same((x * torch.tensor(2.0))[torch.tensor([1])].cpu(), values(0, 3, 3)[1:2] * 2)
    with pytest.raises(TypeError, match=r"Use Tensor.cpu\(\)"):
        x.numpy()
    for choose in torch.npu.set_device, lambda index: torch.ones(1, device=f"npu:{index}"):
        with pytest.raises(RuntimeError, match=r"invalid device.*CCL_NPU_COUNT"):
            choose(8)
    for bad in torch.ones(1), x.to("npu:1"):
        with pytest.raises(RuntimeError, match="device"):
            x.clone().set_(bad)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        x.sum()


@case
def what_is_unsupported_raises_by_name():
    import torch_npu

    x = torch.ones(2, 2, device="npu")
    for name, call in {
        "_to_sparse": x.to_sparse,
        "quantize_per_tensor": lambda: torch.quantize_per_tensor(x, 1, 0, torch.qint8),
        "_cudnn_init_dropout_state": lambda: torch._cudnn_init_dropout_state(
            0, True, 0, dtype=torch.uint8, device="npu"
        ),
        "npu_rms_norm": lambda: torch_npu.npu_rms_norm(x, x),
    }.items():
        with pytest.raises(NotImplementedError, match=name):
            call()
    with pytest.raises(AttributeError, match="NPUGraph"):
        torch.npu.NPUGraph()
    with pytest.raises(ccl.UsageError, match="missing from the graph"), npu.graph(npu.Graph()):
        x.add_(1)


@case
def memory_is_the_runtimes():
    with torch.npu.device(4):
        ours, torchs = npu.empty(1000, "uint8"), torch.empty(3000, dtype=torch.uint8, device="npu")
        assert torchs.device.index == ours.device == 4
        assert npu.memory_allocated() == torch.accelerator.memory_allocated() == 1536 + 3072
        del torchs
        assert npu.memory_allocated() == torch.npu.memory_allocated("npu:4") == 1536
        assert torch.accelerator.max_memory_allocated() == 1536 + 3072
        assert torch.accelerator.get_memory_info() == npu.mem_get_info()
        del ours
        torch.accelerator.empty_cache()
        assert npu.memory_reserved() == 0

        npu.set_per_process_memory_fraction((30 << 20) / npu.mem_get_info()[1])
        x = torch.ones(4 << 20, device="npu", requires_grad=True)
        for exhaust in lambda: x + 1, lambda: x.sum().backward():
            with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory") as caught:
                exhaust()
            assert isinstance(caught.value, npu.OutOfMemoryError)
    assert npu.current_device() == 0
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
        torch.ones(1, device="npu").expand(1 << 48).relu()


@case
def streams_and_devices_are_the_runtimes():
    stream = torch.npu.Stream(5)
    with torch.npu.stream(stream):
        ours = npu.current_stream()
        assert ours.device == npu.current_device() == 5 and ours != npu.default_stream()
    assert npu.current_device() == 0 and npu.current_stream(5) == npu.default_stream(5)
    seen = []
    with npu.stream(ours):
        assert torch.npu.current_stream() == torch.accelerator.current_stream() == stream
        thread = threading.Thread(target=lambda: seen.append(torch.npu.current_stream(5)))
        thread.start()
        thread.join()
        x = torch.ones(1, device="npu", requires_grad=True)
        x.register_hook(lambda _: seen.append(npu.current_stream()))
        x.sum().backward()
    assert seen == [torch.npu.default_stream(5), ours]

    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record(stream)
    ours.launch_host_func((gate := threading.Event()).wait)
    stream.record_event(end)
    assert not end.query() and not stream.query()
    gate.set()
    end.synchronize()
    assert start.elapsed_time(end) > 0


@case
def operators_follow_the_runtimes_jobs_on_their_stream():
    ours, stream = npu.tensor(np.arange(4.0)), npu.Stream()
    torchs = ccl.torch.npu.as_torch(ours)
    with npu.stream(stream):
        stream.launch_host_func((gate := threading.Event()).wait)
        ours += 1
        threading.Timer(0.05, gate.set).start()
        assert (torchs * 2).tolist() == [2, 4, 6, 8]
        stream.launch_host_func(lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            torchs.sum()


@case
def tensors_pass_without_a_copy():
    assert ccl.torch.npu.__all__ == ["as_ccl", "as_torch"]
    torchs = values(0, 4, 6, dtype=torch.bfloat16, high=100).npu(1).T[2:]
    for ours in ccl.torch.npu.as_ccl(torchs), npu.from_dlpack(torchs):
        assert (ours.data_ptr(), ours.device, ours.stride()) == (torchs.data_ptr(), 1, (1, 6))
    back = ccl.torch.npu.as_torch(ours)
    assert back.device == torchs.device and back.is_set_to(back) and back.equal(torchs)
    held = npu.memory_allocated(1)
    ours += 1
    del ours, torchs
    assert npu.memory_allocated(1) == held
    same(back.cpu(), values(0, 4, 6, dtype=torch.bfloat16, high=100).T[2:] + 1)
    with pytest.raises(RuntimeError, match="resiz"):
        back.resize_(1000)
    with pytest.raises(ccl.ArgumentError, match="on cpu, expected"):
        ccl.torch.npu.as_ccl(back.cpu())
    with pytest.raises(ccl.ArgumentError, match="contiguous"):
        ccl.torch.npu.as_torch(npu.ones(3)[::-1])
    with ccl.init() as comm, pytest.raises(ccl.ArgumentError, match="from_dlpack"):
        comm.all_reduce(back)


@case
def options_of_the_runtime_hold():
    x = torch.tensor([3e38, 1.0], device="npu")
    with tempfile.TemporaryDirectory() as folder:
        npu.set_option("overflow_mode", "saturation")
        npu.set_option("dump_path", folder)
        y = x * 2
        npu.set_option("overflow_mode", "auto")
        npu.set_option("dump_path", None)
        saved = [np.load(path).tolist() for path in sorted(Path(folder).glob("*/*.mul.*.npy"))]
    assert saved == [x.tolist(), y.tolist()] and y.tolist() == [torch.finfo().max, 2]
    assert torch.npu.get_npu_overflow_flag()


@case
def use_after_a_fork_raises():
    x = torch.ones(3, device="npu")
    if (pid := os.fork()) == 0:
        n_refused = 0
        for use in x.zero_, x.cpu, torch.npu.synchronize, lambda: torch.empty(1, device="npu"):
            try:
                use()
            except RuntimeError as error:
                n_refused += "forked subprocess" in str(error)
        os._exit(n_refused)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 4 and x.tolist() == [1, 1, 1]


@case
def ctrl_c_during_an_operator_comes_out_of_it():
    """Torch must not be ended by it in a destructor, nor Python swallow it in a finalizer."""
    stream, x = torch.npu.Stream(), torch.ones(4, device="npu")
    steps = [x.clone().untyped_storage().resize_, _thread.interrupt_main, x.new_empty]
    with pytest.raises(KeyboardInterrupt), stream:
        # No Python runs between these: memory is freed, the signal trips, and more is taken.
        list(map(operator.call, steps, [0, signal.SIGINT, 4]))
    assert torch.npu.current_stream() == torch.npu.default_stream() and x.sum() == 4


@case
def threads_train_at_once():
    def train(index):
        weight = values(index, 8, 8).to(f"npu:{index % 2}").requires_grad_()
        with torch.npu.stream(torch.npu.Stream(weight.device)):
            for _ in range(50):
                (weight @ weight).sum().backward()
        gradients[index] = weight.grad.cpu()

    gradients = {}
    threads = [threading.Thread(target=train, args=[index]) for index in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    for index in range(4):
        weight = values(index, 8, 8)
        same(gradients[index], 50 * (weight.sum(1) + weight.sum(0)[:, None]))


@case
def compiled_models_run():
    def function(x):
        y = (x @ x).relu()
        print(end="")  # Breaks the graph.
        return y.sum()

    x = values(0, 4, 4).npu().requires_grad_()
    compiled = torch.compile(function, backend="aot_eager")
    same(*(list(torch.autograd.grad(each(x), x)) for each in (compiled, function)))


run_cases()
