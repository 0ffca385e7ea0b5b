"""Regions of interest and patches, cut from the original image before any resize."""
