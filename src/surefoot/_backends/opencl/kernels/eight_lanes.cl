// Never run. Whether it builds tells if the device has sub-groups of eight lanes.
kernel __attribute__((intel_reqd_sub_group_size(8))) void fill(global int* out) {
  out[get_global_id(0)] = get_sub_group_local_id();
}
