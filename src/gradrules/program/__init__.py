"""Tracing a function into a program, and replaying it. Nothing here knows of derivatives."""
