// The way into callbacks.py, and Python objects that C++ holds.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <atomic>

namespace ccl {

namespace py = pybind11;

constexpr auto NPU = c10::DeviceType::PrivateUse1;

inline py::handle callbacks; // A module, which is never freed.

// A reference that any thread may give up at any time. Deleters run under torch's locks, and on
// its threads while Python exits, so they must not take the GIL.
struct Held {
    PyObject *object;
    Held *next = nullptr;
};

inline std::atomic<Held *> given_up;

inline Held *hold(py::object object) {
    return new Held{object.release().ptr()};
}

inline py::handle object_of(void *held) {
    return static_cast<Held *>(held)->object;
}

inline void give_up(void *pointer) noexcept {
    auto held = static_cast<Held *>(pointer);
    // Release: this thread's use of the memory comes before its reuse by whoever collects it.
    while (held && !given_up.compare_exchange_weak(held->next, held, std::memory_order_release)) {
    }
}

// Needs the GIL.
inline void collect() {
    // Acquire: pairs with `give_up`.
    for (Held *held = given_up.exchange(nullptr, std::memory_order_acquire); held;) {
        Py_DECREF(held->object);
        delete std::exchange(held, held->next);
    }
}

// Runs `body` with the GIL. An exception keeps its Python class, across autograd's threads too.
template <class Body> auto in_python(Body body) {
    py::gil_scoped_acquire gil;
    try {
        if (PyErr_CheckSignals()) // Or Ctrl-C would be raised in a finalizer, and be lost.
            throw py::error_already_set();
        collect();
        return body();
    } catch (py::error_already_set &raised) {
        raised.restore();
        python_error error;
        error.persist();
        throw std::move(error);
    }
}

// With `Held *` for the result, the caller has to give it up.
template <class Result = void, class... Args> Result call(const char *name, const Args &...args) {
    return in_python([&]() -> Result {
        py::object result = callbacks.attr(name)(args...);
        if constexpr (std::is_same_v<Result, Held *>)
            return hold(std::move(result));
        else
            return result.cast<Result>();
    });
}

using Reference = std::unique_ptr<Held, decltype([](Held *held) { give_up(held); })>;

} // namespace ccl
