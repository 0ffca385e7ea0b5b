"""CUDA and the CPU, where operators run as they are called."""
