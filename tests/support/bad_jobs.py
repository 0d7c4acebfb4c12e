"""Jobs that must be refused, each with a pattern for the cause that the error must name.

They assume `max_job_size = MAX_SIZE` and `allowed_modules = ALLOWED_MODULES`.
"""

import collections
import enum
import functools
import math
import uuid
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

from mistral_sched import SchedulerJob
from mistral_sched.testing.conformance import jobs
from mistral_sched.testing.conformance.harness import call, note

ALLOWED_MODULES = ["tests", jobs.__name__]
MAX_SIZE = 10_000
DAY = date(2030, 1, 1)


class Colour(str, enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    LOW = 1


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


def circular():
    value = []
    value.append(value)
    return value


def closure():
    def inner():
        pass

    return inner


def serialized(serializers, value=DAY):
    return SchedulerJob(0, None, jobs.note, {"value": value}, serializers)


# For each case, the value and what the error says of it.
BAD_ARGUMENTS = {
    "object": (object(), "object"),
    "bytes": (b"x", "bytes"),
    "set": ({1}, "set"),
    "date": (DAY, "func_arg_serializers"),
    "decimal": (Decimal(1), "Decimal"),
    "uuid": (uuid.UUID(int=0), "UUID"),
    "tuple": ((1, 2), "tuple"),
    "buried tuple": ({"a": [{"b": ()}]}, "tuple"),
    "int key": ({1: "a"}, "key of type int"),
    "None key": ({None: "a"}, "key of type NoneType"),
    "str enum": (Colour.RED, "Colour"),
    "int enum": (Level.LOW, "Level"),
    "dict subclass": (collections.defaultdict(list), "defaultdict"),
    "nan": ([math.nan], "NaN"),
    "infinity": (-math.inf, "infinity"),
    "endless int": (10**5000, "too long"),
    "deep": (nested(5000), "nested"),
    "circular": (circular(), "contains itself"),
    "long text": ("x" * (MAX_SIZE + 1), "max_job_size"),
    "shared parts": (functools.reduce(lambda x, _: [x, x], range(60), 0), "max_job_size"),
}

BAD_JOBS = {
    **{
        f"argument: {case}": (call(jobs.note, fine=1, culprit=value), f"'culprit'.*{cause}")
        for case, (value, cause) in BAD_ARGUMENTS.items()
    },
    "too large once escaped": (note("😀" * (MAX_SIZE // 10)), "max_job_size"),
    "arguments in a list": (SchedulerJob(0, None, jobs.note, [1]), "func_args must be a mapping"),
    "argument named by a number": (SchedulerJob(0, None, jobs.note, {1: 2}), "names must be str"),
    "nan delay": (note(after=math.nan), "run_after"),
    "endless delay": (note(after=math.inf), "run_after"),
    "endless negative delay": (note(after=-math.inf), "run_after"),
    "absurd delay": (note(after=10**400), "run_after"),
    "absurd timedelta": (note(after=timedelta.max), "run_after"),
    "delay as text": (note(after="5"), "run_after.*str"),
    "delay of True": (note(after=True), "run_after.*bool"),
    "delay of None": (note(after=None), "run_after.*NoneType"),
    "naive run_at": (note(run_at=datetime.fromisoformat("2030-01-01")), "run_at.*time zone"),
    "run_at as a date": (note(run_at=DAY), "run_at must be a datetime"),
    "run_at as a number": (note(run_at=2e9), "run_at must be a datetime"),
    "run_at too late": (note(run_at=datetime.max.replace(tzinfo=timezone.utc)), "run_at.*2200"),
    "run_at too early": (note(run_at=datetime.min.replace(tzinfo=timezone.utc)), "run_at.*1970"),
    "two times": (note(after=1, run_at=datetime.now(timezone.utc)), "not both"),
    "no function": (SchedulerJob(), "func_name"),
    "function first": (SchedulerJob(jobs.note), "run_after.*func_name="),
    "path first, with arguments": (SchedulerJob("tests.note", {}), "run_after.*func_name="),
    "function second": (SchedulerJob(900, jobs.note), "func_name="),
    "function second, with arguments": (SchedulerJob(900, jobs.note, {"value": 1}), "func_name="),
    "lambda": (call(lambda: None), "func_name.*<lambda>"),
    "closure": (call(closure()), "func_name.*inner"),
    "bound method": (call(jobs.Greeter().greet), "func_name.*Greeter.greet"),
    "partial": (call(functools.partial(jobs.note, 1)), "func_name.*module-level"),
    "path with no module": (call("note"), "func_name.*dotted path"),
    "path with a colon": (call("tests.support:note"), "func_name.*dotted path"),
    "path through a dunder": (call("tests.note.__call__"), "func_name.*dotted path"),
    "long path": (call("tests." + "x" * 250), "func_name.*255"),
    "lambda factory": (SchedulerJob(0, lambda: 1, "greet"), "target_factory_func_name"),
    "factory with no method": (SchedulerJob(0, jobs.greeter), "method's name"),
    "factory with a path": (SchedulerJob(0, jobs.greeter, "a.greet"), "method's name"),
    "long key": (note(key="k" * 251), "key.*250"),
    "key as a number": (note(key=1), "key.*int"),
    "key with NUL": (note(key="a\0"), "key.*NUL"),
    "key with a surrogate": (note(key="\ud800"), "key.*surrogate"),
    "serializer of no argument": (serialized({"other": jobs.DATE_SERIALIZER}), "'other'"),
    "serializer as an instance": (serialized({"value": jobs.DateSerializer()}), "a class or"),
    "missing serializer": (serialized({"value": "tests.Absent"}), "tests.Absent"),
    "failing serializer": (serialized({"value": jobs.DATE_SERIALIZER}, 1), "serialize.*'value'"),
    "foreign function": (call("json.dumps"), "json.dumps.*allowed_modules"),
    "foreign function object": (call(uuid.uuid4), "uuid.uuid4.*allowed_modules"),
    "foreign namesake": (call("tests_too.note"), "allowed_modules"),
    "foreign factory": (SchedulerJob(0, "uuid.uuid4", "hex"), "uuid.uuid4.*allowed_modules"),
    "foreign serializer": (serialized({"value": "json.JSONEncoder"}), "allowed_modules"),
    "not a job": ({"func_name": "tests.note"}, "SchedulerJob.*dict"),
}
