// Device memory, which is the runtime's, and pinned memory, which is the host's with a mark.
#pragma once

#include "guard.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <map>
#include <mutex>

namespace ccl {

// Its context is a `Storage` of the runtime. Needs the GIL.
inline c10::DataPtr data_of(py::object storage) {
    py::object pointer = storage.attr("_pointer");
    auto address = reinterpret_cast<void *>(pointer.attr("address").cast<uintptr_t>());
    c10::Device device(NPU, pointer.attr("device").cast<int>());
    return {address, hold(std::move(storage)), give_up, device};
}

struct DeviceAllocator final : c10::DeviceAllocator {
    c10::DataPtr allocate(size_t nbytes) override {
        c10::DeviceIndex index = checked_index(-1);
        if (!nbytes)
            return {nullptr, c10::Device(NPU, index)};
        return in_python([&] { return data_of(callbacks.attr("allocate")(int(index), nbytes)); });
    }

    void copy_data(void *target, const void *source, size_t nbytes) const override {
        default_copy_data(target, source, nbytes);
    }

    void recordStream(const c10::DataPtr &data, c10::Stream stream) override {
        guard.recordDataPtrOnStream(data, stream);
    }

    bool initialized() override {
        return call<bool>("is_initialized");
    }
    void emptyCache(c10::MempoolId_t) override {
        call("empty_cache");
    }

    void resetAccumulatedStats(c10::DeviceIndex index) override {
        call("reset_accumulated_memory_stats", int(checked_index(index)));
    }

    void resetPeakStats(c10::DeviceIndex index) override {
        call("reset_peak_memory_stats", int(checked_index(index)));
    }

    std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
        return call<std::pair<size_t, size_t>>("mem_get_info", int(checked_index(index)));
    }

    c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
        auto all = call<std::map<std::string, int64_t>>("memory_stats", int(checked_index(index)));
        c10::CachingDeviceAllocator::DeviceStats stats;
        auto fill = [&](c10::CachingAllocator::StatArray &pools, const std::string &name) {
            auto pool = pools.begin();
            for (auto key : {name + ".all.", name + ".small_pool.", name + ".large_pool."}) {
                pool->current = all.at(key + "current"), pool->peak = all.at(key + "peak");
                pool->allocated = all.at(key + "allocated"), pool->freed = all.at(key + "freed");
                pool++;
            }
        };
        fill(stats.allocation, "allocation");
        fill(stats.allocated_bytes, "allocated_bytes");
        fill(stats.requested_bytes, "requested_bytes");
        fill(stats.active, "active");
        fill(stats.active_bytes, "active_bytes");
        fill(stats.inactive_split, "inactive_split");
        fill(stats.inactive_split_bytes, "inactive_split_bytes");
        fill(stats.segment, "segment");
        fill(stats.reserved_bytes, "reserved_bytes");
        stats.num_alloc_retries = all.at("num_alloc_retries");
        stats.num_ooms = all.at("num_ooms");
        return stats;
    }
};

inline DeviceAllocator &device_allocator = *new DeviceAllocator;

inline void resize_storage(const c10::Storage &storage, size_t nbytes) {
    TORCH_CHECK(storage.resizable(), "cannot resize a storage that came from ccl.npu");
    c10::DeviceGuard on_its_device(storage.device());
    c10::DataPtr moved = device_allocator.allocate(nbytes);
    const c10::DataPtr &old = storage.data_ptr();
    if (size_t kept_bytes = std::min(nbytes, storage.nbytes()); kept_bytes && old.get()) {
        if (old.get_deleter() == give_up)
            call("before_move", object_of(old.get_context()), object_of(moved.get_context()),
                 kept_bytes);
        std::memcpy(moved.get(), old.get(), kept_bytes);
    }
    storage.set_data_ptr_noswap(std::move(moved));
    storage.set_nbytes(nbytes);
}

class PinnedAllocator final : public c10::Allocator {
  public:
    PinnedAllocator() { // A DataLoader forks its workers while another's thread pins.
        pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
    }

    c10::DataPtr allocate(size_t nbytes) override {
        auto start = static_cast<char *>(c10::alloc_cpu(nbytes));
        std::lock_guard locked(lock);
        if (start)
            starts_by_end[start + nbytes] = start;
        return {start, start, release, c10::DeviceType::CPU};
    }

    void copy_data(void *target, const void *source, size_t nbytes) const override {
        default_copy_data(target, source, nbytes);
    }

    static bool holds(const void *address) {
        std::lock_guard locked(lock);
        auto found = starts_by_end.upper_bound(address);
        return found != starts_by_end.end() && found->second <= address;
    }

  private:
    static void release(void *start) {
        std::lock_guard locked(lock);
        starts_by_end.erase(starts_by_end.upper_bound(start));
        c10::free_cpu(start);
    }

    static inline std::mutex lock;
    static inline auto &starts_by_end = *new std::map<const void *, const void *>;
};

inline PinnedAllocator &pinned_allocator = *new PinnedAllocator;

} // namespace ccl
