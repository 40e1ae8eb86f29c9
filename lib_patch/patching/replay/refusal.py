class Refusal(Exception):
    """Why a call cannot be replayed, as words that can follow "because". The call then runs as usual."""
