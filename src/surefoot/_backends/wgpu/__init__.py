"""The wgpu backend: any GPU that Metal, Vulkan or Direct3D 12 reaches."""
