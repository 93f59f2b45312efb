"""Ways to store the activations that backward needs: in fewer bits, or off the device."""
