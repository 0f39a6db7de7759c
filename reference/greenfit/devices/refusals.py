"""Tells a runtime's refusal of something that it lacks from a failure of something that it has."""

import re

# Some runtimes refuse with a TypeError or a RuntimeError, in these words.
_REFUSING = re.compile(
    r"(not[ _]|n't )(currently |yet |been |have )*(support|implement)(ed)?( (for|with)\b)?"
    r"|unsupported|undefined (?=(scalar )?type)|only support"
)
# A crash is no refusal, whatever else its message says. The last three are Python's own words.
_CRASH = re.compile(
    r"internal[ _](assert|error)|illegal (memory|instruction|address)|device-side assert"
    r"|out of memory|launch fail|execution_failed|device[ _]lost|corrupt|double free"
    r"|unsupported (operand type|format string)|object does(n't| not) support|between instances of"
)
# As in torch.float64, at::kDouble and NPU's DT_DOUBLE.
_NAMESPACES = re.compile(r"\b(torch\.|(at|c10|torch)::k|\w+::|dt_)")
# What may stand between the refusing words and the name of what is refused.
_FILLER = (
    r"([ '\"`:=()\[\]]|\b(for|in) \w+:|\b(the|an?|is|are|has|currently|of|with|op|operator"
    r"|input|tensors?|data|scalar|precision|(data|scalar|d)?types?"
    r"|to the \w+ backend but it does)\b)*"
)
_OTHER_OBJECT = re.compile(r"unsupported (?!(on|for|by|in|here|d?type)\b)\w")


def is_crash(error: BaseException) -> bool:
    return bool(_CRASH.search(str(error).lower()))


def is_refusal(error: BaseException, of: str | None = None) -> bool:
    """With `of`, a pattern for its names in lower case, only a refusal of that one thing counts."""
    # torchax has an exception of its own.
    if isinstance(error, NotImplementedError) or type(error).__name__ == "OperatorNotFound":
        return True
    if "DispatchStub: missing kernel" in str(error):  # which torch words as a failed assertion
        return True
    text = _NAMESPACES.sub("", str(error).lower())
    if type(error) not in (TypeError, RuntimeError) or is_crash(error):
        return False
    return any(of is None or _is_about(of, found) for found in _REFUSING.finditer(text))


def _is_about(names: str, words: re.Match[str]) -> bool:
    text, name = words.string, rf"\b({names})(tensor|\.\w+)?\b"
    follows = re.match(_FILLER + name, text[words.end() :])
    if follows and not words[0].startswith("only"):
        return True
    precedes = re.search(rf"{name}{_FILLER}$", text[: words.start()])
    return bool(precedes) and not _OTHER_OBJECT.match(text, words.start())
