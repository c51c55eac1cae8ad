// The same memory as a CPU tensor, and as an operand of the runtime.
#pragma once

#include "memory.h"

#include <ATen/EmptyTensor.h>

namespace ccl {

constexpr c10::DispatchKeySet CPU_KEYS(c10::DispatchKey::CPU);
constexpr c10::DispatchKeySet DEVICE_KEYS(c10::DispatchKey::PrivateUse1);

inline bool is_on_device(const at::Tensor &tensor) {
    return tensor.defined() && tensor.device().type() == NPU;
}

// FSDP frees the storage under its parameters.
inline bool has_memory(const at::Tensor &tensor) {
    const c10::Storage &storage = tensor.storage();
    size_t needed_bytes = at::detail::computeStorageNbytes(
        tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
    return !tensor.numel() || (storage.data() && needed_bytes <= storage.nbytes());
}

// It keeps `storage` alive. If a kernel makes it grow, it moves to memory of the host.
inline c10::Storage storage_on_host(const c10::Storage &storage) {
    auto release = [](void *kept) { delete static_cast<c10::Storage *>(kept); };
    void *start = storage.mutable_data();
    c10::DataPtr data(start, new c10::Storage(storage), release, c10::DeviceType::CPU);
    return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data),
            c10::GetCPUAllocator(), storage.resizable()};
}

inline void take_layout(const at::Tensor &tensor, const at::Tensor &from) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                        from.storage_offset());
}

// A tensor like `like`, on the device of `storage`.
inline at::Tensor tensor_on(c10::Storage storage, const at::Tensor &like) {
    auto keys = storage.device_type() == NPU ? DEVICE_KEYS : CPU_KEYS;
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
    take_layout(tensor, like);
    if (like.is_conj())
        tensor._set_conj(true);
    if (like.is_neg())
        tensor._set_neg(true);
    if (like.unsafeGetTensorImpl()->is_wrapped_number())
        tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
    return tensor;
}

inline at::Tensor alias_on_host(const at::Tensor &tensor) {
    return tensor_on(storage_on_host(tensor.storage()), tensor);
}

// The fields of `Layout` in operands.py, or None without memory of the runtime. Needs the GIL.
inline py::object layout_of(const at::Tensor &tensor) {
    if (!tensor.numel() || !has_memory(tensor))
        return py::none();
    const c10::DataPtr &data = tensor.storage().data_ptr();
    if (data.get_deleter() != give_up)
        return py::none();
    return py::make_tuple(object_of(data.get_context()), tensor.scalar_type(), tensor.sizes().vec(),
                          tensor.strides().vec(), tensor.storage_offset());
}

} // namespace ccl
