"""The machine beside the device: its RAM, cores and clock."""
