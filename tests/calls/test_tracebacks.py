"""A stored traceback reads as Python's own, though its stack may come from a cache."""

import builtins
import traceback

import pytest

from mistral_sched.calls.tracebacks import formatted


def fail(number):
    return {}["one"] if number % 2 else {}["two"]


def caused(number):
    try:
        fail(number)
    except KeyError as error:
        raise ValueError(number) from error


def during(number):
    try:
        caused(number)
    finally:
        fail(number + 1)


def hidden(number):
    try:
        fail(number)
    except KeyError:
        raise OSError(number, "two\nlines") from None


def circular(number):
    error = RuntimeError(number)
    raise error from error


def never_raised_cause(number):
    raise RuntimeError from ValueError(number)


def recursive(number):
    return recursive(number)


def misspelt(number):
    return numbr  # noqa: F821


def bad_syntax(number):
    compile(f"{number} +", "<job>", "eval")


def grouped(number):
    if not hasattr(builtins, "ExceptionGroup"):
        pytest.skip("this Python has no groups")
    errors = [raised_by(during, number), raised_by(fail, number)]
    errors[1].add_note(f"note {number}")
    raise builtins.ExceptionGroup("outer", [*errors, builtins.ExceptionGroup("inner", errors[1:])])


def raised_by(function, number):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        function(number)
    return caught.value


@pytest.mark.parametrize(
    "function",
    [
        *(fail, caused, during, hidden, circular, never_raised_cause),
        *(recursive, misspelt, bad_syntax, grouped),
    ],
)
def test_it_is_the_standard_librarys_text(function):
    for number in range(4):
        error = raised_by(function, number)
        assert formatted(error) == "".join(traceback.format_exception(error)).rstrip()
