"""What a dry run adds to fake tensors: the values of masks, and the kernels of a GPU that is not there."""
