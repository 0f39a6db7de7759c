"""judge(recording, policy): a pure function, which needs no device."""

from greenproof.judge.judgement import OVERFLOWS, UNSETTLED, VACUOUS, Coverage, Judgement
from greenproof.judge.judging import judge
from greenproof.judge.policy import CORE, DEFAULT, KEEPS_SUBNORMALS, POLICIES, Policy

__all__ = [
    "CORE",
    "DEFAULT",
    "KEEPS_SUBNORMALS",
    "OVERFLOWS",
    "POLICIES",
    "UNSETTLED",
    "VACUOUS",
    "Coverage",
    "Judgement",
    "Policy",
    "judge",
]
