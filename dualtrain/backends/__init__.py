"""Everything that knows which device it runs on."""
