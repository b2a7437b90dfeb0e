"""`scipy.integrate`. Values are the user's own solve's, and derivatives the exact solution's."""
