"""`scipy.sparse` and its linear algebra."""
