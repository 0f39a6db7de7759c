"""A static site of verdicts, margins and drift. It needs the extra `dashboard`, and no torch."""
