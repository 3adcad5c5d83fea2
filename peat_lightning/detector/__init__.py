"""The paper's signatures, and the verdict on a kernel."""
