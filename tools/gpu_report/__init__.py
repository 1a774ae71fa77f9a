"""The runner inside the GPU bundle: runs its tests and its benchmark, and writes a report.

It must work on Python 3.10, with nothing but PyTorch and the packages in the bundle.
"""
