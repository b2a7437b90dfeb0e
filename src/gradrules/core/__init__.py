"""Traces and boxes, operations, containers and tangents. Nothing here knows a derivative."""
