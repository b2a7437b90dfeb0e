"""`scipy.spatial`: distances, neighbours and rotations."""
