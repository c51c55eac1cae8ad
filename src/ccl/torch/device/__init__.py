"""Torch's `npu` device, on the runtime of `ccl.npu`. Only `loading.load` changes anything."""
