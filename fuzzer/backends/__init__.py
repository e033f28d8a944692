"""Libraries of kernels. Each module has a table `KERNELS`, from an op's name to its call."""
