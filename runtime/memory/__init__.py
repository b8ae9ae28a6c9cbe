"""State and temporary buffers, on the device, the host and the disk."""
