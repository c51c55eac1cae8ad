// Runs an operator with the CPU's kernel, in the caller, on aliases of the device's memory.
#pragma once

#include "aliases.h"
#include "generator.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/flat_hash_map.h>

namespace ccl {

// Replaces each tensor in a value, be it one or a list of them.
template <class Change> void change_tensors(c10::IValue &value, Change change) {
    if (value.isTensor()) {
        value = change(value.toTensor());
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
        c10::impl::GenericList list = value.toList().copy();
        for (size_t at = 0; at < list.size(); at++)
            if (c10::IValue item = list.get(at); item.isTensor())
                list.set(at, change(item.toTensor()));
        value = std::move(list);
    }
}

class HostCall {
  public:
    HostCall(const c10::OperatorHandle &op, torch::jit::Stack &stack)
        : op_(op), name_(op.schema().name()), is_copy_(name_ == "aten::copy_"), stack_(stack),
          first_(stack.size() - op.schema().arguments().size()) {
    }

    void run() {
        move_arguments_to_host();
        c10::DeviceGuard on_its_device(device_.value_or(c10::Device(NPU)));
        device_ = on_its_device.current_device();
        bool is_watched = call<bool>("wait_for_stream", int(device_->index()));
        if (second_device_)
            call("wait_for_stream", int(second_device_->index()));
        Reference job(is_watched ? begin_job() : nullptr);
        choose_generator();
        run_kernel();
        move_results_to_device();
        if (job)
            in_python([&] { object_of(job.get()).attr("finish")(layouts(writes_)); });
    }

  private:
    void run_kernel() try {
        c10::impl::ExcludeDispatchKeyGuard only_the_kernel(
            c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
        op_.redispatchBoxed(CPU_KEYS, &stack_);
    } catch (const c10::Error &error) {
        if (error.msg().find("DefaultCPUAllocator") == std::string::npos)
            throw;
        C10_THROW_ERROR(OutOfMemoryError, "NPU out of memory in " + name_ + ": " + error.msg());
    }

    void move_arguments_to_host() {
        size_t at = first_;
        for (const c10::Argument &parameter : op_.schema().arguments()) {
            c10::IValue &value = stack_[at++];
            bool writes = parameter.alias_info() && parameter.alias_info()->isWrite();
            bool is_index = value.isOptionalTensorList();
            change_tensors(value,
                           [&](const at::Tensor &x) { return to_host(x, writes, is_index); });
            if (value.isDevice() && value.toDevice().type() == NPU) {
                note_device({NPU, checked_index(value.toDevice().index())});
                value = c10::Device(c10::DeviceType::CPU);
            }
            if ((value.isNone() || value.isGenerator()) && parameter.name() == "generator")
                generator_ = &value;
        }
        if (stranger_)
            refuse_mix(*stranger_);
    }

    at::Tensor to_host(const at::Tensor &tensor, bool writes, bool is_index) {
        if (!tensor.defined())
            return tensor;
        if (!is_on_device(tensor)) {
            bool is_allowed = is_copy_ || is_index || (tensor.dim() == 0 && !writes);
            if (!tensor.is_cpu() || !is_allowed)
                stranger_ = tensor.device();
            has_host_tensor_ = true;
            return tensors_[tensor.unsafeGetTensorImpl()] = tensor;
        }
        note_device(tensor.device());
        TORCH_CHECK(has_memory(tensor), name_, ": the storage of a tensor of shape ",
                    tensor.sizes(),
                    " has been freed or shrunk, as FSDP does outside forward and backward");
        (writes ? writes_ : reads_).push_back(tensor);
        has_mask_ |= is_index && tensor.scalar_type() == at::kBool;
        if (auto found = tensors_.find(tensor.unsafeGetTensorImpl()); found != tensors_.end())
            return found->second;
        const c10::Storage &storage = tensor.storage();
        if (!storages_.count(storage.unsafeGetStorageImpl()))
            pair(storage, storage_on_host(storage));
        at::Tensor alias = tensor_on(storages_[storage.unsafeGetStorageImpl()], tensor);
        tensors_[alias.unsafeGetTensorImpl()] = tensor;
        return tensors_[tensor.unsafeGetTensorImpl()] = alias;
    }

    void pair(const c10::Storage &on_device, const c10::Storage &on_host) {
        storages_[on_device.unsafeGetStorageImpl()] = on_host;
        storages_[on_host.unsafeGetStorageImpl()] = on_device;
    }

    void note_device(c10::Device device) {
        if (!device_)
            device_ = device;
        else if (device != *device_)
            (is_copy_ ? second_device_ : stranger_) = device;
    }

    [[noreturn]] void refuse_mix(c10::Device other) const {
        TORCH_CHECK(
            false,
            "Expected all tensors to be on the same device, but found at least two devices, ",
            device_.value_or(c10::Device(NPU)), " and ", other, "! (in ", name_,
            "; move one of them with .to())");
    }

    void choose_generator() {
        if (!generator_)
            return;
        at::Generator chosen =
            generator_->isGenerator() ? generator_->toGenerator() : at::Generator();
        if (!chosen.defined())
            chosen = default_generator(device_->index());
        TORCH_CHECK(chosen.device().type() == NPU,
                    "Expected a 'npu' device type for generator but found '",
                    chosen.device().type(), "'; make it with torch.Generator(\"npu\")");
        *generator_ = chosen.get<Generator>()->draw();
    }

    // Whether hardware would make the host wait for the stream, to learn a value or a shape.
    bool blocks_host() const {
        if (is_copy_)
            return has_host_tensor_ && !stack_.back().toBool();
        if (name_ == "aten::index")
            return has_mask_;
        if (name_ == "aten::repeat_interleave") // Unless it is told the output's size.
            return stack_[first_ + 1].isNone();
        return op_.hasTag(at::Tag::data_dependent_output) ||
               op_.hasTag(at::Tag::dynamic_output_shape);
    }

    Held *begin_job() const {
        return in_python([&] {
            return hold(callbacks.attr("Operator")(name_, int(device_->index()), layouts(reads_),
                                                   layouts(writes_), blocks_host()));
        });
    }

    static py::list layouts(c10::ArrayRef<at::Tensor> tensors) {
        py::list all;
        for (const at::Tensor &tensor : tensors)
            all.append(layout_of(tensor));
        return all;
    }

    void move_results_to_device() {
        for (const at::Tensor &tensor : writes_) {
            at::Tensor alias = tensors_[tensor.unsafeGetTensorImpl()];
            if (c10::Storage storage = to_device(alias.storage());
                !storage.is_alias_of(tensor.storage()))
                tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
            if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides() ||
                alias.storage_offset() != tensor.storage_offset())
                take_layout(tensor, alias);
        }
        for (size_t at = first_; at < stack_.size(); at++)
            change_tensors(stack_[at], [&](const at::Tensor &x) { return to_device(x); });
    }

