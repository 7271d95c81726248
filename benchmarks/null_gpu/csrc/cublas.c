/* Matrix products, each with its m, n and k, its type, and the alignment in bytes of its worst operand. */
#include "null_gpu.h"
#include <library_types.h>

typedef struct { Stream *stream; } Handle;

/* `strides` and `addresses` are those of all operands, joined by OR. */
static int product(Stream *stream, long count, long m, long n, long k, int type, long strides, long addresses) {
  const char *name = type == CUDA_R_16BF ? "bf16" : type == CUDA_R_16F ? "fp16" : "fp32";
  long bits = strides * (type == CUDA_R_32F ? 4 : 2) | addresses | 16;
  forget_small_values();
  return launch(stream, "product\t%s\t%ld\t%ld\t%ld\t%ld\t%ld", name, count, m, n, k, bits & -bits);
}

CREATES(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetWorkspace_v2)

int cublasGetMathMode(Handle *handle, int *mode) { return *mode = 0; }

int cublasSetStream_v2(Handle *handle, Stream *stream) {
  handle->stream = stream;
  return 0;
}

#define SHAPE Handle *handle, int transpose_a, int transpose_b, int m, int n, int k, void *alpha

int cublasSgemm_v2(SHAPE, long a, int lda, long b, int ldb, void *beta, long c, int ldc) {
  return product(handle->stream, 1, m, n, k, CUDA_R_32F, lda | ldb | ldc, a | b | c);
}

int cublasGemmEx(SHAPE, long a, int type, int lda, long b, int b_type, int ldb, void *beta, long c, int c_type,
                 int ldc) {
  return product(handle->stream, 1, m, n, k, type, lda | ldb | ldc, a | b | c);
}

int cublasSgemmStridedBatched(SHAPE, long a, int lda, long a_step, long b, int ldb, long b_step, void *beta, long c,
                              int ldc, long c_step, int count) {
  return product(handle->stream, count, m, n, k, CUDA_R_32F, lda | ldb | ldc, a | b | c);
}

int cublasGemmStridedBatchedEx(SHAPE, long a, int type, int lda, long a_step, long b, int b_type, int ldb,
                               long b_step, void *beta, long c, int c_type, int ldc, long c_step, int count) {
  return product(handle->stream, count, m, n, k, type, lda | ldb | ldc, a | b | c);
}

static int vector_kernel(Handle *handle, const char *name) {
  forget_small_values();
  return launch(handle->stream, "kernel\t%s\t0", name);
}

int cublasSgemv_v2(Handle *handle) { return vector_kernel(handle, "gemv"); }
int cublasSdot_v2(Handle *handle) { return vector_kernel(handle, "dot"); }
int cublasDdot_v2(Handle *handle) { return vector_kernel(handle, "dot"); }
int cublasDotEx(Handle *handle) { return vector_kernel(handle, "dot"); }

/* cuBLASLt */
typedef struct { long type, rows, columns, stride; } Matrix;

CREATES(cublasLtCreate)
GIVES(cublasLtMatmulDescCreate, long, 64)
GIVES(cublasLtMatmulPreferenceCreate, long, 64)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)

int cublasLtMatrixLayoutCreate(Matrix **out, int type, long rows, long columns, long stride) {
  *out = malloc(sizeof(Matrix));
  **out = (Matrix){type, rows, columns, stride};
  return 0;
}

int cublasLtMatrixLayoutDestroy(Matrix *matrix) {
  free(matrix);
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, Matrix *a, Matrix *b, Matrix *c, Matrix *d,
                                   void *preference, int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, long a, Matrix *A, long b, Matrix *B, void *beta,
                   long c, Matrix *C, long d, Matrix *D, void *algorithm, void *workspace, long workspace_bytes,
                   Stream *stream) {
  long k = A->rows * A->columns / D->rows;
  return product(stream, 1, D->rows, D->columns, k, A->type, A->stride | B->stride | D->stride, a | b | d);
}
