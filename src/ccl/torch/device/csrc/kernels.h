// The few operators that are the device's own, and autocast.
#pragma once

#include "aliases.h"

#include <ATen/Operators.h>
#include <ATen/autocast_mode.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

namespace ccl {

inline void check_not_pinned(std::optional<bool> pin_memory) {
    TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
}

inline at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout>, std::optional<at::Device> device,
                        std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
    check_not_pinned(pin_memory);
    c10::OptionalDeviceGuard on_its_device(device);
    return at::detail::empty_generic(size, &device_allocator, DEVICE_KEYS,
                                     c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                                std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                                std::optional<at::Device> device, std::optional<bool> pin_memory) {
    check_not_pinned(pin_memory);
    c10::OptionalDeviceGuard on_its_device(device);
    return at::detail::empty_strided_generic(size, stride, &device_allocator, DEVICE_KEYS,
                                             c10::dtype_or_default(dtype));
}

inline void record_stream(at::Tensor &self, c10::Stream stream) {
    guard.recordDataPtrOnStream(self.storage().data_ptr(), stream);
}

// If this were false, `Module.to` would make new parameters, and so untie shared weights.
inline bool can_swap_data(const at::Tensor &self, const at::Tensor &from) {
    auto is_plain = [](const at::Tensor &x) {
        return (x.is_cpu() || is_on_device(x)) && x.key_set().has(c10::DispatchKey::Dense);
    };
    return (is_plain(self) && is_plain(from)) ||
           self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

// The CPU's choice of an attention kernel, so that the bits are the CPU's.
inline int64_t choose_attention(const at::Tensor &query, const at::Tensor &key,
                                const at::Tensor &value, const std::optional<at::Tensor> &mask,
                                double dropout_p, bool is_causal, std::optional<double> scale,
                                bool enable_gqa) {
    return at::_ops::_fused_sdp_choice::redispatch(CPU_KEYS, query, key, value, mask, dropout_p,
                                                   is_causal, scale, enable_gqa);
}

} // namespace ccl

// Torch's macros need this namespace, and the name `m`. The lists are those of CUDA.
namespace at::autocast {

inline void add_casts_for_npu(torch::Library &m) {
#define LOWER(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define FP32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define FP32_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
    AT_FORALL_LOWER_PRECISION_FP(LOWER)
    // Torch avoids these two under CUDA's autocast alone.
    LOWER(_transformer_encoder_layer_fwd)
    LOWER(_native_multi_head_attention)
    AT_FORALL_FP32(FP32)
    AT_FORALL_FP32_SET_OPT_DTYPE(FP32_RESULT)
    AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
    AT_FORALL_PROMOTE(WIDEST)
}

} // namespace at::autocast
