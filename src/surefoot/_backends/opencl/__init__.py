"""The OpenCL backend: matrix units through the driver alone."""
