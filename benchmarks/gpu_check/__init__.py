"""Everything that only a GPU can show, on random weights of real shapes.

With TRITON_INTERPRET=1 the same steps run on tiny shapes with no GPU. That tests them, and their times mean nothing.
"""
