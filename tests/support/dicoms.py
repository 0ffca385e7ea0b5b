"""Generated DICOM files."""

import numpy as np

from tests.support.tables import write_table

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


def write_series(table, folder, scans):
    """CT series of three slices, whose names run against their order. In every other, the last slice bleeds."""
    rows = []
    for scan, depth in np.ndindex(scans, 3):
        bleeds, name = int(scan % 2 and depth == 2), folder / f"{scan}-{9 - depth}.dcm"
        pixels = np.random.default_rng([len(folder.name), scan, depth]).integers(1045, 1060, (16, 16), dtype=np.uint16)
        tags = {"SeriesInstanceUID": f"1.{scan}", "StudyInstanceUID": f"2.{scan}", "InstanceNumber": depth}
        write(name, pixels + np.uint16(40 * bleeds), RescaleSlope=1, RescaleIntercept=-1024, **tags)
        rows.append({"image": str(name), "patient_id": scan, "bleed": bleeds})
    return write_table(table, rows[::-1])
