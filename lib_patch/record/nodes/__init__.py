"""The kinds of node in a graph. Each knows its shape, what it reads, and how to compute some of its rows."""
