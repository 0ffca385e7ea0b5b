"""`doctor --full`: short real runs that put the promises to the test on this machine."""
