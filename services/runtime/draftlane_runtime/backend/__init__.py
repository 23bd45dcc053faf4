"""Devices and their kernels. Only select.py names a kind of device."""
