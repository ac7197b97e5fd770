"""Values that only print alike are different jobs. Pickle carries what their text leaves out."""

import dataclasses
import threading
from collections import OrderedDict, UserDict, namedtuple
from decimal import Decimal
from functools import cached_property
from pathlib import PurePosixPath
from subprocess import CalledProcessError
from types import SimpleNamespace

import pydantic
import pytest
from celery import shared_task, signature
from django.utils.datastructures import MultiValueDict
from django.utils.safestring import SafeString

from celery_singleton_lock import IdentityError, SingletonTask
from celery_singleton_lock.config.forms import form_of
from tests.support import TIMEOUT, journal

pytestmark = [pytest.mark.core, pytest.mark.settings(singleton_lock_ttl=30)]


@shared_task(base=SingletonTask, serializer="pickle")
def note(value):
    journal.work(gate="go")
    return getattr(value, "stderr", None)


class Text(str):
    pass


class SlottedText(str):
    __slots__ = ("tag",)


class Secret(str):
    def __str__(self):
        return "***"


class Rows(list):
    pass


class Row(dict):
    pass


class Table(UserDict):
    pass


class Price(Decimal):
    def __reduce__(self):
        return Price, (str(self),), vars(self)


class Reference:
    def __init__(self, number):
        self.number = number

    def __json__(self):
        return {"number": self.number}


@dataclasses.dataclass
class Order:
    number: int

    @cached_property
    def double(self):
        return 2 * self.number


class Model(pydantic.BaseModel):
    _tag: int = 0


def tagged(value, tag, name="tag"):
    setattr(value, name, tag)
    return value


LOOKALIKES = {
    "an exception's attribute": lambda n: CalledProcessError(1, "make", stderr=n),
    "an exception's argument": lambda n: ValueError([1, "1"][n]),
    "an exception's object": lambda n: tagged(OSError("x"), SimpleNamespace(n=n)),
    "an import error": lambda n: ImportError("x", name=f"module{n}"),
    "a str": lambda n: tagged(Text("x"), n),
    "a str with slots": lambda n: tagged(SlottedText("x"), n),
    "a masked str": Secret,
    "a safe str": SafeString,
    "a list": lambda n: [tagged(Rows([1]), n)],
    "a dict": lambda n: tagged(Row(a=1), n),
    "a mapping": lambda n: tagged(Table(a=1), n),
    "a multi-valued dict": lambda n: MultiValueDict({"a": [n, 9]}),
    "a decimal": lambda n: tagged(Price(1), n),
    "__json__": lambda n: tagged(Reference(1), n),
    "a dataclass": lambda n: tagged(Order(1), n),
    "a model": lambda n: tagged(Model(), n, "_tag"),
}


@pytest.mark.leaves_keys
def test_values_that_print_alike_are_two_jobs_and_equal_ones_are_one(app):
    def joins(make):
        return [note.delay(make(n)).joined for n in (0, 1, 0)]

    found = {name: joins(make) for name, make in LOOKALIKES.items()}

    assert found == {name: [False, False, True] for name in LOOKALIKES}


@pytest.mark.settings(accept_content=["json", "pickle"])
def test_a_worker_tells_them_apart_as_the_caller_does(celery_setup):
    results = [note.delay(CalledProcessError(1, "make", stderr=n)) for n in (1, 2)]
    assert not results[1].joined
    journal.wait_started(count=2)
    results.append(note.delay(CalledProcessError(1, "make", stderr=2)))
    journal.open("go")

    assert [result.get(TIMEOUT) for result in results] == [1, 2, 2]
    assert len(journal.runs()) == 2


def test_hidden_state_with_no_stable_form_raises(app):
    with pytest.raises(IdentityError, match="SimpleNamespace"):
        note.delay(tagged(Text("x"), SimpleNamespace()))


def test_a_direct_call_takes_any_exception_as_an_errback_must(app):
    journal.open("go")

    assert note(tagged(CalledProcessError(1, "make", stderr=3), threading.Lock())) == 3


@pytest.mark.parametrize(
    ("value", "form"),
    [
        (ValueError("x"), "([s10:ValueErrors1:x])"),
        (KeyError("x"), "([s8:KeyErrors3:'x'])"),
        (Text("x"), "([s4:Texts1:x])"),
        (PurePosixPath("/a"), "([s13:PurePosixPaths2:/a])"),
        (namedtuple("Point", "x")(1), "[i1;]"),
        (OrderedDict(a=1), "{s1:ai1;}"),
        (Table(a=1), "{s1:ai1;}"),
        (Reference(1), "({s6:numberi1;})"),
        (tagged(Order(1), 2, "double"), "([s5:Order{s6:numberi1;}])"),
        (pydantic.create_model("Plain", x=(int, 1))(), "([s5:Plain{s1:xi1;}])"),
        (signature("t"), form_of(dict(signature("t")))),
    ],
)
def test_a_value_that_hides_nothing_keeps_its_stored_form(value, form):
    assert form_of(value) == form
