"""The trials that a subprocess runs on a card before FastNorm trusts a kernel or a rewrite there."""
