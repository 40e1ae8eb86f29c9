"""Open the models that earlier releases pickled. `patching.pickles` imports this package when it meets one.

Every release kept a dict where a module now has a `PatchState`, some name rules that are gone, and the first names
whole modules that are gone. A layer is brought up to date as it is loaded or, if it has only hooks, at its first call.
"""

from . import retired_rules
from .first_release import Loader
from .old_patches import upgrade
from .states import convert_all, revive

__all__ = ["Loader", "convert_all", "retired_rules", "revive", "upgrade"]
