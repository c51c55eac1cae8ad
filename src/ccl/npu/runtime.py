"""The state of the simulated runtime, and its one-time start.

Importing this touches nothing. The parts that only a started runtime needs are imported by the
step that starts them, because every communicator's init imports this module.
"""

from __future__ import annotations

import array
import operator
import os
import re
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex

from ccl import log, settings
from ccl.errors import ArgumentError, Error, UsageError
from ccl.npu import options
from ccl.npu.options import Options
from ccl.npu.queues import StreamQueue, fast_path_blockers
from ccl.npu.soc import SOCS, Soc, find_soc

if TYPE_CHECKING:
    from ccl.npu.allocator import MemPool
    from ccl.npu.captures import Capture
    from ccl.npu.checker import Checker
    from ccl.npu.dump import Dump
    from ccl.npu.elementwise import Modes
    from ccl.npu.hardware import Device

DeviceLike = SupportsIndex | str | None

NO_DEVICE = -1

_DEFAULT_STREAMS = array.array("i", [0]) * options.MAX_DEVICES
_FIXED_AT_START = ("lazy_set_device", "compile_mode", "compile_sizes")


class DeferredCallError(Error, RuntimeError):
    """A call that `lazy_call` queued has failed at the start. Its own error is the cause."""


class ThreadState(threading.local):
    """What is current in one thread. C++ reads and writes the arrays too, without the GIL."""

    def __init__(self) -> None:
        self.starting = False
        self.device = array.array("i", [NO_DEVICE])
        self.streams = array.array("i", _DEFAULT_STREAMS)  # The number of each device's.
        weakref.finalize(self.streams, fast_path_blockers.discard, id(self.streams))
        self.pools: dict[int, MemPool] = {}
        self.capture: Capture | None = None


