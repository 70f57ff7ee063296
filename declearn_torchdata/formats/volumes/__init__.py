"""Medical volumes: DICOM and NIfTI, read into one orientation."""
