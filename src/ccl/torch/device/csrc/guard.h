// Devices, streams and events. A stream's id is the number of its queue in the runtime.
#pragma once

#include "python.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace ccl {

// The runtime's own record of what is current in this thread. Guards use it in destructors, where
// Python must not run: it could raise KeyboardInterrupt.
class Current {
  public:
    static Current &get() {
        thread_local Current current;
        return current;
    }

    c10::DeviceIndex device() const {
        return *device_ < 0 ? *default_device_ : *device_;
    }
    void set_device(c10::DeviceIndex index) {
        *device_ = index;
    }
    int &stream(c10::DeviceIndex index) {
        return streams_[index];
    }

  private:
    Current() : arrays_(call<Held *>("current_arrays")) {
        in_python([&] {
            auto address = [&](int at) {
                py::buffer array = object_of(arrays_.get())[py::int_(at)];
                return static_cast<int *>(array.request().ptr);
            };
            default_device_ = address(0), device_ = address(1), streams_ = address(2);
        });
    }

    Reference arrays_;
    int *default_device_, *device_, *streams_;
};

// The runtime fixes the count at its start. Relaxed: it publishes nothing else.
inline std::atomic<int> started_count = -1;

inline bool has_started() {
    return started_count.load(std::memory_order_relaxed) >= 0;
}

inline int start() {
    if (!has_started())
        started_count.store(call<int>("start"), std::memory_order_relaxed);
    return started_count.load(std::memory_order_relaxed);
}

// -1 stands for the current device. Starts the runtime.
inline c10::DeviceIndex checked_index(c10::DeviceIndex index) {
    int count = start();
    if (index < 0)
        index = Current::get().device();
    TORCH_CHECK(index >= 0 && index < count, "invalid device npu:", int(index), ", of ", count,
                " (CCL_NPU_COUNT and ASCEND_RT_VISIBLE_DEVICES decide how many there are)");
    return index;
}

inline c10::Stream stream_on(c10::DeviceIndex index, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(NPU, index), id);
}

inline std::pair<int, int> numbers_of(const c10::Stream &stream) {
    TORCH_CHECK(stream.device_type() == NPU, "got ", stream, ", expected a stream of an npu");
    return {checked_index(stream.device_index()), stream.id()};
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override {
        return NPU;
    }

    c10::DeviceIndex deviceCount() const noexcept override {
        try {
            return has_started() ? start() : call<int>("device_count");
        } catch (const python_error &) {
            return 0;
        }
    }

    c10::Device getDevice() const override {
        return {NPU, Current::get().device()};
    }

    void setDevice(c10::Device device) const override {
        Current::get().set_device(checked_index(device.index()));
    }

    void uncheckedSetDevice(c10::Device device) const noexcept override {
        Current::get().set_device(device.index());
    }

    c10::Device exchangeDevice(c10::Device device) const override {
        c10::Device before = getDevice();
        setDevice(device);
        return before;
    }

    c10::DeviceCapability getDeviceCapability(c10::Device) const override {
        return {};
    }

    void synchronizeDevice(c10::DeviceIndex index) const override {
        call("synchronize_device", int(checked_index(index)));
    }

    c10::Stream getStream(c10::Device device) const override {
        auto index = checked_index(device.index());
        return stream_on(index, Current::get().stream(index));
    }

    c10::Stream getDefaultStream(c10::Device device) const override {
        return stream_on(checked_index(device.index()), 0);
    }

    c10::Stream getNewStream(c10::Device device, int priority) const override {
        auto index = checked_index(device.index());
        return stream_on(index, call<int>("new_stream", int(index), priority));
    }

    c10::Stream getStreamFromGlobalPool(c10::Device device, bool is_high) const override {
        return getNewStream(device, -int(is_high));
    }

    c10::Stream exchangeStream(c10::Stream stream) const override {
        auto [index, id] = numbers_of(stream);
        return stream_on(index, std::exchange(Current::get().stream(index), id));
    }

    bool queryStream(const c10::Stream &stream) const override {
        return call<bool>("query_stream", numbers_of(stream));
    }

    void synchronizeStream(const c10::Stream &stream) const override {
        call("synchronize_stream", numbers_of(stream));
    }

    void recordDataPtrOnStream(const c10::DataPtr &data, const c10::Stream &stream) const override {
        if (data.get_deleter() == give_up)
            call("record_stream", object_of(data.get_context()), numbers_of(stream));
    }

    void record(void **event, const c10::Stream &stream, c10::DeviceIndex,
                c10::EventFlag flag) const override {
        if (!*event)
            *event = call<Held *>("new_event", flag == c10::EventFlag::BACKEND_DEFAULT);
        call("record_event", object_of(*event), numbers_of(stream));
    }

    void block(void *event, const c10::Stream &stream) const override {
        if (event)
            call("wait_event", object_of(event), numbers_of(stream));
    }

    bool queryEvent(void *event) const override {
        return !event || call<bool>("query_event", object_of(event));
    }

    void synchronizeEvent(void *event) const override {
        if (event)
            call("synchronize_event", object_of(event));
    }

    double elapsedTime(void *first, void *second, c10::DeviceIndex) const override {
        TORCH_CHECK(first && second, "elapsed_time needs two events that have been recorded");
        return call<double>("elapsed_ms", object_of(first), object_of(second));
    }

    void destroyEvent(void *event, c10::DeviceIndex) const noexcept override {
        give_up(event);
    }
};

inline Guard &guard = *new Guard; // Like all that torch is given, it must outlast static objects.

} // namespace ccl
