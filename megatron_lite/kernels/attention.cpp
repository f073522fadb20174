// Causal attention on CPUs, forward and backward. blocked_attention.py is its twin.
//
// A thread takes one head, and meets a block of queries with a block of keys at a time. Queries lie
// along a vector's lanes, so a softmax needs no sum across lanes. Operands are 32-bit words, of one
// fp32 or of two bf16 that are neighbours along the summed dimension. All sums are in fp32.

// A product keeps the sums of ROWS x VECTORS vectors in registers.
constexpr int ROWS = 6, VECTORS = LANES == 16 ? 4 : 2, BLOCK = 64, ACROSS = BLOCK / LANES;

// The fields of `_AttentionCall` in native.py, in its order.
struct Call {
  int64_t threads, parts, is_bf16, rule_count, heads, groups, length, key_size, value_size;
  double kept;
  void *q, *k, *v;        // [heads or groups, length, size]
  int32_t *rules;         // [2 or 4, heads, length], as in blocked_attention.py
  void *output;           // [length, heads, value_size]
  float *log_sum;         // [heads, length]
  void *grad, *grad_q;    // as the output, and as q
  void *grad_k, *grad_v;  // [heads, parts, length, size]
};

template <class T> Floats add_product(Floats sum, Words a, Words b) {
  if constexpr (PER_WORD<T> == 1) return sum + (Floats)a * (Floats)b;
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  return sum + (Floats)(a >> 16 << 16) * (Floats)(b >> 16 << 16) +
         (Floats)(a << 16) * (Floats)(b << 16);
#endif
}

template <size_t HALF, size_t... I> Words zip(Words a, Words b, std::index_sequence<I...>) {
  return Words{(I % 2 ? b : a)[HALF * LANES / 2 + I / 2]...};
}

// The left operand of a product, which is read a word at a time.
struct Left {
  const uint32_t *words;
  int row_step, depth_step;
};

// Rows of `width` vectors. Zeros pad both dimensions to whole vectors.
struct Matrix {
  int rows, width;
  // Aligned by hand, since glibc's aligned allocation costs a short sequence a tenth of its time.
  std::unique_ptr<char[]> memory;
  Words *words;
  Matrix(int rows, int columns)
      : rows(steps(rows, LANES) * LANES), width(steps(columns, LANES)),
        memory(new char[(size_t(this->rows) * width + 1) * sizeof(Words)]()),
        words((Words *)(memory.get() + -uintptr_t(memory.get()) % sizeof(Words))) {}
  Words *operator[](int row) { return &words[size_t(row) * width]; }
  Floats *floats(int row) { return (Floats *)(*this)[row]; }
  Left from(int row) { return {(uint32_t *)(*this)[row], width * LANES, 1}; }
  Left transposed_from(int row) { return {(uint32_t *)(*this)[row], 1, width * LANES}; }

  Matrix transposed() {
    Matrix result(width * LANES, rows);
    for (int row = 0; row < rows; row += LANES)
      for (int column = 0; column < width; column++) {
        Words x[LANES], y[LANES];
        for (int i = 0; i < LANES; i++) x[i] = (*this)[row + i][column];
#pragma GCC unroll 4
        for (int pass = 1; pass < LANES; pass *= 2) {
          for (int i = 0; i < LANES / 2; i++) {
            y[2 * i] = zip<0>(x[i], x[i + LANES / 2], std::make_index_sequence<LANES>());
            y[2 * i + 1] = zip<1>(x[i], x[i + LANES / 2], std::make_index_sequence<LANES>());
          }
          std::copy_n(y, LANES, x);
        }
        for (int i = 0; i < LANES; i++) result[column * LANES + i][row / LANES] = x[i];
      }
    return result;
  }

  template <class T> void store(T *target, int64_t stride, int count, int size) {
    for (int row = 0; row < count; row++)
      for (int column = 0; column < size; column += LANES) {
        auto x = narrowed<T>(floats(row)[column / LANES]);
        T *place = target + row * stride + column;
        if (size - column >= LANES) std::memcpy(place, &x, sizeof x);
        else std::memcpy(place, &x, (size - column) * sizeof(T));
      }
  }
};

// A matrix of T, in the two forms that products take.
template <class T> struct Operand : Matrix {
  int depth;      // the words in a row
  Matrix paired;  // for bf16, where a word holds neighbours in a column
  Operand(int rows, int size)
      : Matrix(rows, steps(size, PER_WORD<T>)), depth(steps(size, PER_WORD<T>)),
        paired(PER_WORD<T> == 1 ? 0 : this->rows / 2, size) {}
  Operand(int rows, int size, const T *source, int64_t stride, int count) : Operand(rows, size) {
    for (int row = 0; row < count; row++)
      std::memcpy((*this)[row], source + row * stride, size * sizeof(T));
  }

  void put(int row, int column, Floats x) {
    ((decltype(narrowed<T>(x)) *)(*this)[row])[column] = narrowed<T>(x);
  }

  Matrix &by_columns() {
    if constexpr (PER_WORD<T> == 1) return *this;
    for (int row = 0; row < rows; row += 2)
      for (int column = 0; column < paired.width; column++) {
        auto wide = [&](int n) {
          return __builtin_convertvector(((Halves *)(*this)[n])[column], Words);
        };
        paired[row / 2][column] = wide(row) | wide(row + 1) << 16;
      }
    return paired;
  }
};

