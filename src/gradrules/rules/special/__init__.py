"""The rules of the ufuncs in `scipy.special`."""
