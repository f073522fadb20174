// The twin of `_exponentiate` in cross_entropy.py, with no cap. A row stays in the cache between
// its passes.

template <class T> void exponentiate_row(T *row, int size, float &top, float &total) {
  auto tail = narrowed<T>(Floats{} - INFINITY), x = tail;
  int whole = size - size % LANES;
  std::memcpy(&tail, row + whole, (size - whole) * sizeof(T));
  Floats highest = widened(tail);
  for (int n = 0; n < whole; n += LANES) {
    std::memcpy(&x, row + n, sizeof x);
    highest = widened(x) > highest ? widened(x) : highest;
  }
  float most = top = *std::max_element((float *)&highest, (float *)&highest + LANES);
  Floats sum = exponential(widened(tail) - most);
  tail = narrowed<T>(sum);
  std::memcpy(row + whole, &tail, (size - whole) * sizeof(T));
  for (int n = 0; n < whole; n += LANES) {
    std::memcpy(&x, row + n, sizeof x);
    Floats weights = exponential(widened(x) - most);
    sum += weights, x = narrowed<T>(weights);
    std::memcpy(row + n, &x, sizeof x);
  }
  total = 0;
  for (int n = 0; n < LANES; n++) total += sum[n];
}

// logits: [rows, size]; results: [2, rows]
extern "C" void exponentiate(int threads, int is_bf16, int rows, int size, void *logits,
                             float *results) {
#pragma omp parallel for num_threads(threads)
  for (int64_t n = 0; n < rows; n++)
    if (is_bf16) exponentiate_row((Bf16 *)logits + n * size, size, results[n], results[rows + n]);
    else exponentiate_row((float *)logits + n * size, size, results[n], results[rows + n]);
}