template <class T, int R, int V, bool ADDS>
void multiply_tile(Floats *c, int c_step, Left a, const Words *b, int b_step, int depth) {
  Floats sums[R * V];
#pragma GCC unroll 24
  for (int i = 0; i < R * V; i++) sums[i] = ADDS ? c[i / V * c_step + i % V] : Floats{};
#pragma GCC unroll 2
  for (int n = 0; n < depth; n++, a.words += a.depth_step, b += b_step) {
#pragma GCC unroll 24
    for (int i = 0; i < R * V; i++)
      sums[i] = add_product<T>(sums[i], Words{} + a.words[i / V * a.row_step], b[i % V]);
  }
#pragma GCC unroll 24
  for (int i = 0; i < R * V; i++) c[i / V * c_step + i % V] = sums[i];
}

// Sets an even `count` of c's rows, from `first` on, to a @ b, or adds that to them.
template <class T, bool ADDS, int V = VECTORS>
void multiply(Matrix &c, int first, int count, Left a, Matrix &b, int depth, int column = 0) {
  for (; column + V <= c.width; column += V)
    for (int row = 0; row < count; row += ROWS) {
      auto tile = count - row >= ROWS ? multiply_tile<T, ROWS, V, ADDS>
                  : count - row == 4  ? multiply_tile<T, 4, V, ADDS>
                                      : multiply_tile<T, 2, V, ADDS>;
      Left rows = {a.words + row * a.row_step, a.row_step, a.depth_step};
      tile(c.floats(first + row) + column, c.width, rows, b[0] + column, b.width, depth);
    }
  if constexpr (V > 1) multiply<T, ADDS, V / 2>(c, first, count, a, b, depth, column);
}

// Which keys a block of queries sees, and which of them it drops.
struct Rules {
  enum { FIRST, LAST, KEY, THRESHOLD };
  Ints of[4][ACROSS] = {};
  int begin, end;  // both even, and around all the keys that are seen
  bool drops;
  Rules(const Call &call, int64_t place, int count) : drops(call.rule_count > KEY) {
    const int32_t *rules = call.rules + place;
    for (int n = 0; n < call.rule_count; n++)
      std::memcpy(of[n], rules + n * call.heads * call.length, 4 * count);
    begin = *std::min_element(rules, rules + count) & ~1;
    end = (((int32_t *)of[LAST])[count - 1] + 2) & ~1;
  }

  Floats masked(Floats scores, int key, int column) const {
    Ints is_seen = (of[FIRST][column] <= key) & (of[LAST][column] >= key);
    return is_seen ? scores : Floats{} - INFINITY;
  }

  // The hash is `fold` of dropout.py.
  Floats dropped(Floats weights, int key, int column) const {
    if (!drops) return weights;
    Words x = (Words)(of[KEY][column] ^ key) * 0x2C1B3C6D;
    x = (x ^ x >> 15) * 0x297A2D39;
    return (Ints)((x ^ x >> 16) * 0x45D9F3B5) >= of[THRESHOLD][column] ? weights : Floats{};
  }
};

