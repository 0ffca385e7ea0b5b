"""Preprocessing and augmentation on the device, with fixed shapes. The host has already drawn every random number.

An image goes through resample.py (crop, resize and flip), augment.py and normalize.py. augment.py calls affine.py
for the geometric augmentations, and photometric.py for those of colour and detail. previews.py shows the result.
"""