    at::Tensor to_device(const at::Tensor &result) {
        if (!result.defined())
            return result;
        if (auto found = tensors_.find(result.unsafeGetTensorImpl()); found != tensors_.end())
            return found->second;
        TORCH_CHECK_NOT_IMPLEMENTED(
            result.layout() == at::kStrided && !result.is_quantized() && !result.is_nested(), name_,
            ": the simulated npu has no sparse, quantized or nested tensors; use the CPU for it");
        return writes_.emplace_back(tensor_on(to_device(result.storage()), result));
    }

    // What the kernel allocated itself, or made grow, is copied.
    c10::Storage to_device(const c10::Storage &on_host) {
        auto found = storages_.find(on_host.unsafeGetStorageImpl());
        c10::Storage on_device = found == storages_.end() ? c10::Storage() : found->second;
        if (!on_device) {
            on_device = {c10::Storage::use_byte_size_t(), on_host.nbytes(), &device_allocator,
                         true};
            pair(on_device, on_host);
        } else if (on_device.nbytes() < on_host.nbytes()) {
            resize_storage(on_device, on_host.nbytes());
        } else {
            return on_device;
        }
        if (on_host.nbytes())
            std::memcpy(on_device.mutable_data(), on_host.data(), on_host.nbytes());
        return on_device;
    }

    const c10::OperatorHandle &op_;
    const std::string &name_;
    const bool is_copy_;
    torch::jit::Stack &stack_;
    const size_t first_;
    std::optional<c10::Device> device_, second_device_, stranger_;
    c10::IValue *generator_ = nullptr;
    bool has_host_tensor_ = false, has_mask_ = false;
    c10::SmallVector<at::Tensor> reads_, writes_;
    // Each leads to its alias and back. There is one alias, so that kernels see what overlaps.
    ska::flat_hash_map<const c10::TensorImpl *, at::Tensor> tensors_;
    ska::flat_hash_map<const c10::StorageImpl *, c10::Storage> storages_;
};

inline void run_on_host(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    HostCall(op, *stack).run();
}

// For views and their like, whose CPU kernels never look at the elements.
inline void change_layout(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    const at::Tensor &self = stack->end()[-op.schema().arguments().size()].toTensor();
    c10::OptionalDeviceGuard on_its_device(self.device());
    if (op.schema().name() == "aten::resize_") { // Here, so that the runtime sees the copy.
        std::vector<int64_t> size = stack->end()[-2].toIntVector();
        at::detail::check_size_nonnegative(size);
        size_t nbytes = at::detail::computeStorageNbytesContiguous(size, self.itemsize(),
                                                                   self.storage_offset());
        if (c10::multiply_integers(size) && nbytes > self.storage().nbytes())
            resize_storage(self.storage(), nbytes);
    }
    op.redispatchBoxed(CPU_KEYS, stack);
}

} // namespace ccl
