// The ordinary product, by cuBLAS.
#include <cublas_v2.h>
#include <dlfcn.h>

#include <mutex>
#include <stdexcept>
#include <string>

#include "core/base/entry_points.h"
#include "cuda/base/runtime.cuh"
#include "cuda/gemm/cublas.h"

namespace sparring::cuda {
namespace {

// cuBLAS 12 and 13 agree on all that is called here. One that the process has loaded already, as PyTorch does, comes
// first; then the toolkit's own version.
void* open_cublas() {
  constexpr const char* kNames[] = {"libcublas.so.13", "libcublas.so.12"};
  constexpr int kOwn = CUBLAS_VER_MAJOR == 12 ? 1 : 0;
  for (const int flags : {RTLD_NOLOAD, 0}) {
    for (const char* name : {kNames[kOwn], kNames[1 - kOwn]}) {
      if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL | flags)) return library;
    }
  }
  throw std::runtime_error(std::string("sparring: this call needs cuBLAS 12 or 13, and neither loads: ") + dlerror());
}

class Cublas {
  template <class Function>
  Function* find(const char* name) const {
    void* function = dlsym(library_, name);
    if (function == nullptr) throw std::runtime_error(std::string("sparring: cuBLAS has no function ") + name);
    return reinterpret_cast<Function*>(function);
  }

  void* const library_ = open_cublas();

 public:
  static const Cublas& get() {
    static const Cublas cublas;
    return cublas;
  }

#define SPARRING_CUBLAS(member, name) decltype(name)* const member = find<decltype(name)>(#name)
  SPARRING_CUBLAS(create, cublasCreate_v2);
  SPARRING_CUBLAS(set_math_mode, cublasSetMathMode);
  SPARRING_CUBLAS(set_stream, cublasSetStream_v2);
  SPARRING_CUBLAS(set_workspace, cublasSetWorkspace_v2);
  SPARRING_CUBLAS(multiply, cublasGemmStridedBatchedEx_64);
  SPARRING_CUBLAS(describe, cublasGetStatusString);
#undef SPARRING_CUBLAS
};

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(std::string("sparring: cuBLAS failed: ") + Cublas::get().describe(status));
  }
}

// One handle for each device, so a thread's first call never has to create one while a graph is being captured.
struct SharedHandle {
  std::mutex mutex;
  cublasHandle_t handle = nullptr;
};

cudaDataType blas_type(DType dtype) {
  switch (dtype) {
    case DType::float64:
      return CUDA_R_64F;
    case DType::float16:
      return CUDA_R_16F;
    case DType::bfloat16:
      return CUDA_R_16BF;
    default:
      return CUDA_R_32F;
  }
}

bool is_blas_row_major(const Layout& layout) {
  return (layout.columns == 1 || layout.column_stride == 1) &&
         (layout.rows == 1 || layout.row_stride >= layout.columns) && layout.batch_stride >= 0;
}

int64_t leading_dimension(const Layout& layout) { return layout.rows == 1 ? layout.columns : layout.row_stride; }

// An operand that cuBLAS can read: row-major, or the transpose of that.
struct BlasOperand {
  BlasOperand(const Call& call, const AnyMatrices& source) : stored(source) {
    if (is_blas_row_major(source)) return;
    if (is_blas_row_major(source.transposed())) {
      stored = source.transposed();
      operation = CUBLAS_OP_T;
    } else {
      stored = call.copy_of(source, source.dtype);
    }
  }

  Held<AnyMatrices> stored;
  cublasOperation_t operation = CUBLAS_OP_N;
};

// out = a @ b + keep * out, for a row-major out. cuBLAS is column-major, so it computes the transpose.
void run_blas(const Call& call, const AnyMatrices& a, const AnyMatrices& b, const AnyMatrices& out, double keep) {
  call.note("cuBLAS");
  const Cublas& cublas = Cublas::get();
  const BlasOperand left(call, b);
  const BlasOperand right(call, a);
  const int64_t problem_bytes = (a.rows * a.columns + b.rows * b.columns + out.count()) * size_of(out.dtype);
  const int64_t workspace_bytes = std::min<int64_t>(round_up(problem_bytes, 256), 32 << 20);
  const auto workspace = call.allocate(workspace_bytes + 256);
  char* aligned_workspace = static_cast<char*>(workspace.get()) + -reinterpret_cast<uintptr_t>(workspace.get()) % 256;

  const bool wide = out.dtype == DType::float64;
  const double wide_scalars[] = {1, keep};
  const float scalars[] = {1, static_cast<float>(keep)};
  const auto scalar = [&](int index) {
    return wide ? static_cast<const void*>(wide_scalars + index) : scalars + index;
  };
  const bool tf32 = out.dtype == DType::float32 && call.context.allow_tf32;
  const cudaDataType type = blas_type(out.dtype);

  static SharedHandle handles[kMaxDevices];
  SharedHandle& shared = handles[call.device.index];
  const std::lock_guard lock(shared.mutex);
  if (shared.handle == nullptr) {
    check_blas(cublas.create(&shared.handle));
    check_blas(cublas.set_math_mode(shared.handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }
  check_blas(cublas.set_stream(shared.handle, stream_of(call)));
  check_blas(cublas.set_workspace(shared.handle, aligned_workspace, workspace_bytes));
  check_blas(cublas.multiply(shared.handle, left.operation, right.operation, out.columns, out.rows, a.columns,
                             scalar(0), left.stored.data, type, leading_dimension(left.stored),
                             left.stored.batch_stride, right.stored.data, type, leading_dimension(right.stored),
                             right.stored.batch_stride, scalar(1), out.data, type, leading_dimension(out),
                             out.batch_stride, out.batch,
                             wide   ? CUBLAS_COMPUTE_64F
                             : tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                    : CUBLAS_COMPUTE_32F,
                             CUBLAS_GEMM_DEFAULT));
}

}  // namespace

void gemm(const Call& call, const AnyMatrices& a, const AnyMatrices& b, const AnyMatrices& out) {
  if (is_blas_row_major(out)) return run_blas(call, a, b, out, 0);
  if (is_blas_row_major(out.transposed())) return run_blas(call, b.transposed(), a.transposed(), out.transposed(), 0);
  const Held<AnyMatrices> result = call.scratch(out.dtype, out.shape());
  run_blas(call, a, b, result, 0);
  copy(call, result, out);
}

void gemm_add(const Call& call, const AnyMatrices& a, const AnyMatrices& b, const AnyMatrices& out) {
  run_blas(call, a, b, out, 1);
}

}  // namespace sparring::cuda
