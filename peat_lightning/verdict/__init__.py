"""Our verdict on a kernel, or on what a device computed."""
