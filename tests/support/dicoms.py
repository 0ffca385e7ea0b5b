"""Generated DICOM files."""

import numpy as np

RAMP = np.linspace(0, 4095, 64 * 48).astype(np.uint16).reshape(64, 48)


def write(path, values=RAMP, kind="MONOCHROME2", encode=None, syntax=None, **tags):
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, kind, 12)
    dataset.update(tags)
    if encode:
        dataset.PixelData = pydicom.encaps.encapsulate([bytes(encode(values))])
        dataset["PixelData"].VR, dataset.file_meta.TransferSyntaxUID = "OB", syntax
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path
