"""Pictures, tensors and labels, as people save them."""

import numpy as np
import pytest
from PIL import Image

import ulna
from tests.support.commands import NAMES, SEVEN
from tests.support.onnx_models import single
from tests.support.tflite_models import Op, build, fed, like
from ulna.tools import InputOptions, read_inputs
from ulna.tools.outputs.labels import read_labels


def passing(*shape, dtype=np.float32, scale=None, zero=0):
    x = fed(np.zeros(shape, dtype), scale, zero)
    return ulna.load(build(Op("RESHAPE", [x, list(shape)], [like(x)])), backends=["CpuRef"])


def read(model, path, **options):
    (array,) = read_inputs(model, path, InputOptions(**options)).arrays
    return array


def rotated_with_exif(grey, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def ink_on_nothing(grey, path):
    Image.merge("LA", [Image.new("L", grey.size), grey.point(lambda p: 255 - p)]).convert("RGBA").save(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("exif.png", rotated_with_exif),
        ("exif.tif", rotated_with_exif),
        ("alpha.png", ink_on_nothing),
        ("palette.gif", lambda grey, path: grey.convert("P").save(path)),
        ("deep.png", lambda grey, path: Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(path)),
        ("float.tif", lambda grey, path: Image.fromarray(np.asarray(grey) / np.float32(255)).save(path)),
        ("cmyk.tif", lambda grey, path: grey.convert("CMYK").save(path)),
        ("no suffix", lambda grey, path: grey.convert("RGB").save(path, "PNG")),
    ],
)
def test_a_picture_reads_the_same_however_it_was_saved(tmp_path, name, save):
    grey = Image.open(SEVEN).convert("L").resize((12, 8))
    save(grey, tmp_path / name)
    got = read(passing(1, 8, 12, 3, dtype=np.uint8), tmp_path / name)
    np.testing.assert_array_equal(got[0], np.asarray(grey.convert("RGB")))


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ({"dtype": np.uint8, "scale": 1 / 128, "zero": 128}, {}, [255, 51, 0]),
        ({"dtype": np.int8, "scale": 1 / 255, "zero": -128}, {}, [127, -77, -128]),
        ({"dtype": np.int8, "scale": 1.0}, {"mean": [100], "std": [2]}, [78, -24, -50]),
        ({}, {}, [1, -0.6, -1]),
        ({}, {"std": [255], "bgr": True}, [0, 0.2, 1]),
        ({}, {"mean": [255, 1, 2]}, [0, 50, -2]),
    ],
)
def test_normalisation(tmp_path, model, options, expected):
    Image.new("RGB", (5, 7), (255, 51, 0)).save(tmp_path / "x.png")
    np.testing.assert_allclose(
        read(passing(1, 2, 2, 3, **model), tmp_path / "x.png", **options)[0, 0, 0], expected, 1e-6
    )


def test_channels_first_and_cropping(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 8, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "x.png")
    got = read(passing(1, 3, 4, 4), tmp_path / "x.png", std=[1], crop=True)
    np.testing.assert_array_equal(got[0], pixels[:, 2:6].transpose(2, 0, 1))


def test_the_metadata_gives_the_normalisation(digits):
    assert "(pixel - 127.5) / 127.5: from the model's metadata" in read_inputs(digits, SEVEN).notes["image"]


@pytest.mark.parametrize("options", [{"mean": [0.485], "std": [0.229]}, {"std": [0]}, {"mean": [1, 2]}])
def test_an_impossible_normalisation_is_refused(digits, options):
    with pytest.raises(ulna.OptionError, match="mean and std"):
        read(digits, SEVEN, **options)


@pytest.mark.parametrize(
    "text",
    ["1 -2 3.5 4", "\ufeff1,-2\r\n\r\n3.5,4,\r\n", "1:-2;3.5\t4e0", "[[1, −2],\r[3.5, 4]]", '# x\n"1","-2"\n+3.5 4.'],
)
def test_text_takes_any_separator(tmp_path, text):
    (tmp_path / "x.txt").write_bytes(text.encode())
    assert read(passing(2, 2), tmp_path / "x.txt").tolist() == [[1, -2], [3.5, 4]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1 2\n3 four", "line 2: 'four' is not a number"),
        (b"1,2,#N/A,4", "'#n/a' is not a number"),
        (b"1 2 3", "holds 3 numbers.*takes 4"),
        (b"0,5;1,5;2,5;3,5", "write decimals with a point"),
        (b"1 2 3 200", "holds 200.*--values real"),
        (b"1.0 2.0 3.0 4.0", "real or stored"),
        ("1 2 3 4".encode("utf-16"), "UTF-8"),
    ],
)
def test_doubtful_text_is_refused(tmp_path, content, message):
    (tmp_path / "x.txt").write_bytes(content)
    with pytest.raises(ulna.InputError, match=message):
        read(passing(2, 2, dtype=np.int8, scale=0.5), tmp_path / "x.txt")


