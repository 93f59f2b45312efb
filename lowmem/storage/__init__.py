"""Where tensors go when they leave the device, and the 8-bit and 16-bit forms of optimizer state."""
