"""Loops and branches as programs of their own, each of which is one step of a straight program."""
