"""CompressActivations and OffloadActivations: store activations in fewer bits, or off the device."""
