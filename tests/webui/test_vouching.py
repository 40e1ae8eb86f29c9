"""A1111 wraps three of ldm's forwards in a `CondFunc`, which hides their formulas from the rules."""

import sys
from types import SimpleNamespace

import pytest

from support import models


class CondFunc:
    def __init__(self, original, substitute, condition):
        self.__orig_func, self.__sub_func, self.__cond_func = original, substitute, condition

    def __call__(self, *args, **kwargs):
        return (
            self.__sub_func(self.__orig_func, *args, **kwargs)
            if self.__cond_func()
            else self.__orig_func(*args, **kwargs)
        )

    def as_a_function(self):
        return lambda *args, **kwargs: self(*args, **kwargs)


def the_same(original, *args, **kwargs):
    return original(*args, **kwargs)


def twice(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


@pytest.mark.parametrize(
    ("substitute", "condition", "why_not"),
    [
        (twice, "idle", None),
        (the_same, "always", None),
        (the_same, "upcasting", None),
        (twice, "upcasting", "they run under --upcast-sampling"),
        (twice, "always", f"FastNorm does not know <lambda> in {__name__}"),
    ],
)
@pytest.mark.usefixtures("no_grad")
def test_only_an_idle_or_a_known_wrapper_is_seen_through(host, monkeypatch, caplog, substitute, condition, why_not):
    host.flags.upcast_sampling = condition == "upcasting"
    hijack = SimpleNamespace(unet_needs_upcast=lambda: host.flags.upcast_sampling)
    monkeypatch.setitem(sys.modules, "modules.sd_hijack_unet", hijack)
    models.know(monkeypatch, "same as it wraps", the_same, "A1111")
    cls = models.library("ldm", "attention").GEGLU
    wrapper = CondFunc(cls.forward, substitute, (lambda: True) if condition == "always" else hijack.unet_needs_upcast)
    monkeypatch.setattr(cls, "forward", wrapper.as_a_function())
    host.load_scripts()
    host.load_model()
    (row,) = (row for row in host.status()["rules"] if row["rule"] == "GEGLU")
    assert (row["taken"], row["why_not"]) == ((0, [why_not]) if why_not else (7, []))
    assert len(caplog.messages) == ("does not know" in (why_not or ""))
    models.assert_as_stock(host.unet, models.unet()[1])
