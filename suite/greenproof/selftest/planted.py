"""Importing this plants the variant that GREENPROOF_VARIANT names. Checks never look at it."""

import os

from greenproof.selftest.catalogue import VARIANTS

VARIANTS[os.environ["GREENPROOF_VARIANT"]].install()
