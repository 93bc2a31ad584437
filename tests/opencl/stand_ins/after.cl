// Follows the micro-kernel. Only a kernel may declare local memory, so the scan's LANE does.

#undef multiply
#define multiply(...) emulated_multiply(exchange, __VA_ARGS__)
#undef TEAM_ATTRIBUTE
#undef LANE
#define LANE       \
  get_local_id(0); \
  local char exchange[2 * LANES * OPERAND_BYTES]
