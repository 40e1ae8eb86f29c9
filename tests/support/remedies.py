"""Do what the panel's remedies say."""

import re


def follow(remedy, flags):
    """The flags that the remedy leaves."""
    line = " ".join(flags)
    if found := re.search("replace (.+) with (.+) in COMMANDLINE_ARGS", remedy):
        return line.replace(*found.groups()).split()
    if found := re.search("take (.+) out of COMMANDLINE_ARGS", remedy):
        return line.replace(found[1], "").split()
    return [*flags, *re.search("[Aa]dd (.+) to COMMANDLINE_ARGS", remedy)[1].split()]
