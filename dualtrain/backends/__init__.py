"""Everything that knows which device it runs on.

protocol.py states the `Backend` interface. eager/ implements it for CUDA and the CPU, and xla/ for TPUs. selection.py
picks one, and processes/ starts and watches the replicas.
"""
