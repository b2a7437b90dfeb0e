"""What a tracked array does as an `ndarray`: methods, protocols, views, writes and pandas."""
