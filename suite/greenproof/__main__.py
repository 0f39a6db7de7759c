import os
import sys

# `python -m` puts the current folder first, where a user's random.py would replace Python's.
if os.path.isdir(sys.path[0]) and os.path.samefile(sys.path[0], "."):  # noqa: PTH112, PTH121
    del sys.path[0]

from greenproof.cli import main

sys.exit(main())
