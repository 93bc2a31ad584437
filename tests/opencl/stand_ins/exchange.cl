// Lets a micro-kernel run where its matrix instruction does not exist. The lanes of one team leave
// their operands in local memory, and each then computes its own sums. A stand-in defines, from the
// vendor's description of the instruction and not from the micro-kernel:
//
//   DEPTH                       the bytes of one dot product
//   A_LANE(m, k), A_BYTE(m, k)  which lane holds A[m][k], and in which byte of its operand
//   B_LANE(n, k), B_BYTE(n, k)  the same for B[k][n]
//   C_M(lane, v), C_N(lane, v)  which sum a lane's v-th value is

#define OPERAND_BYTES 32

// Barriers in unrolled loops take PoCL minutes to compile.
#undef UNROLL
#define UNROLL _Pragma("unroll 1")

INLINE void emulate(local char* exchange, const void* a, int a_bytes, const void* b, int b_bytes,
                    int* sums, int count) {
  const int lane = get_local_id(0);
  local char* all_b = exchange + LANES * OPERAND_BYTES;
  for (int i = 0; i < a_bytes; i++) exchange[lane * OPERAND_BYTES + i] = ((const char*)a)[i];
  for (int i = 0; i < b_bytes; i++) all_b[lane * OPERAND_BYTES + i] = ((const char*)b)[i];
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int v = 0; v < count; v++) {
    const int m = C_M(lane, v), n = C_N(lane, v);
    int sum = sums[v];
#pragma unroll
    for (int k = 0; k < DEPTH; k++) {
      sum += exchange[A_LANE(m, k) * OPERAND_BYTES + A_BYTE(m, k)] *
             all_b[B_LANE(n, k) * OPERAND_BYTES + B_BYTE(n, k)];
    }
    sums[v] = sum;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

// As a builtin: it checks the operands' types, and returns the sums.
#define EMULATED(A, a, B, b, C, c)                                                          \
  ({                                                                                        \
    A first = a;                                                                            \
    B second = b;                                                                           \
    C result = c;                                                                           \
    emulate(exchange, &first, sizeof(A), &second, sizeof(B), (int*)&result, sizeof(C) / 4); \
    result;                                                                                 \
  })

#define multiply(...) emulated_multiply(local char* exchange, __VA_ARGS__)
