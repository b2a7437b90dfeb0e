"""Making a region of a loop or a branch, by interpreting its source on stand-ins.

Only what is known to be safe is interpreted, and nothing real changes until the region has run. So
a capture can be given up at any point, and the code then runs as it is.
"""
