"""Compare a WebUI's pictures with replay on and off, bit for bit."""

from .webui import KIND

WHOLE = "the whole step"
STEPS = 6
"""Enough for a step that is replayed in blocks."""


def replayed(host, *requests):
    """Make these pictures without replay and then with it. Return how much of each one's last step was replayed."""
    requests, said = [{"steps": STEPS} | request for request in requests], []
    with host.options(fastnorm_replay="off"):
        for request in (
            requests if KIND == "a1111" else ()
        ):  # with FP8, the first picture with a LoRA differs from later
            host.generate(**request | {"steps": 2})
        expected = [host.generate(**request) for request in requests]
    with host.options(fastnorm_replay="on"):
        for request, picture in zip(requests, expected, strict=True):
            assert picture.std() > 10, "a flat picture proves nothing"
            assert (host.generate(**request) == picture).all(), request
            said.append(host.status()["replay"])
    assert [line for line in host.lines_of_ours() if "replay" in line] == []
    print(said)
    return said
