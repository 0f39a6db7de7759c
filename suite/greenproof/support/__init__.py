"""Errors, text, files, child processes and options: what every other package uses."""
