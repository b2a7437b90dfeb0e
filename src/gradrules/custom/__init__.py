"""Running users' rules, which are checked, may reuse their buffers, and may not be traceable."""
