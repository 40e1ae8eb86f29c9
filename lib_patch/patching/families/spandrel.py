"""What FastNorm knows of spandrel, the library from which the hosts load their upscalers."""

from .. import known


class Spandrel(known.Family):
    hosts, packages = "spandrel@0.1-0.4", ("spandrel",)
    models = r"spandrel\..*:(RRDBNet|SRVGGNetCompact)"  # many others call `.view` on their activations
    upscalers = r"spandrel\w*\..*"
