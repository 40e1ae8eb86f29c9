"""The machinery under the operations: it compiles and launches kernels, measures memory and wraps torch's internals."""
