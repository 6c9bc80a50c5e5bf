"""The engine: values, ops, the backward sweep and the function transforms."""
