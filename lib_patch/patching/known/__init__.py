"""Recognise other people's code. A fast path stands in only for code that is listed in `table.py`."""

from .digests import CHOSEN, UNKNOWN, formula, globals_of, origin, unknown, vouch
from .models import ATTENTION, FORK_OPERATIONS, LIBRARIES, UNET, UTIL, VAE, is_from_a_library, suits_either_layout
from .table import of
from .torchs import has_torchs_forward, has_torchs_small_layers, is_torchs, uses_torchs
