"""The CPU back end: kernels traced from Python into LLVM vector code on first use."""
