"""TPUs and their rehearsal on a CPU, through torch_xla."""
