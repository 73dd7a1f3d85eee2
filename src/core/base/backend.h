// What a back end provides, and one call's access to it.
#pragma once

#include <memory>
#include <string_view>

#include "core/base/call_log.h"
#include "core/base/families.h"
#include "sparring/context.h"

namespace sparring {

struct Call;

// What it takes to undo the choice of a device.
struct DeviceSwitch {
  bool has_switched = false;
  void* earlier_context = nullptr;
};

struct Backend {
  const char* (*path)(int device_index);
  // Makes a device the calling thread's current one, and puts back what was current before.
  DeviceSwitch (*enter_device)(int device_index);
  void (*leave_device)(const DeviceSwitch&) noexcept;
  std::shared_ptr<void> (*allocate)(const Call&, size_t bytes);

  void (*fill)(const Call&, const AnyMatrices& target, double value);
  // Copies within one dtype, or between a half type and float32.
  void (*copy)(const Call&, const AnyMatrices& source, const AnyMatrices& target);
  // Waits for the work queued so far, and returns one number from the device's memory.
  int64_t (*fetch)(const Call&, const int64_t* source);
  bool (*can_wait)(const Call&);

  void (*gemm)(const Call&, const AnyMatrices& a, const AnyMatrices& b, const AnyMatrices& out);
  bool gemm_takes_half_types;
  Families families;
};

const Backend& backend_for(Device device);

// Matrices that may own scratch memory.
template <class Array>
struct Held : Array {
  std::shared_ptr<void> memory;

  Held() = default;
  Held(const Array& array, std::shared_ptr<void> memory = {}) : Array(array), memory(std::move(memory)) {}
};

// A size that int64 cannot hold becomes one that no allocator grants.
inline int64_t bytes_of(Shape shape, int64_t element_bytes) {
  constexpr int64_t kTooMany = int64_t{1} << 62;
  const double bytes = static_cast<double>(shape.batch) * static_cast<double>(shape.rows) *
                       static_cast<double>(shape.columns) * static_cast<double>(element_bytes);
  return bytes == 0 ? 0 : bytes < static_cast<double>(kTooMany) ? shape.count() * element_bytes : kTooMany;
}

struct Call {
  Call(const Context& context, Device device, std::string_view operation, int64_t spare_bytes = 0);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  template <class Table>
  [[nodiscard]] const Table& kernels() const {
    return std::get<const Table& (*)()>(backend.families)();
  }

  // These three feed SPARRING_LOG, and do nothing without it. They belong to the thread that made the call.
  void describe_problem(std::string_view kind, DType dtype, std::initializer_list<int64_t> sizes) const;
  void note(const char* kernel, std::initializer_list<int64_t> sizes = {}) const {
    if (log_) log_->add_kernel(kernel, sizes);
  }
  // Counts those of `outputs` more that take a slower path.
  [[nodiscard]] __attribute__((noinline)) Tally tally(int64_t outputs) const {
    if (!log_) return {};
    if (!log_->slow_outputs) {
      const auto count = scratch<int64_t>({1, 1, 1});
      fill(count, 0);
      log_->slow_outputs = count.memory;
    }
    log_->outputs += outputs;
    return {static_cast<int64_t*>(log_->slow_outputs.get())};
  }

  [[nodiscard]] __attribute__((noinline)) std::shared_ptr<void> allocate(int64_t bytes) const {
    const auto size = static_cast<size_t>(bytes);
    return context.allocate ? context.allocate(size, device) : backend.allocate(*this, size);
  }

  // Uninitialised row-major matrices whose rows start at multiples of `row_multiple` elements.
  [[nodiscard]] __attribute__((noinline)) Held<AnyMatrices> scratch(DType dtype, Shape shape,
                                                                    int64_t row_multiple = 1) const {
    const int64_t pitch = round_up(shape.columns, row_multiple);
    const auto memory = allocate(bytes_of({shape.batch, shape.rows, pitch}, size_of(dtype)));
    return {{Layout::row_major(shape, pitch), memory.get(), dtype}, memory};
  }

  template <class T>
  [[nodiscard]] __attribute__((noinline)) Held<Matrices<T>> scratch(Shape shape) const {
    const auto memory = allocate(bytes_of(shape, sizeof(T)));
    return {{Layout::row_major(shape), static_cast<T*>(memory.get())}, memory};
  }

  // Passes over a target that is absent or empty.
  void fill(const AnyMatrices& target, double value) const {
    if (target && target.count() > 0) backend.fill(*this, target, value);
  }

  [[nodiscard]] Held<AnyMatrices> ones(DType dtype, int64_t count) const {
    Held<AnyMatrices> row = scratch(dtype, {1, 1, count});
    fill(row, 1);
    return row;
  }

  // A row-major copy. A matrix that the whole batch shares is copied once.
  [[nodiscard]] __attribute__((noinline)) Held<AnyMatrices> copy_of(AnyMatrices source, DType dtype,
                                                                    int64_t row_multiple = 1) const {
    const int64_t batch = source.batch;
    const bool shared = source.batch_stride == 0;
    if (shared) source.batch = 1;
    Held<AnyMatrices> copy = scratch(dtype, source.shape(), row_multiple);
    backend.copy(*this, source, copy);
    copy.batch = batch;
    if (shared) copy.batch_stride = 0;
    return copy;
  }

  // `source` itself if it is absent or of type T, and otherwise a copy of type T that runs the same way in memory.
  template <class T>
  [[nodiscard]] Held<Matrices<const T>> widened(const AnyMatrices& source) const {
    if (!source || source.dtype == kDTypeOf<T>) return {source.as<const T>()};
    const bool by_rows = source.runs_along_rows();
    const Held<AnyMatrices> copy = copy_of(by_rows ? source : source.transposed(), kDTypeOf<T>);
    const Matrices<const T> typed = copy.template as<const T>();
    return {by_rows ? typed : typed.transposed(), copy.memory};
  }

  const Context& context;
  const Device device;
  const Backend& backend;
  // The most that one buffer may take if it only buys speed.
  const int64_t spare_bytes;

 private:
  std::unique_ptr<CallLog> log_;
  DeviceSwitch entered_;
};

}  // namespace sparring
