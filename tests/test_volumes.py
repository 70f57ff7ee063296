import gzip
import itertools
import runpy
import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import torch
from helpers import pack
from pydicom import uid
from scipy.spatial.transform import Rotation

import declearn_torchdata as dt
from declearn_torchdata.errors import DataError, OptionError

# Found by path, since pydicom's own helpers download what they lack.
DICOM = Path(pydicom.__file__).parent / "data/test_files"
NIBABEL = Path(nibabel.__file__).parent
BODY = np.arange(5 * 4 * 3, dtype=np.int16).reshape(5, 4, 3)  # to the head, the back, the left
AXIAL = np.eye(3)[::-1]  # the way that each axis runs, in DICOM's (left, back, head)


def write_series(folder, voxels=BODY, axes=AXIAL, change=lambda image, depth: None):
    """Write slices whose names and numbers say nothing of their order."""
    folder.mkdir(parents=True, exist_ok=True)
    series, paths = uid.generate_uid(), []
    for depth, name in enumerate(np.random.default_rng(0).permutation(len(voxels))):
        image = pydicom.Dataset()
        image.SOPClassUID, image.SeriesInstanceUID = uid.CTImageStorage, series
        image.PatientName, image.InstanceNumber = "Secret^Name", int(name)
        image.ImagePositionPatient = (2.5 * depth * axes[0] - 7).round(2).tolist()
        image.ImageOrientationPatient = np.ravel([axes[2], axes[1]]).round(6).tolist()
        image.set_pixel_data(np.ascontiguousarray(voxels[depth]), "MONOCHROME2", 16)
        change(image, depth)
        paths.append(folder / f"{name}.dcm")
        image.save_as(paths[-1], enforce_file_format=True)
    return paths


def write_nifti(path, voxels=BODY, axes=AXIAL, kind=nibabel.Nifti1Image):
    affine = np.eye(4)
    affine[:3, :3] = (axes * [[2.5], [1], [1]] * [-1, -1, 1]).T
    nibabel.save(kind(voxels, affine), path)
    return path


def at_slice(wanted, **values):
    return lambda image, depth: image.update(values if wanted in (depth, "all") else {})


def is_body(volume):
    return volume.dtype == torch.float32 and np.array_equal(volume, BODY[None])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_every_way_to_store_a_body_gives_one_orientation(tmp_path, order):
    tilt = Rotation.from_euler("xyz", [12, -9, 15], degrees=True).as_matrix()
    for signs in itertools.product([1, -1], repeat=3):
        voxels = BODY.transpose(order)[tuple(slice(None, None, sign) for sign in signs)]
        axes = AXIAL[list(order)] * np.array(signs)[:, None] @ tilt
        write_series(folder := tmp_path / str(signs), voxels, axes)
        assert is_body(dt.decode_volume(folder))
        assert is_body(dt.decode_volume(write_nifti(tmp_path / "v.nii", voxels, axes)))


@pytest.mark.parametrize("about", "xyz")
def test_the_formats_agree_at_45_degrees(tmp_path, about):
    axes = AXIAL @ Rotation.from_euler(about, 45, degrees=True).as_matrix()
    scan = dt.decode_volume(write_series(tmp_path, axes=axes))
    assert torch.equal(scan, dt.decode_volume(write_nifti(tmp_path / "m.nii", BODY.T, axes[::-1])))


@pytest.mark.parametrize("kind", ["dir", "tgz", "zip"])
def test_listed_files(tmp_path, kind):
    paths = write_series(tmp_path / "in")
    paths += [write_nifti(tmp_path / "a.nii"), write_nifti(tmp_path / "b.nii.gz")]
    paths += [write_nifti(tmp_path / "c.nii.gz", kind=nibabel.Nifti2Image)]
    root = pack(tmp_path, kind, {path.name: path.read_bytes() for path in paths})
    slices = dt.list_files(root, "*.dcm")
    assert is_body(dt.decode_volume(slices)) and is_body(dt.decode_volume(list(slices)))
    assert dt.decode_volume(slices[0]).shape == (1, 1, 4, 3)
    assert [is_body(v) for v in dt.list_files(root, "*.nii*").map(dt.decode_volume)] == [True] * 3
    with pytest.raises(DataError, match="max_bytes"):
        dt.decode_volume(slices, max_bytes=2000)


