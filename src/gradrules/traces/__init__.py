"""The traces that differentiate, batch, find sparsity and debug. They know no mathematics."""
