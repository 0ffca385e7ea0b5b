"""The command line: it parses arguments, calls dualtrain/commands and prints the result. Start at main.py."""
