"""Values that only print alike are different jobs. Pickle carries what their text leaves out."""

import binascii
import csv
import dataclasses
import enum  # noqa: F401  (for NAMESAKES)
import sys
import threading
from collections import OrderedDict, UserDict
from decimal import Decimal
from functools import cached_property
from http import HTTPStatus
from pathlib import PurePosixPath
from subprocess import CalledProcessError
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import kombu.utils.json
import pydantic
import pytest
from celery import shared_task, signature
from celery.app.task import Context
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


class Point(NamedTuple):
    x: int


@pytest.mark.parametrize(
    ("value", "form"),
    [
        (ValueError("x"), "([s10:ValueErrors1:x])"),
        (KeyError("x"), "([s8:KeyErrors3:'x'])"),
        (PurePosixPath("/a"), "([s13:PurePosixPaths2:/a])"),
        (HTTPStatus.OK, "([s10:HTTPStatusic8;])"),
        (Decimal("1.5"), "({s8:__type__s7:decimals9:__value__s3:1.5})"),
        (OrderedDict(a=1), "{s1:ai1;}"),
        (Context(id="a"), "([s7:Contexts1:a])"),
        (signature("t"), form_of(dict(signature("t")))),
    ],
)
def test_a_value_of_the_standard_library_or_of_celery_keeps_its_stored_form(value, form):
    assert form_of(value) == form


def test_a_type_that_is_registered_with_kombu_keeps_its_stored_form(monkeypatch):
    monkeypatch.setattr(kombu.utils.json, "_encoders", {})
    monkeypatch.setattr(kombu.utils.json, "_decoders", {})
    kombu.utils.json.register_type(Order, "order", lambda order: order.number, Order)

    assert form_of(Order(1)) == "({s8:__type__s5:orders9:__value__i1;})"


@pytest.mark.parametrize(
    ("value", "form"),
    [
        (Text("x"), "([s4:Texts1:x])"),
        (Point(1), "[i1;]"),
        (Table(a=1), "{s1:ai1;}"),
        (Reference(1), "({s6:numberi1;})"),
        (tagged(Order(1), 2, "double"), "([s5:Order{s6:numberi1;}])"),
    ],
)
def test_the_stored_form_of_an_apps_own_class_ends_in_its_full_name(value, form):
    name = f"{__name__}.{type(value).__name__}"

    assert form_of(value) == f"{form}@s{len(name)}:{name}"


#: Defines a value, of a class that has the same name in each module that runs this.
NAMESAKES = {
    "a dataclass": "@dataclasses.dataclass\nclass Created:\n id: int\nvalue = Created(7)",
    "a model": "class Created(pydantic.BaseModel):\n id: int\nvalue = Created(id=8)",
    "an enum": "class Created(enum.Enum):\n ONE = 7\nvalue = [Created.ONE]",
    "a named tuple": "class Created(NamedTuple):\n id: int\nvalue = Created(7)",
    "an exception": "class Created(Exception): pass\nvalue = Created(7)",
    "a dict": "class Created(dict): pass\nvalue = Created(id=8)",
    "a str": "class Created(str): pass\nvalue = Created(7)",
    "a decimal": "class Created(Decimal): pass\nvalue = Created(7)",
    "__json__": "class Created:\n def __json__(self): return 7\nvalue = Created()",
}


@pytest.mark.leaves_keys
def test_values_of_different_classes_are_two_jobs_whatever_the_classes_are_called(app, monkeypatch):
    def value_in(name, source):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        vars(module).update(globals() | {"__name__": name})
        exec(source, vars(module))
        return module.value

    def joins(source):
        return [note.delay(value_in(name, source)).joined for name in ("orders", "users", "orders")]

    found = {name: joins(source) for name, source in NAMESAKES.items()}

    assert found == {name: [False, False, True] for name in NAMESAKES}
    assert not any(note.delay(each).joined for each in (csv.Error("x"), binascii.Error("x")))
    assert not any(note.delay(each).joined for each in ((1,), Point(1)))
