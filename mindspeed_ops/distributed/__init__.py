"""One long sequence over the ranks of a process group."""
