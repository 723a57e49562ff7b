import signal


def treat_termination_as_interrupt() -> None:
    """So that a command cleans up after SIGTERM or SIGHUP as it does after Ctrl-C."""
    for ending in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(ending) == signal.SIG_DFL:  # nohup has one ignored
            signal.signal(ending, signal.default_int_handler)