def test_each_slice_has_its_own_slope_and_intercept(tmp_path):
    def rescale(image, depth):
        image.RescaleSlope, image.RescaleIntercept = depth + 0.5, -1024

    volume = dt.decode_volume(write_series(tmp_path, change=rescale))
    assert np.array_equal(volume[0], BODY * (np.arange(5) + 0.5)[:, None, None] - 1024)


def test_an_enhanced_file_is_ordered_and_rescaled_by_frame(tmp_path):
    def group(**sequences):
        holder = pydicom.Dataset()
        for name, values in sequences.items():
            (item := pydicom.Dataset()).update(values)
            setattr(holder, name, [item])
        return holder

    image, order = pydicom.Dataset(), [3, 0, 4, 1, 2]
    image.SOPClassUID = uid.EnhancedCTImageStorage
    image.set_pixel_data(np.stack([BODY[depth] + depth for depth in order]), "MONOCHROME2", 16)
    image.SharedFunctionalGroupsSequence = [
        group(PlaneOrientationSequence={"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]})
    ]
    image.PerFrameFunctionalGroupsSequence = [
        group(
            PlanePositionSequence={"ImagePositionPatient": [0, 0, depth]},
            PixelValueTransformationSequence={"RescaleSlope": 1, "RescaleIntercept": -depth},
        )
        for depth in order
    ]
    image.save_as(tmp_path / "e.dcm", enforce_file_format=True)
    assert is_body(dt.decode_volume(tmp_path / "e.dcm"))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"SeriesInstanceUID": "1.2.3"}, "SeriesInstanceUID"),
        ({"Rows": 3, "Columns": 4}, "size"),
        ({"PixelSpacing": [2, 2]}, "PixelSpacing"),
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "orientation"),
        ({"ImagePositionPatient": [-7, -7, -7]}, "one position"),
        ({"ImagePositionPatient": [20, -7, -2]}, "unevenly"),
        ({"ImagePositionPatient": None}, "no position"),
        ({"ImagePositionPatient": [1, 2]}, "damaged ImagePositionPatient"),
        ({"RescaleSlope": 0}, "damaged RescaleSlope"),
    ],
)
def test_what_is_not_one_series(tmp_path, values, message):
    paths = write_series(tmp_path, change=at_slice(2, **values))
    with pytest.raises(DataError, match=message):
        dt.decode_volume(paths)