def test_floats_are_real_and_integers_are_stored(here):
    model = passing(1, 2, dtype=np.int8, scale=0.5, zero=1)
    np.save("real.npy", [1.0, 2.0])
    np.save("stored.npy", [[1, 2]])
    assert read(model, "real.npy").tolist() == read(model, "stored.npy", values="real").tolist() == [[3, 5]]
    assert read(model, "stored.npy").tolist() == read(model, "real.npy", values="stored").tolist() == [[1, 2]]


def test_large_integers_survive_text(here):
    (here / "x.txt").write_text("9007199254740993")
    assert read(passing(1, dtype=np.int64), "x.txt").item() == 2**53 + 1


def test_one_npz_holds_several_inputs(here):
    a, b = np.float32([1, 2]), np.float32([3, 4])
    model = ulna.load(single("Sub", a, b).data, backends=["CpuRef"])
    np.savez("named.npz", x1=b, x0=a, other=a)
    np.savez("ordered.npz", a, b)
    np.savez("short.npz", x0=a)
    for name in ("named.npz", "ordered.npz"):
        np.testing.assert_array_equal(read_inputs(model, name).arrays, [a, b])
    with pytest.raises(ulna.InputError, match="'x1' is missing"):
        read_inputs(model, "short.npz")


def test_damaged_files_are_named(here, digits):
    np.save("objects.npy", np.array([{}]))
    np.savez("whole.npz", np.zeros(1000))
    (here / "cut.npz").write_bytes((here / "whole.npz").read_bytes()[:300])
    (here / "cut.png").write_bytes(SEVEN.read_bytes()[:300])
    (here / "empty.jpg").touch()
    for name in ("objects.npy", "cut.npz", "cut.png", "empty.jpg", "absent.npy"):
        with pytest.raises(ulna.InputError, match=name):
            read(digits, name)


@pytest.mark.parametrize(
    "text",
    [
        "crème brûlée\ncat, moggy\n1 euro",
        "\ufeff\r\ncrème brûlée \r\n\r\ncat, moggy\r\n1 euro\r\n\r\n",
        "0 crème brûlée\n1  cat, moggy\n2\t1 euro\n",
        'id,name\n2,1 euro\n0,crème brûlée\n1,"cat, moggy"\n',
        "Desserts\n\nname;checked;id\n1 euro;yes;2.0\ncrème brûlée;no;0.0\ncat, moggy;;1.0",
        "{0: 'crème brûlée',\n 1: 'cat, moggy',\n 2: '1 euro'}",
        'crème brûlée,,\n"cat, moggy",,\n,,\n1 euro,,\n',
    ],
)
def test_label_files(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.txt", 3) == ["crème brûlée", "cat, moggy", "1 euro"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "0\n5\n9\n", ["0", "5", "9"]),
        ("a.txt", "0 degrees\n90 degrees\n180 degrees", ["0 degrees", "90 degrees", "180 degrees"]),
        ("a.txt", "a\n\nc\n", ["a", "1", "c"]),
        ("a.csv", "id,name\n0,a\n1,\n2,c", ["a", "1", "c"]),
        ("a.csv", 'name,size\n"a\nb",1\n,2\nc,3', ["a b", "1", "c"]),
        ("a.json", '["a", null, " "]', ["a", "1", "2"]),
        ("config.json", '{"size": 3, "id2label": {"1": "b", "0": "a", "2": "c"}}', ["a", "b", "c"]),
        ("a.json", '{"1": "b", "0": "a", "2": "c"}', ["a", "b", "c"]),
    ],
)
def test_labels_keep_their_places(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert read_labels(tmp_path / name, 3) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,name,size\n0,,7\n1,,8\n2,,9", "every name .* is blank"),
        ("a.csv", "id,species,size\n0,a,7\n1,b,8\n2,c,9", "headed 'name'"),
        ("a.json", '["a", "b", "c",]', "not valid JSON.*line 1"),
        ("a.json", '[{"name": "a"}, {"name": "b"}, {"name": "c"}]', "list of names"),
        ("a.json", '"abc"', "list of names"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ulna.InputError, match=message):
        read_labels(tmp_path / name, 3)


def test_the_count_of_labels_must_fit_but_for_imagenets_background(tmp_path):
    path = tmp_path / "labels.txt"
    path.write_text("\n".join(["Labels", *NAMES]))
    with pytest.raises(ulna.InputError, match=r"11 labels.*10 classes"):
        read_labels(path, 10)
    path.write_text("\n".join(NAMES * 100))
    assert read_labels(path, 1001)[:2] == ["background", "zero"]
    path.write_text("\n".join(["background", *NAMES * 100]))
    assert read_labels(path, 1000)[0] == "zero"
