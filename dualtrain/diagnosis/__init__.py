"""`doctor`. Nothing here imports torch, since that may be what is broken."""