@pytest.mark.parametrize("count", [4, 20])
def test_any_missing_inner_slice_is_an_error(tmp_path, count):
    paths = write_series(tmp_path, np.zeros((count, 2, 2), np.int16))
    for gone in {1, count // 2, count - 2}:
        with pytest.raises(DataError, match=f"missing.*{paths[gone - 1].name}"):
            dt.decode_volume(paths[:gone] + paths[gone + 1 :])


@pytest.mark.filterwarnings("ignore")
def test_a_last_slice_that_is_cut_short_never_vanishes(tmp_path):
    last = write_series(tmp_path, BODY[:2])[-1]
    content = last.read_bytes()
    for length in range(0, len(content), 7):
        last.write_bytes(content[:length])
        with pytest.raises(DataError):
            dt.decode_volume(tmp_path)


def test_other_files_beside_a_series(tmp_path):
    write_series(tmp_path)
    shutil.copy(DICOM / "dicomdirtests/DICOMDIR", tmp_path)
    shutil.copy(DICOM / "reportsi.dcm", tmp_path)
    (tmp_path / "LICENSE").write_text("free")
    with pytest.warns(UserWarning, match="2 file.*LICENSE.*reportsi"):
        assert is_body(dt.decode_volume(tmp_path))


@pytest.mark.filterwarnings("ignore")
def test_header_text_stays_out_of_a_repr(tmp_path):
    path = write_series(tmp_path, change=at_slice("all", RescaleSlope="123456"))[0]
    path.write_bytes(path.read_bytes().replace(b"123456", b"Secret"))
    with pytest.raises(DataError, match="Secret") as direct:
        dt.decode_volume(tmp_path)
    with pytest.raises(Exception, match="cannot be decoded") as in_step:
        dt.Pipe([tmp_path]).map(dt.decode_volume)[0]
    assert "Secret" not in repr(direct.value) + repr(in_step.value)


def test_window(tmp_path):
    expected = ((BODY[None] - 10) / 40).clip(0, 1)
    path = write_nifti(tmp_path / "v.nii", BODY.astype(np.float32).T, AXIAL[::-1])
    assert np.allclose(dt.decode_volume(path, window=(10, 50)), expected)
    volume = dt.decode_volume(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert is_body(volume)  # it is no view of the file
    paths = write_series(tmp_path, change=at_slice("all", PhotometricInterpretation="MONOCHROME1"))
    assert np.allclose(dt.decode_volume(paths, window=(10, 50)), 1 - expected)


@pytest.mark.parametrize("size", [(4, 6, 5), (30, 20, 25), (12, 12, 12), (1, 6, 6), (6, 6, 1)])
def test_a_resized_scan_and_mask_line_up(tmp_path, size):
    labels = np.zeros((12, 12, 12), np.int16)
    labels[3:, :6, 4:] = 7
    scan = dt.decode_volume(write_series(tmp_path, labels), size)
    mask = dt.decode_volume(write_nifti(tmp_path / "m.nii.gz", labels), size, mask=True)
    assert scan.shape == mask.shape == (1, *size) and mask.unique().tolist() == [0, 7]
    assert (mask[scan > 5] == 7).all() and (mask[scan < 0.5] == 0).all()
    assert abs(scan.mean() - labels.mean()) < 0.4


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("size", [(3, 3, 3), (3, 3, 1), (1, 3, 3), (3, 1, 3), (3, 1, 1)])
def test_shrinking_averages_along_each_axis(tmp_path, axis, size):
    line = torch.arange(12.0) ** 2
    voxels = np.moveaxis(np.broadcast_to(line, (12, 12, 12)), 2, axis)
    small = dt.decode_volume(write_nifti(tmp_path / "v.nii", voxels), size)[0]
    expected = torch.nn.functional.interpolate(
        line.expand(1, 1, 2, 12), (2, size[axis]), mode="bilinear", antialias=True
    )
    assert torch.allclose(small.movedim(axis, 2), expected[0, 0, 0])


def test_small_files_that_expand_are_refused(tmp_path):
    def deflate(image, depth):
        image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
        image.EncapsulatedDocument = bytes(10**6)

    for source in [
        write_nifti(tmp_path / "v.nii.gz", np.zeros((50, 50, 50), np.uint8)),
        write_series(tmp_path / "deflated", BODY[:1], change=deflate),
        write_series(tmp_path / "many", np.zeros((3, 128, 128), np.int16)),
    ]:
        assert dt.decode_volume(source).ndim == 4
        with pytest.raises(DataError, match="max_bytes"):
            dt.decode_volume(source, max_bytes=150_000)


def test_damaged_and_unusual_nifti(tmp_path):
    path = write_nifti(tmp_path / "v.nii.gz")
    content = path.read_bytes()
    for damaged in (content[:-20], content[:-8] + bytes(8), gzip.decompress(content)[:-2], b""):
        path.write_bytes(damaged)
        with pytest.raises(DataError, match="v.nii.gz"):
            dt.decode_volume(path)
    with pytest.raises(DataError, match="real numbers"):
        dt.decode_volume(write_nifti(path, BODY.astype(np.complex64)))
    with pytest.raises(DataError, match="Renumber"):
        dt.decode_volume(write_nifti(path, BODY.astype(np.int32) + 2**24), mask=True)
    colours = np.stack([BODY, BODY + 1, BODY + 2], -1).astype(np.uint8)
    write_nifti(path, colours.view([(band, "u1") for band in "RGB"])[..., 0])
    assert np.array_equal(dt.decode_volume(path), np.moveaxis(colours, -1, 0))
    nibabel.save(nibabel.Nifti1Image(BODY, None), path)
    with pytest.warns(UserWarning, match="oriented"):
        dt.decode_volume(path)


@pytest.mark.parametrize(
    "options",
    [{"size": (2, 2)}, {"window": (0, np.inf)}, {"window": 40}, {"window": (0, 1), "mask": True}],
)
def test_bad_options(options):
    with pytest.raises(OptionError):
        dt.decode_volume(DICOM / "CT_small.dcm", **options)


def test_a_missing_library_names_the_extra(monkeypatch):
    package = sys.modules["declearn_torchdata.formats.volumes"]
    monkeypatch.delattr(package, "nifti", raising=False)
    monkeypatch.delitem(sys.modules, f"{package.__name__}.nifti", raising=False)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(ImportError, match=r"nibabel.*\[volumes\]"):
        dt.decode_volume(DICOM / "CT_small.dcm")


@pytest.mark.parametrize(
    "name", ["anatomical.nii", "functional.nii", "example4d.nii.gz", "example_nifti2.nii.gz"]
)
def test_nibabels_samples(name):
    path = NIBABEL / "tests/data" / name
    ras = nibabel.as_closest_canonical(nibabel.load(path)).get_fdata()
    volume = dt.decode_volume(path)
    assert np.allclose(volume, ras[::-1, ::-1].T.reshape(volume.shape), rtol=1e-5)


def test_pydicoms_samples():
    def hounsfield(image):
        return pydicom.pixels.apply_modality_lut(image.pixel_array, image)

    folder = DICOM / "dicomdirtests/98892001/CT5N"
    images = sorted(map(pydicom.dcmread, folder.iterdir()), key=lambda i: i.ImagePositionPatient[2])
    assert np.array_equal(dt.decode_volume(folder)[0], list(map(hounsfield, images)))
    plain = dt.decode_volume(DICOM / "MR_small.dcm")
    for form in ("RLE", "bigendian", "implicit", "jp2klossless"):
        assert torch.equal(dt.decode_volume(DICOM / f"MR_small_{form}.dcm"), plain)
    dose = pydicom.dcmread(DICOM / "rtdose.dcm")
    assert np.allclose(dt.decode_volume(dose.filename), dose.pixel_array * dose.DoseGridScaling)
    loop = pydicom.dcmread(DICOM / "SC_rgb_rle_2frame.dcm")
    assert np.array_equal(dt.decode_volume(loop.filename).movedim(0, -1), loop.pixel_array)
    for path, message in [
        (DICOM / "dicomdirtests/77654033/CT2", "missing"),
        (DICOM / "dicomdirtests/98892003/MR2", "not one series"),
        (DICOM / "MR_truncated.dcm", "cannot be decoded"),
        (DICOM / "liver_1frame.dcm", "segmentation"),
        (DICOM / "rtplan.dcm", "no DICOM image"),
        (NIBABEL / "tests/data/0.dcm", "mosaic"),
    ]:
        with pytest.raises(DataError, match=message):
            dt.decode_volume(path)


def test_the_example_learns_with_one_person_per_patient():
    names = runpy.run_path(str(Path(__file__).parents[1] / "examples/dicom_series.py"))
    spent = names["trainer"].spent()
    assert names["accuracy"] > 0.85 and spent[0] <= 8 and spent.unit == "person"
    assert 2 * names["data"].get_data_specs().n_samples == len(names["train"])


@pytest.mark.parametrize("name", ["IM0005", "1.2.840.5"])
def test_an_empty_slice_with_no_suffix(tmp_path, name):
    write_series(tmp_path)
    (tmp_path / name).touch()
    with pytest.raises(DataError, match=f"{name}. is empty"):
        dt.decode_volume(tmp_path)


def picture(path, pixels, colours="MONOCHROME2", **values):
    image = pydicom.Dataset()
    image.SOPClassUID = uid.SecondaryCaptureImageStorage
    image.set_pixel_data(pixels, colours, 8 * pixels.itemsize)
    image.update(values)
    image.save_as(path, enforce_file_format=True)
    return path


def modality_table(first, entries):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries), first, 16])
    table.add_new("LUTData", "OW", np.array(entries, "<u2").tobytes())
    return {"ModalityLUTSequence": [table]}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"DoseGridScaling": 0.5}, [-1, 0, 16383.5]),
        ({"DoseGridScaling": 0.5, "RescaleSlope": 1, "RescaleIntercept": 0}, [-1, 0, 16383.5]),
        ({"DoseGridScaling": 0.5, "RescaleSlope": 0.5}, [-1, 0, 16383.5]),
        ({"DoseGridScaling": 0.5, "RescaleSlope": 2}, None),
        (modality_table(-2, [5, 6, 7, 8]), [5, 7, 8]),
        (modality_table(2**16 - 2, [5, 6, 7, 8]) | {"RescaleSlope": 1}, [5, 7, 8]),
        (modality_table(0, [5, 6]) | {"RescaleIntercept": -1024}, None),
        (modality_table(0, [5, 6]) | {"DoseGridScaling": 0.5}, None),
    ],
)
def test_scalings_alone_and_together(tmp_path, values, expected):
    path = picture(tmp_path / "p.dcm", np.array([[-2, 0, 32767]], np.int16), **values)
    if expected:
        assert dt.decode_volume(path).flatten().tolist() == expected
    else:
        with pytest.raises(DataError, match="several ways"):
            dt.decode_volume(path)


