import pytest
import torch

from lib_patch.runtime import torch_compat
from support import models


@pytest.mark.filterwarnings("error")  # the functions for an older torch warn
def test_a_version_that_is_a_plain_string(monkeypatch):
    """The WebUIs make it one on a development build. As a string, "2.11.0" sorts before "2.4"."""
    monkeypatch.setattr(torch, "__version__", str(torch.__version__).partition("+")[0])
    fresh = models.imported(torch_compat.__file__, "fresh")
    assert fresh.RELEASE == torch_compat.RELEASE >= (2, 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert (fresh.autocast_on(torch.device("cpu")), fresh.cpu_is_autocasting()) == (torch.bfloat16, True)
