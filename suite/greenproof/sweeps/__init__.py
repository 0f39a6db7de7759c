"""Tries one op on many cases. `core` and `ops` choose the cases, and `runner` runs them."""
