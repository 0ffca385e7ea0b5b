"""Image files, from their bytes to pixels and back.

`survey` chooses a source's `Packing` from its headers. `codecs` then packs pictures, and `stacks` and `bands` pack
frames and channels that are data. `tiff`, `dicom` and `slides` read those formats.
"""
