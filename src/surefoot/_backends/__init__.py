"""Kernels and limits for each kind of device. Only surefoot._devices imports these."""
