"""A run as a file or a folder that needs no dualtrain."""
