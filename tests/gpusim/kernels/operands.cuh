// Matrices of small whole numbers, whose products are exact on any tensor core.
#pragma once

#include <cuda_fp8.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  printf("%s\n", cudaGetErrorString(error));
  exit(1);
}

template <class T>
T* on_device(const std::vector<T>& values) {
  T* copy;
  check(cudaMalloc(&copy, values.size() * sizeof(T)));
  check(cudaMemcpy(copy, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return copy;
}

// out = a @ b^T, all row by row.
struct Operands {
  int m, n, k;
  std::vector<__nv_fp8_e4m3> a = random(m * k), b = random(n * k);
  float* out = on_device(std::vector<float>(m * n));

  static std::vector<__nv_fp8_e4m3> random(int count) {
    std::vector<__nv_fp8_e4m3> values(count);
    for (auto& value : values) value = __nv_fp8_e4m3(rand() % 5 - 2);
    return values;
  }

  // The program's exit status.
  int judge() const {
    std::vector<float> got(m * n);
    check(cudaMemcpy(got.data(), out, got.size() * sizeof(float), cudaMemcpyDeviceToHost));
    const std::vector<float> left(a.begin(), a.end()), right(b.begin(), b.end());
    int wrong = 0;
    for (int index = 0; index < m * n; ++index) {
      float want = 0;
      for (int i = 0; i < k; ++i) want += left[index / n * k + i] * right[index % n * k + i];
      wrong += got[index] != want;
    }
    printf("%d of %d results are wrong\n", wrong, m * n);
    return wrong != 0;
  }
};
