// The extension. It is one unit, since each would spend most of its time in torch's headers.
// Importing it changes nothing in torch: `install` does.
#include "fallback.h"
#include "kernels.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/csrc/autograd/engine.h>

#include <future>
#include <thread>

namespace ccl {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
    bool isBuilt() const override {
        return true;
    }
    bool isAvailable() const override {
        return deviceCount() > 0;
    }
    void init() const override {
        start();
    }
    bool hasPrimaryContext(c10::DeviceIndex) const override {
        return has_started();
    }
    c10::DeviceIndex deviceCount() const override {
        return guard.deviceCount();
    }
    c10::DeviceIndex getCurrentDevice() const override {
        return guard.getDevice().index();
    }
    void setCurrentDevice(c10::DeviceIndex index) const override {
        guard.setDevice({NPU, index});
    }

    c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
        return guard.exchangeDevice({NPU, index}).index();
    }

    c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
        return exchangeDevice(index);
    }

    const at::Generator &getDefaultGenerator(c10::DeviceIndex index) const override {
        return default_generator(index < 0 ? getCurrentDevice() : index);
    }

    at::Generator getNewGenerator(c10::DeviceIndex index) const override {
        return at::make_generator<Generator>(index, c10::default_rng_seed_val);
    }

    c10::Allocator *getPinnedMemoryAllocator() const override {
        return &pinned_allocator;
    }
    bool isPinnedPtr(const void *address) const override {
        return PinnedAllocator::holds(address);
    }

    void resizePrivateUse1Bytes(const c10::Storage &storage, size_t nbytes) const override {
        resize_storage(storage, nbytes);
    }
};

// Autograd makes its threads at the first backward, for the devices that exist by then.
struct Autograd : torch::autograd::Engine {
    static bool has_run() {
        return bool(get_default_engine().*&Autograd::thread_pool_shared_);
    }

    // A device's thread may still be dropping a backward that has returned. That takes the GIL,
    // which aborts the process once Python is finalizing. So each thread is given one more, which
    // holds nothing of Python's. The wait has a limit, since a daemon's backward may never end.
    static void drain_threads() {
        if (!has_run() || !has_started())
            return;
        std::packaged_task<void()> visit_each([] {
            for (int index = 0; index < start(); index++) {
                at::Tensor leaf = at::empty({0}, c10::Device(NPU, index)).requires_grad_();
                leaf.backward(at::empty_like(leaf));
            }
        });
        std::future<void> visited = visit_each.get_future();
        std::thread visitor(std::move(visit_each));
        if (visited.wait_for(std::chrono::seconds(10)) == std::future_status::ready)
            visitor.join();
        else
            visitor.detach();
    }
};

torch::Library &library(const char *space, c10::DispatchKey key) {
    return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

using Names = std::vector<std::string>;

void install(py::object module, const Names &on_host, const Names &layout_only) {
    using torch::CppFunction;
    callbacks = module.release();
    c10::impl::DeviceGuardImplRegistrar(NPU, &guard);
    c10::SetAllocator(NPU, &device_allocator);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);

    auto &kernels = library("aten", c10::DispatchKey::PrivateUse1);
    kernels.impl("empty.memory_format", empty);
    kernels.impl("empty_strided", empty_strided);
    kernels.impl("record_stream", record_stream);
    for (auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1})
        library("aten", key).impl("_has_compatible_shallow_copy_type", can_swap_data);
    for (const std::string &name : on_host)
        kernels.impl(name.c_str(), CppFunction::makeFromBoxedFunction<run_on_host>());
    for (const std::string &name : layout_only)
        kernels.impl(name.c_str(), CppFunction::makeFromBoxedFunction<change_layout>());
    library("_", c10::DispatchKey::PrivateUse1)
        .fallback(CppFunction::makeFromBoxedFunction<run_on_host>());

    at::autocast::add_casts_for_npu(library("aten", c10::DispatchKey::AutocastPrivateUse1));
    library("_", c10::DispatchKey::AutocastPrivateUse1).fallback(CppFunction::makeFallthrough());
}

c10::Storage wrap_storage(py::object storage) {
    start();
    auto nbytes = storage.attr("nbytes").cast<size_t>();
    return {c10::Storage::use_byte_size_t(), nbytes, data_of(storage), &device_allocator, false};
}

} // namespace
} // namespace ccl

PYBIND11_MODULE(_ccl_torch_npu, module) {
    using namespace ccl;
    module.def("has_autograd_run", Autograd::has_run);
    module.def("drain_autograd", Autograd::drain_threads, py::call_guard<py::gil_scoped_release>());
    module.def("install", install);
    module.def("collect", collect);
    module.def("default_generator", [](int index) { return default_generator(index); });
    module.def("alias_on_host", alias_on_host);
    module.def("layout_of", layout_of);
    module.def("wrap_storage", wrap_storage);
}