def test_a_mapping_to_other_units_is_not_silently_left_out(tmp_path):
    (mapping := pydicom.Dataset()).update({"RealWorldValueSlope": 2, "RealWorldValueIntercept": 0})
    values = {"RealWorldValueMappingSequence": [mapping]}
    path = picture(tmp_path / "p.dcm", BODY[0], RescaleSlope=2, **values)
    assert np.array_equal(dt.decode_volume(path)[0, 0], 2 * BODY[0])
    with pytest.warns(UserWarning, match="RealWorldValueMapping"):
        dt.decode_volume(picture(path, BODY[0], **values))


@pytest.mark.parametrize(("dtype", "factor"), [("<u2", 257), ("<u2", 256), ("<u2", 1), ("u1", 1)])
def test_a_palette_gives_the_colours_of_rgb(tmp_path, dtype, factor):
    colours = np.random.default_rng(0).integers(256, size=(256, 3))
    stored = np.array([[0, 64], [128, 255]], np.uint8)
    path = picture(tmp_path / "p.dcm", stored, "PALETTE COLOR", RescaleSlope=2)
    image = pydicom.dcmread(path)
    for name, entries in zip(
        ("Red", "Green", "Blue"), (colours * factor).astype(dtype).T, strict=True
    ):
        descriptor = [256, 0, 8 * entries.itemsize]
        image.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", descriptor)
        image.add_new(f"{name}PaletteColorLookupTableData", "OW", entries.tobytes())
    image.save_as(path)
    assert np.array_equal(dt.decode_volume(path)[:, 0].movedim(0, -1), colours[stored])


@pytest.mark.parametrize("colours", ["MONOCHROME1", "MONOCHROME2"])
def test_an_inverse_presentation_inverts_once(tmp_path, colours):
    path = picture(tmp_path / "p.dcm", np.uint8([[0, 4]]), colours, PresentationLUTShape="INVERSE")
    assert dt.decode_volume(path, window=(0, 4)).flatten().tolist() == [1, 0]


@pytest.mark.parametrize(("stored", "count"), [("i2", 3), ("i2", 14), ("u1", 3), ("u1", 118)])
def test_labels_that_were_saved_with_a_scans_header(tmp_path, stored, count):
    def mask(labels):
        image = nibabel.Nifti1Image(labels.reshape(1, 1, -1), np.eye(4), dtype=stored)
        nibabel.save(image, tmp_path / "m.nii")
        return dt.decode_volume(tmp_path / "m.nii", mask=True).flatten().tolist()

    assert mask(np.arange(count, dtype=float)) == list(range(count))
    for unclear in ([0, 0.5, 1], [0, 1, 70001]):
        with pytest.raises(DataError, match="fractions"):
            mask(np.array(unclear, float))
