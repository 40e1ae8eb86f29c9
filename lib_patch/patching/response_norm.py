"""nn.LocalResponseNorm on our operation."""

from torch import Tensor, nn

from .. import ops
from ..ops import backends
from . import classes


class FastLocalResponseNorm(classes.Mixin):
    @classes.override
    def forward(self, x: Tensor) -> Tensor:
        known = classes.has_own_method(nn.LocalResponseNorm, "forward")
        if not known or backends.is_recorded(x) or not 3 <= x.dim() <= 5:
            return super().forward(x)
        return ops.local_response_norm(x, self.size, self.alpha, self.beta, self.k)