// One thread's work at a time: a head, or every `parts`th block of its queries.
template <class T> struct Task {
  static constexpr int PAIR = PER_WORD<T>;
  const Call &call;
  int64_t number, head, group, s, d, dv;
  Operand<T> k, v, weights{BLOCK, BLOCK};
  Matrix scores{BLOCK, BLOCK};  // [keys, queries], as the weights are

  Task(const Call &call, int64_t number)
      : call(call), number(number), head(number / call.parts),
        group(head / (call.heads / call.groups)), s(call.length), d(call.key_size),
        dv(call.value_size), k(s, d, (T *)call.k + group * s * d, d, s),
        v(s, dv, (T *)call.v + group * s * dv, dv, s) {}

  T *in_q(void *like_q, int start) { return (T *)like_q + (head * s + start) * d; }
  T *in_output(void *like, int start) { return (T *)like + (start * call.heads + head) * dv; }

  void forward() {
    Matrix &values = v.by_columns();
    for (int start = number % call.parts * BLOCK; start < s; start += call.parts * BLOCK) {
      int count = std::min<int>(BLOCK, s - start);
      Rules rules(call, head * s + start, count);
      Matrix queries = Operand<T>(BLOCK, d, in_q(call.q, start), d, count).transposed();
      Matrix mixed(dv, BLOCK);
      Floats top[ACROSS], total[ACROSS] = {};
      std::fill_n(top, ACROSS, Floats{} - 1e30f);
      for (int first = rules.begin; first < rules.end; first += BLOCK) {
        int keys = std::min(BLOCK, rules.end - first);
        multiply<T, false>(scores, 0, keys, k.from(first), queries, k.depth);
        for (int c = 0; c < ACROSS; c++) {
          Floats highest = top[c];
          for (int n = 0; n < keys; n++) {
            Floats x = scores.floats(n)[c] = rules.masked(scores.floats(n)[c], first + n, c);
            highest = x > highest ? x : highest;
          }
          Floats fade = exponential(top[c] - highest), sum = {};
          for (int n = 0; n < keys; n++) {
            Floats weight = exponential(scores.floats(n)[c] - highest);
            weights.put(n, c, rules.dropped(weight, first + n, c));
            sum += weight;
          }
          for (int n = 0; n < dv; n++) mixed.floats(n)[c] *= fade;
          top[c] = highest, total[c] = total[c] * fade + sum;
        }
        Left left = values.transposed_from(first / PAIR);
        multiply<T, true>(mixed, 0, dv + dv % 2, left, weights.by_columns(), keys / PAIR);
      }
      for (int c = 0; c < ACROSS; c++) {
        Floats scale = 1 / (total[c] * float(call.kept));
        for (int n = 0; n < dv; n++) mixed.floats(n)[c] *= scale;
      }
      mixed.transposed().store(in_output(call.output, start), call.heads * dv, count, dv);
      for (int n = 0; n < count; n++)
        call.log_sum[head * s + start + n] = ((float *)top)[n] + std::log(((float *)total)[n]);
    }
  }

  void backward() {
    Matrix &all_keys = k.by_columns(), grad_k(s, d), grad_v(s, dv), grad_weights(BLOCK, BLOCK);
    Operand<T> grad_scores(BLOCK, BLOCK);
    float scale = 1 / call.kept;
    for (int start = number % call.parts * BLOCK; start < s; start += call.parts * BLOCK) {
      int count = std::min<int>(BLOCK, s - start), depth = steps(count, PAIR);
      Rules rules(call, head * s + start, count);
      Operand<T> q(BLOCK, d, in_q(call.q, start), d, count),
          grad(BLOCK, dv, in_output(call.grad, start), call.heads * dv, count),
          output(BLOCK, dv, in_output(call.output, start), call.heads * dv, count);
      Matrix queries = q.transposed(), grads = grad.transposed(), outputs = output.transposed();
      Matrix &q_columns = q.by_columns(), &grad_columns = grad.by_columns(), grad_q(d, BLOCK);
      Floats log_sum[ACROSS] = {}, grad_sum[ACROSS] = {};
      std::memcpy(log_sum, call.log_sum + head * s + start, 4 * count);
      for (int n = 0; n < v.depth; n++)
        for (int c = 0; c < ACROSS; c++)
          grad_sum[c] = add_product<T>(grad_sum[c], grads[n][c], outputs[n][c]);
      for (int first = rules.begin; first < rules.end; first += BLOCK) {
        int keys = std::min(BLOCK, rules.end - first);
        multiply<T, false>(scores, 0, keys, k.from(first), queries, k.depth);
        multiply<T, false>(grad_weights, 0, keys, v.from(first), grads, v.depth);
        for (int c = 0; c < ACROSS; c++)
          for (int n = 0; n < keys; n++) {
            Floats score = rules.masked(scores.floats(n)[c], first + n, c);
            Floats weight = exponential(score - log_sum[c]);
            Floats kept = rules.dropped(weight * scale, first + n, c);
            Floats slope = kept * grad_weights.floats(n)[c] - weight * grad_sum[c];
            weights.put(n, c, kept), grad_scores.put(n, c, slope);
          }
        multiply<T, true>(grad_v, first, keys, weights.from(0), grad_columns, depth);
        multiply<T, true>(grad_k, first, keys, grad_scores.from(0), q_columns, depth);
        Left left = all_keys.transposed_from(first / PAIR);
        multiply<T, true>(grad_q, 0, d + d % 2, left, grad_scores.by_columns(), keys / PAIR);
      }
      grad_q.transposed().store(in_q(call.grad_q, start), d, count, d);
    }
    grad_k.store((T *)call.grad_k + number * s * d, d, s, d);
    grad_v.store((T *)call.grad_v + number * s * dv, dv, s, dv);
  }
};

template <class T> int run(const Call &call) {
  int failures = 0;
#pragma omp parallel for schedule(dynamic) num_threads(call.threads) reduction(+ : failures)
  for (int64_t number = 0; number < call.heads * call.parts; number++) try {
      Task<T> task(call, number);
      call.grad ? task.backward() : task.forward();
    } catch (const std::bad_alloc &) {
      failures++;
    }
  return failures;
}

// Backward if the call has a gradient, or else forward. Returns 0 unless memory ran out.
extern "C" int attend(Call *call) { return call->is_bf16 ? run<Bf16>(*call) : run<float>(*call); }
