"""Recognise other people's code, so that a fast path stands in only for code that has been read.

`digests` hashes a function's source. `table` lists the hashes that each host's family has entered. `functions` looks a
running function up there, and `torchs` checks that torch's own functions have not been replaced.
"""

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
from .table import TABLE, Chain, Family, family_of, kind_of, of
from .torchs import has_torchs_forward, has_torchs_small_layers, is_torchs