class Runtime:
    """There is one in a process: `runtime`."""

    def __init__(self) -> None:
        self.initialized = False
        self.ready = False  # Initialised, and a device has been selected.
        self.plain = False  # Ready, and no mode or capture needs to see each job.
        self.thread = ThreadState()
        self.forked = False
        self.default_device = array.array("i", [0])  # For threads that have chosen none.
        self.captures: dict[StreamQueue, Capture] = {}
        self.devices: list[Device] = []
        self.options = Options()
        self.soc: Soc = SOCS[0]
        self.dump: Dump | None = None
        self.checker: Checker | None = None
        self.saturating = False
        self.deterministic = False
        self.timeout_s = self.options.op_timeout
        self._lock = threading.RLock()
        self._native_started = False
        self._device_selected = False
        self._overrides: dict[str, Any] = {}
        self._queued: list[tuple[Callable[[], object], str]] = []
        self._publish()

    def start(self) -> None:
        """Initialise, once. Other threads wait; after a failure the next call tries again."""
        if self.initialized or self.thread.starting:
            return
        if self.forked:
            raise UsageError(
                "cannot re-initialize the NPU in a forked subprocess: use the 'spawn' start "
                "method or ccl.spawn, or fork before the first use of a device"
            )
        with self._lock:
            if self.initialized:
                return
            self.thread.starting = True
            try:
                if not self._native_started:
                    self._start_native()
                self._run_queued_calls()
            finally:
                self.thread.starting = False
            self.initialized = True
            self._publish()

    def call_when_started(self, function: Callable[[], object]) -> None:
        """Call `function` now if the runtime has started, else as the last part of its start."""
        from ccl.engine.sites import show_call_site  # Late, because the engine imports numpy.

        with self._lock:
            if not self.initialized and not self.thread.starting:
                self._queued.append((function, show_call_site()))
                return
        function()

    def device(self, which: DeviceLike = None) -> Device:
        """The device that `which` names, by default the current one. Starts the runtime."""
        if not self.ready:
            self.start()
            self._select_device()
        if which is None and (which := self.thread.device[0]) == NO_DEVICE:
            which = self.default_device[0]
        if type(which) is int and 0 <= which < len(self.devices):
            return self.devices[which]
        return self.devices[self.index_of(which)]

    def current_queue(self, which: DeviceLike = None) -> StreamQueue:
        """The queue of this thread's current stream on that device. Starts the runtime."""
        device = self.device(which)
        return device.queues[self.thread.streams[device.index]]

    def set_queue(self, queue: StreamQueue) -> None:
        """Make it this thread's current one on its device."""
        streams = self.thread.streams
        streams[queue.device] = queue.number
        if queue.is_default and streams == _DEFAULT_STREAMS:
            fast_path_blockers.discard(id(streams))
        else:
            fast_path_blockers.add(id(streams))

    def index_of(self, which: DeviceLike) -> int:
        """The checked index for None, 1, "npu" or "npu:1". Does not start the runtime."""
        index = -1
        if which is None or (isinstance(which, str) and which.strip().lower() == "npu"):
            if (index := self.thread.device[0]) == NO_DEVICE:
                index = self.default_device[0]
        elif isinstance(which, str):
            if match := re.fullmatch(r"npu:([0-9]{1,9})", which.strip().lower()):
                index = int(match[1])
        elif isinstance(which, SupportsIndex) and not isinstance(which, bool):
            index = operator.index(which)
        count = self.device_count()
        if not 0 <= index < count:
            choices = f"expected 0..{count - 1}, or 'npu:N'" if count else "no device is visible"
            raise ArgumentError(
                f"invalid device {index if which is None else which!r}: {choices} "
                "(CCL_NPU_COUNT and ASCEND_RT_VISIBLE_DEVICES decide how many there are)"
            )
        return index

    def device_count(self) -> int:
        """Read from the environment each time, until the start fixes it."""
        return len(self.devices or options.visible_devices())

    def tiling_modes(self) -> Modes:
        """What an operator's tiling depends on, besides its operands."""
        return self.soc.name, self.saturating, self.deterministic

    def set_option(self, name: str, value: object) -> None:
        """Override a key of the config file."""
        parsed = options.parse_option(name, value)
        with self._lock:
            if not self._native_started:
                self._overrides[name] = parsed
                return
            if name in _FIXED_AT_START:
                raise UsageError(f"{name} only acts at the start: set it before using a device")
            wanted = self.options._replace(**{name: parsed})
            if name == "dump_path":
                self._start_dump(wanted)
            if self._device_selected:
                self._choose_overflow_mode(wanted)
                self._apply_determinism_and_timeout(wanted)
            self.options = wanted
            for device in self.devices:
                device.allocator.options = wanted
            self._publish()

    def begin_capture(self, capture: Capture) -> None:
        """In this thread. Other queues join it through `captures`."""
        with self._lock:
            self.thread.capture = self.captures[capture.origin] = capture
            self._publish()

    def end_capture(self) -> None:
        with self._lock:
            capture, self.thread.capture = self.thread.capture, None
            for queue in [queue for queue, its in list(self.captures.items()) if its is capture]:
                del self.captures[queue]
            self._publish()

    def _start_native(self) -> None:
        from ccl.npu.checker import Checker
        from ccl.npu.elementwise import compile_all
        from ccl.npu.hardware import Device

        log.configure()
        self.options = Options(**options.read_config() | self._overrides)
        _log_step("config", settings.read("CCL_NPU_CONFIG") or "no file")
        checking = settings.parse_bool(settings.read("CCL_NPU_CHECK") or "0", "CCL_NPU_CHECK")
        self.checker = Checker() if checking else None
        self._start_dump(self.options)
        try:
            self.devices = [
                Device(*indices, self.options, self.checker)
                for indices in enumerate(options.visible_devices())
            ]
            _log_step("allocators", f"caching and workspace, for {len(self.devices)} devices")
            eager_device = not self.options.lazy_set_device
            if eager_device:
                _log_step("device", self.index_of(None))
            self.soc = find_soc(settings.read("CCL_NPU_SOC") or SOCS[0].name, "CCL_NPU_SOC")
            capacity = options.memory_override() or self.soc.memory_bytes
            for device in self.devices:
                device.memory.capacity = capacity
            _log_step("SoC", f"{self.soc.name} with {capacity} bytes")
            if eager_device:
                self._choose_overflow_mode(self.options)
            if self.options.compile_mode == "eager":
                compile_all(self.options.compile_sizes, self.tiling_modes())
            _log_step("compile mode", self.options.compile_mode)
            if eager_device:
                self._apply_determinism_and_timeout(self.options)
        except BaseException:
            self.devices = []
            raise
        self._device_selected = eager_device
        self._native_started = True

    def _select_device(self) -> None:
        """The steps of the start that `lazy_set_device` puts off until a device is used."""
        with self._lock:
            if not self._device_selected:
                _log_step("device", self.index_of(None))
                self._choose_overflow_mode(self.options)
                self._apply_determinism_and_timeout(self.options)
                self._device_selected = True
                self._publish()

    def _start_dump(self, wanted: Options) -> None:
        from ccl.npu.dump import Dump

        self.dump = Dump(wanted.dump_path) if wanted.dump_path else None
        _log_step("dump", wanted.dump_path or "off")

    def _choose_overflow_mode(self, wanted: Options) -> None:
        if wanted.overflow_mode == "inf_nan" and not self.soc.supports_inf_nan:
            raise ArgumentError(
                f"overflow_mode='inf_nan': {self.soc.name} lacks it; expected auto or saturation"
            )
        self.saturating = wanted.overflow_mode == "saturation" or not self.soc.supports_inf_nan
        _log_step("overflow mode", "saturation" if self.saturating else "inf_nan")

    def _apply_determinism_and_timeout(self, wanted: Options) -> None:
        self.deterministic = wanted.deterministic
        _log_step("determinism", wanted.deterministic)
        self.timeout_s = wanted.op_timeout
        _log_step("operator timeout", f"{wanted.op_timeout:g} s")

    def _run_queued_calls(self) -> None:
        while self._queued:
            function, site = self._queued.pop(0)  # Taken first, or a retry could never succeed.
            try:
                function()
            except Exception as error:
                raise DeferredCallError(
                    f"the call queued at {site} failed when the NPU runtime started: {error!r}"
                ) from error

    def _publish(self) -> None:
        self.ready = self.initialized and self._device_selected
        self.plain = self.ready and not (
            self.checker or self.dump or self.saturating or self.captures
        )
        (fast_path_blockers.discard if self.plain else fast_path_blockers.add)(self)

    def _after_fork(self) -> None:
        # The streams' threads are gone, and device memory is still shared with the parent.
        self._lock = threading.RLock()
        if self._native_started:
            self.forked = True
            self.initialized = self.deterministic = False
            self._publish()


def _log_step(step: str, outcome: object) -> None:
    log.logger.info("NPU init: %s: %s", step, outcome)


runtime = Runtime()
os.register_at_fork(after_in_child=runtime._after_fork)
