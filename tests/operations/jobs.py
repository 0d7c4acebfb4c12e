"""Job functions."""


def succeed(**arguments):
    pass


def fail(message="It broke", **arguments):
    raise ValueError(message)
