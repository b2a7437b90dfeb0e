"""Library-style rules made from an equation, an adjoint, or nothing but calls."""
