"""Recognise other people's code. A fast path stands in only for code that a family has entered in the table."""

from .functions import (
    CHOSEN,
    UNKNOWN,
    digest,
    globals_of,
    is_own,
    named,
    origin,
    unknown,
    unknown_code,
    verified_digest,
    vouch,
    was_examined,
)
from .table import TABLE, Family, family_of, kind_of, of
from .torchs import has_torchs_forward, has_torchs_small_layers, is_torchs
