"""Bit identity of the CPU branch: its fits, and their stored digests."""
