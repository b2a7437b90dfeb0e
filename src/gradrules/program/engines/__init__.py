"""The two ways to replay a program: as generated Python, and as C."""
