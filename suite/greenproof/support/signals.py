"""A watched program's signal handler can raise in the middle of our code, which must let it by."""

import inspect
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


def is_in_the_main_thread() -> bool:
    """That one alone runs signal handlers and exit handlers."""
    return threading.current_thread() is threading.main_thread()


def _is_a_handler(frame: FrameType, caller: FrameType) -> bool:
    """A handler is given the frame that it interrupts, unless it has deleted its arguments."""
    *_, rest, _, values = inspect.getargvalues(frame)
    if any(each is caller for each in (*values.values(), *values.get(rest or "", ()))):
        return True
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(each, "__code__", None) is frame.f_code for each in handlers)


def pass_on(error: BaseException) -> None:
    """Raises it again if a signal handler raised it, or likewise an error that it replaced."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(map(_is_a_handler, frames[1:], frames)):
        raise error
    if (earlier := error.__context__) and earlier.__traceback__:
        catcher = earlier.__traceback__.tb_frame.f_globals.get("__name__", "")
        if catcher.startswith("greenproof."):  # and not the program, which may be handling it
            pass_on(earlier)


@contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """As contextlib's, but for what a signal handler raises."""
    try:
        yield
    except kinds as error:
        pass_on(error)
