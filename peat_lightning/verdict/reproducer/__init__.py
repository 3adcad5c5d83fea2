"""The worst call, shrunk, as a pytest file that needs only torch and the kernel."""
