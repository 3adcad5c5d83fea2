"""`check_kernel`: the cases of a function, a module or an `autograd.Function`."""
