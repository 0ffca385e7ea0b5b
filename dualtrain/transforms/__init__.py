"""Preprocessing and augmentation on the device, with fixed shapes. The host has already drawn every random number.

Start at preprocessor.py, which takes an image through resample.py (crop, resize and flip) and augment.py. That calls
affine.py and photometric.py. geometry.py moves a target as its image was moved, and previews.py shows the result.
"""
