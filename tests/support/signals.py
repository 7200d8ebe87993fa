"""Shield the tests from the signal settings that the test run inherited."""

import signal

# Python ignores these itself, and `subprocess` restores them in a child.
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}


def restore_for_children():
    """Make the programs that this process starts begin with no signal ignored or blocked.

    `nohup` ignores SIGHUP, a script's `&` ignores SIGINT and SIGQUIT, and children inherit both
    that and the signal mask. A handler is not inherited across exec, so one that does nothing
    leaves this process as immune as it was, and gives its children the default action.
    """
    for number in signal.valid_signals() - _IGNORED_BY_PYTHON:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
