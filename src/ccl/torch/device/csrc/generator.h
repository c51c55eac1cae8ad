// Random numbers: a CPU generator under the device's name, so that a seed gives the CPU's draws.
#pragma once

#include "python.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>

namespace ccl {

// Its state is a seed and an offset, as on a GPU, and then the CPU generator's. DTensor keeps only
// the first two, and gives each shard an offset: such a state starts a sequence of its own.
class Generator final : public c10::GeneratorImpl {
  public:
    Generator(c10::DeviceIndex index, uint64_t seed)
        : GeneratorImpl({NPU, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {
        restart({seed, 0});
    }

    // For one operator.
    at::Generator draw() {
        std::lock_guard locked(mutex_);
        key_.offset += 4; // DTensor counts in fours.
        return on_host_;
    }

    uint64_t current_seed() const override {
        return key_.seed;
    }
    void set_current_seed(uint64_t seed) override {
        restart({seed, 0});
    }
    uint64_t get_offset() const override {
        return key_.offset;
    }
    void set_offset(uint64_t offset) override {
        restart({key_.seed, offset});
    }

    uint64_t seed() override {
        set_current_seed(c10::detail::getNonDeterministicRandom());
        return key_.seed;
    }

    c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
        call("before_rng_state");
        at::Tensor rest = on_host_.get_state();
        at::TensorBase state = at::detail::empty_cpu({KEY_BYTES + rest.numel()}, at::kByte);
        auto bytes = state.mutable_data_ptr<uint8_t>();
        std::memcpy(bytes, &key_, KEY_BYTES);
        std::memcpy(bytes + KEY_BYTES, rest.const_data_ptr(), rest.numel());
        return state.getIntrusivePtr();
    }

    void set_state(const c10::TensorImpl &state) override {
        at::detail::check_rng_state(state);
        int64_t rest_bytes = state.numel() - KEY_BYTES;
        at::Tensor rest = on_host_.get_state();
        TORCH_CHECK(rest_bytes == 0 || rest_bytes == rest.numel(), "got a state of ", state.numel(),
                    " bytes, expected one from an npu generator's get_state()");
        auto bytes = state.data_dtype_initialized<uint8_t>();
        Key key;
        std::memcpy(&key, bytes, KEY_BYTES);
        if (!rest_bytes)
            return restart(key);
        std::memcpy(rest.mutable_data_ptr(), bytes + KEY_BYTES, rest_bytes);
        on_host_.set_state(rest);
        key_ = key;
    }

  private:
    struct Key {
        uint64_t seed, offset;
    };
    static constexpr int64_t KEY_BYTES = sizeof(Key);

    void restart(Key key) {
        key_ = key;
        // The CPU's generator takes 32 bits of a seed, so these are the product's best mixed.
        on_host_.set_current_seed(key.seed ^ (key.offset * 0x9E3779B97F4A7C15 >> 32));
    }

    Generator *clone_impl() const override {
        auto copy = new Generator(device().index(), key_.seed);
        copy->key_ = key_, copy->on_host_ = on_host_.clone();
        return copy;
    }

    Key key_;
    at::Generator on_host_ = at::detail::createCPUGenerator();
};

// It needs no runtime, since `torch.manual_seed` seeds every device.
inline const at::Generator &default_generator(c10::DeviceIndex index) {
    static auto &all = *[] {
        auto made = new std::vector<at::Generator>;
        uint64_t seed = c10::detail::getNonDeterministicRandom();
        for (int each = 0; each <= std::numeric_limits<c10::DeviceIndex>::max(); each++)
            made->push_back(at::make_generator<Generator>(each, seed + each));
        return made;
    }();
    return all.at(index);
}

} // namespace ccl
