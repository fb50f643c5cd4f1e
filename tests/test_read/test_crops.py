import pickle
import tracemalloc
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from support.numbered_datasets import write_rows
from support.sample_images import psnr
from test_interop.test_foreign import png

import imgparquet as ip
from imgparquet.errors import ColumnError, DamagedDatasetError, OptionError, SchemaError

IDENTITY = np.eye(2, 3)
CROPS = [
    ip.RandomResizedCrop((24, 32), flip=0.5),
    ip.RandomCrop(48, padding=5, flip=0.5),
    ip.CenterCrop((30, 20), fraction=0.875),
]


def scene(height, width, seed=0):
    """A smooth colour picture, in which a shift by one pixel shows."""
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 12 + 2, width // 12 + 2, 3), np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.BICUBIC).filter(ImageFilter.SMOOTH)


def box_of(affine, size):
    """Return the source's left, top, right and bottom, and whether the crop is flipped."""
    (left, right), (top, bottom) = (
        ([0, side] - affine[axis, 2]) / affine[axis, axis] for axis, side in enumerate(size[::-1])
    )
    return np.round([min(left, right), top, max(left, right), bottom], 3), left > right


def pillow_crop(pixels, affine, size):
    box, is_flipped = box_of(affine, size)
    image = Image.fromarray(pixels)
    if (box[2:] - box[:2] == size[::-1]).all() and not (box % 1).any():
        cropped = np.asarray(image.crop(box.astype(int).tolist()))
    else:
        cropped = np.asarray(image.resize(size[::-1], Image.BILINEAR, tuple(box)))
    return cropped[:, ::-1] if is_flipped else cropped


def qualities(ds, crop, epochs=1):
    """Return each crop's PSNR against Pillow's crop of what a reader gives without one."""
    found = []
    for whole, row in zip(ds.reader(epochs=epochs), ds.reader(crop=crop, epochs=epochs), strict=True):
        own = row["affine"] @ np.linalg.inv(np.vstack([whole["affine"], (0, 0, 1)]))
        found.append(psnr(row["image"], pillow_crop(whole["image"], own, crop.size)))
    return found


def build(folder, **options):
    source = ip.from_images(folder, geometry=True, shuffle=False, **options)
    return ip.write_dataset(source, folder.with_name("ds"), scheduler="sync")


def blank(url, rows, size):
    source = ip.from_arrays(
        id=np.arange(rows), image=np.zeros((rows, *size), np.uint8), affine=np.tile(IDENTITY, (rows, 1, 1))
    )
    return ip.write_dataset(source, url, num_files=3, scheduler="sync")


def boxes_by_row(batches):
    return {
        (int(row), *affine.flat)
        for batch in batches
        for row, affine in zip(batch["id"], batch["affine"], strict=True)
    }


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    for number, size in enumerate([(75, 100), (120, 61), (40, 33), (97, 97)]):
        scene(*size, number).save(tmp_path / f"in/{number}.jpg", quality=95)
    scene(64, 80).save(tmp_path / "in/lossless.png")
    return tmp_path / "in"


@pytest.mark.parametrize("crop", CROPS, ids=lambda crop: type(crop).__name__)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 56},
        {"size": 56, "fit": "cover", "store": "jpeg"},
        {"size": 56, "fit": "inside", "store": "png"},
        {"store": "original"},
        {"store": "original", "size": 56, "fit": "pad"},
        {"store": "original", "color": "gray"},
        {"store": "jpeg", "color": "gray"},
        {"store": "original", "color": "rgba"},
    ],
    ids=str,
)
def test_a_crop_is_pillows_crop_of_the_image_that_a_reader_gives(folder, options, crop):
    ds = build(folder, **options)
    assert min(qualities(ds, crop, epochs=3)) > 40
    (batch,) = ds.reader(batch_size=5, crop=crop)
    assert batch["image"].shape == (5, *crop.size, *ds[0]["image"].shape[2:])
    assert batch["image"].flags.carray
    assert np.array_equal(batch["image"], [row["image"] for row in ds.reader(crop=crop)])
    assert list(batch) == list(ds.schema.fields)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_jpegs_are_cropped_upright(tmp_path, orientation):
    (tmp_path / "in").mkdir()
    exif = Image.Exif()
    exif[0x0112] = orientation
    scene(150, 90).save(tmp_path / "in/a.jpg", quality=95, exif=exif)
    ds = build(tmp_path / "in", store="original")
    assert min(quality for crop in CROPS for quality in qualities(ds, crop, epochs=6)) > 40


def test_every_kind_of_jpeg_is_cropped_alike_at_any_reduction(tmp_path):
    (tmp_path / "in").mkdir()
    image = scene(70, 90).resize((901, 703), Image.BICUBIC)
    kinds = [{"subsampling": n} for n in range(3)] + [{"progressive": True}, {"restart_marker_rows": 1}]
    for number, kind in enumerate(kinds):
        image.save(tmp_path / f"in/{number}.jpg", quality=95, **kind)
    for mode in ("L", "CMYK"):
        image.convert(mode).save(tmp_path / f"in/{mode}.jpg", quality=95)
    whole = (tmp_path / "in/0.jpg").read_bytes()
    (tmp_path / "in/no-end.jpg").write_bytes(whole[:-2])
    (tmp_path / "in/trailer.jpg").write_bytes(whole + b"a video")
    ds = build(tmp_path / "in", store="original")
    assert len(ds) == 9
    for size in (30, 100, 500):
        assert min(qualities(ds, ip.RandomResizedCrop(size, flip=0.5), epochs=2)) > 40
    assert min(qualities(ds, ip.RandomCrop(100), epochs=4)) > 100  # no pixel differs


def test_real_photos_match_pillow(shared_data, tmp_path):
    source = ip.from_images(shared_data / "photos", store="original", geometry=True)
    ds = ip.write_dataset(source, tmp_path / "ds", scheduler="sync")
    assert np.percentile(qualities(ds, ip.RandomResizedCrop(224, flip=0.5)), 5) > 40


def test_a_damaged_jpeg_is_named(tmp_path):
    field = ip.UnischemaField("image", np.uint8, (64, 64, 3), ip.CompressedImageCodec("jpeg"))
    ds = write_rows(tmp_path / "ds", [{"image": np.asarray(scene(64, 64))}], ip.Unischema("s", [field]))
    (path,) = (tmp_path / "ds").glob("*.parquet")
    data = bytearray(path.read_bytes())
    scan = data.index(b"\xff\xda") + 40
    data[scan : scan + 2] = b"\xff\xd9"
    path.write_bytes(data)
    with pytest.raises(DamagedDatasetError, match="row 0"):
        next(ds.reader(crop=ip.RandomResizedCrop(8, scale=(0.1, 0.2))))


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f2", "f4", "f8", "?"])
@pytest.mark.parametrize("shape", [(20, 30), (20, 30, 1), (20, 30, 7), (3, 20, 30)])
def test_arrays_keep_their_type_and_the_place_of_their_channels(tmp_path, dtype, shape):
    is_planar = shape[0] == 3
    image = np.zeros(shape, dtype)
    (image[:, :, 15:] if is_planar else image[:, 15:])[...] = 1
    ds = write_rows(tmp_path / "ds", [{"scan": image}])
    crop = ip.RandomResizedCrop((5, 6), scale=(1, 1), ratio=(1.5, 1.5), flip=1, column="scan")
    cropped = next(ds.reader(batch_size=1, crop=crop))["scan"][0]
    assert (cropped.dtype, cropped.shape) == (image.dtype, (3, 5, 6) if is_planar else (5, 6, *shape[2:]))
    columns = np.moveaxis(cropped, 2 if is_planar else 1, 0)
    assert np.allclose(columns[:2], 1) and not columns[4:].any()


def test_boxes_are_torchvisions_where_none_fits(tmp_path):
    wide = blank(tmp_path / "wide", 3, (10, 400))
    for row in wide.reader(crop=ip.RandomResizedCrop(8, scale=(0.9, 1))):
        assert box_of(row["affine"], (8, 8))[0].tolist() == [193, 0, 206, 10]


def test_a_random_crop_takes_every_place_and_flips_as_often_as_asked(tmp_path):
    (batch,) = blank(tmp_path / "ds", 2000, (8, 9)).reader(
        batch_size=2000, crop=ip.RandomCrop(8, padding=2, flip=0.25)
    )
    boxes, flips = zip(*(box_of(affine, (8, 8)) for affine in batch["affine"]), strict=True)
    assert {tuple(box[:2]) for box in boxes} == {(x, y) for x in range(-2, 4) for y in range(-2, 3)}
    assert 0.22 < np.mean(flips) < 0.28


def test_a_center_crop_is_the_fraction_of_the_covering_square(tmp_path):
    row = next(blank(tmp_path / "ds", 3, (256, 320)).reader(crop=ip.CenterCrop(112, fraction=0.875)))
    assert box_of(row["affine"], (112, 112))[0].tolist() == [48, 16, 272, 240]


def test_the_boxes_never_change(tmp_path):
    ds = blank(tmp_path / "ds", 3, (375, 500)).subset([0, 2, 2])
    rows = ds.reader(crop=ip.RandomResizedCrop(224, flip=0.5), seed=7, epochs=2)
    found = [
        (*box.astype(int).tolist(), bool(flip))
        for box, flip in (box_of(row["affine"], (224, 224)) for row in rows)
    ]
    assert found == [
        (40, 80, 248, 327, False),
        (275, 138, 456, 298, False),
        (1, 94, 325, 364, False),
        (39, 14, 426, 370, True),
        (197, 166, 452, 366, True),
        (163, 87, 394, 272, True),
    ]


@pytest.fixture(scope="module")
def sixty(tmp_path_factory):
    return blank(tmp_path_factory.mktemp("crops") / "ds", 60, (40, 50)).subset([*range(60), 7, 7, 30])


@given(
    st.integers(1, 4),
    st.integers(1, 4),
    st.integers(1, 40),
    st.integers(0, 5),
    st.sampled_from([0, 3]),
    st.booleans(),
)
def test_a_rows_box_is_the_same_at_any_world_size_and_after_a_resume(
    sixty, before, after, size, steps, threads, shuffle
):
    options = {"crop": CROPS[0], "seed": 3, "shuffle": shuffle, "uneven_ranks": "exact"}
    expected = boxes_by_row(sixty.reader(batch_size=63, **options | {"shuffle": False}))
    assert len(expected) == 63  # repeats differ
    options |= {"batch_size": size, "threads": threads, "window_mb": 0.03}
    readers = [sixty.reader(rank=rank, world_size=before, **options) for rank in range(before)]
    batches = [batch for reader in readers for batch in islice(reader, steps)]
    for rank in range(after):
        batches += sixty.reader(rank=rank, world_size=after, state=readers[0].state_dict(), **options)
    assert boxes_by_row(batches) == expected


def test_boxes_follow_seed_and_epoch_but_not_the_view(sixty):
    first, second = (boxes_by_row([batch]) for batch in sixty.reader(batch_size=63, crop=CROPS[0], epochs=2))
    assert len(first & second) < 3
    assert len(first & boxes_by_row(sixty.reader(batch_size=63, crop=CROPS[0], seed=1))) < 3
    assert boxes_by_row(sixty.subset([9, 3]).reader(batch_size=2, crop=CROPS[0])) < first


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_transform_follows_the_crop_and_differs_between_repeats(sixty, shuffle):
    def draw(row, rng):
        return {"id": row["id"], "shape": row["image"].shape, "draw": rng.random()}

    (batch,) = sixty.reader(batch_size=63, shuffle=shuffle, crop=CROPS[0], transform=draw)
    assert (batch["shape"] == (24, 32)).all()
    assert len(set(batch["draw"])) == 63
    (once,) = sixty.subset(range(60)).reader(batch_size=60, transform=draw)
    assert set(once["draw"]) < set(batch["draw"])


def objects(number):
    """Two rectangles: the image, its masks and its boxes all show them."""
    boxes = np.array([[4, 6, 20, 18], [40 + number, 30, 56 + number, 44]])
    masks = np.zeros((2, 50, 60 + number), bool)
    for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
        mask[top:bottom, left:right] = True
    mask = (masks[0] + 2 * masks[1]).astype(np.uint8)
    own = {"labels": np.array([1, 2]), "crowd": np.array([False, True]), "difficult": np.array([True, False])}
    return {"image": mask * 100, "mask": mask, "masks": masks, "boxes": boxes.astype(np.float32), **own}


@pytest.mark.parametrize("crop", [CROPS[0], ip.RandomCrop(30, padding=8, flip=0.5), CROPS[2]], ids=str)
def test_masks_and_boxes_stay_on_their_objects(tmp_path, crop):
    ds = write_rows(tmp_path / "ds", map(objects, range(4)))
    counts = set()
    for batch in ds.reader(batch_size=4, crop=crop, epochs=10):
        assert batch["mask"].shape == batch["image"].shape == (4, *crop.size)
        for image, mask, masks, boxes, labels, crowd, difficult in zip(*batch.values(), strict=True):
            assert (np.abs(image - np.where(mask == 255, 0, mask) * 100.0) > 50).mean() < 0.05
            assert (crowd == (labels == 2)).all() and (difficult == ~crowd).all()
            assert boxes.dtype == np.float32 and masks.shape == (len(boxes), *crop.size)
            assert set(np.unique(mask)) <= {0, 255, *labels}
            counts.add(len(boxes))
            centres_y, centres_x = np.indices(crop.size) + 0.5
            for own, label, (x1, y1, x2, y2) in zip(masks, labels, boxes, strict=True):
                assert 0 <= x1 < x2 <= crop.size[1] and 0 <= y1 < y2 <= crop.size[0]
                assert np.array_equal(own, mask == label)
                margin = np.minimum.reduce([centres_x - x1, x2 - centres_x, centres_y - y1, y2 - centres_y])
                assert own[margin > 1e-3].all() and not own[margin < -1e-3].any()
    assert 1 in counts or crop is CROPS[2]


@pytest.mark.parametrize("channels", [(), (3,)])
def test_another_tools_list_of_masks_follows_the_image(tmp_path, channels):
    image = np.random.default_rng(0).integers(0, 256, (20, 30, *channels), np.uint8)
    masks = [[png(image)] * 2, [], [png(image), png(image[:9])]]
    pq.write_table(pa.table({"image": [png(image)] * 3, "masks": masks}), tmp_path / "a.parquet")
    reader = ip.open_dataset(tmp_path).reader(crop=ip.RandomCrop(8, flip=0.5))
    pair, empty = islice(reader, 2)
    assert np.array_equal(pair["masks"], [pair["image"]] * 2)
    assert empty["masks"].shape == (0, 8, 8, *channels)
    with pytest.raises(SchemaError, match=r"row 2 .*'masks' has the shape"):
        next(reader)


@pytest.mark.parametrize("dtype", ["u1", "i1", "?"])
def test_padding_is_0_in_an_image_and_255_in_a_mask(tmp_path, dtype):
    ds = write_rows(tmp_path / "ds", [{"image": np.full((9, 9), 7, "u1"), "mask": np.ones((9, 9), dtype)}])
    for batch in ds.reader(batch_size=1, crop=ip.RandomCrop(12), epochs=5):
        assert np.count_nonzero(batch["image"]) == 81
        assert np.array_equal(batch["mask"], np.where(batch["image"], 1, 255))


def test_nulls_and_rows_without_objects_pass_through(tmp_path):
    empty = objects(0) | {
        name: objects(0)[name][:0] for name in ("masks", "boxes", "labels", "crowd", "difficult")
    }
    ds = write_rows(
        tmp_path / "ds", [objects(1), empty, objects(2) | {"image": None}, objects(3) | {"mask": None}]
    )
    (batch,) = ds.reader(batch_size=4, crop=ip.CenterCrop(10))
    assert [image is None for image in batch["image"]] == [False, False, True, False]
    assert (batch["boxes"][1].shape, batch["masks"][1].shape, batch["mask"][3]) == ((0, 4), (0, 10, 10), None)
    assert np.array_equal(batch["boxes"][2], objects(2)["boxes"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": np.zeros((25, 30), "u1")}, r"'mask' has the shape \(25, 30\)"),
        ({"labels": np.array([1])}, "'labels' has 1"),
    ],
)
def test_annotations_that_do_not_fit_their_image_are_named(tmp_path, change, message):
    ds = write_rows(tmp_path / "ds", [objects(0), objects(1) | change])
    with pytest.raises(SchemaError, match=f"row 1 .*{message}"):
        list(ds.reader(batch_size=2, crop=CROPS[0]))


def test_the_column_is_the_crops_else_image_else_the_only_one(tmp_path):
    pixels = np.zeros((20, 20, 3), np.uint8)
    ds = write_rows(tmp_path / "ds", [{"left": pixels, "right": pixels, "image": pixels, "label": 1}])

    def cropped(columns, **options):
        row = next(ds.select(columns).reader(crop=ip.CenterCrop(4, **options)))
        return [name for name, value in row.items() if value.shape == (4, 4, 3)]

    assert cropped(["left", "image"], column="left") == ["left"]
    assert cropped(["left", "image"]) == ["image"]
    assert cropped(["right", "label"]) == ["right"]
    for columns, column, error, message in [
        (["label"], None, OptionError, "needs a column of images"),
        (["left", "right"], None, OptionError, "Name one in the crop's column="),
        (["label"], "label", OptionError, "two or three dimensions"),
        (["label"], "left", ColumnError, "select left it out"),
    ]:
        with pytest.raises(error, match=message):
            ds.select(columns).reader(crop=ip.CenterCrop(4, column=column))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ip.CenterCrop(0), "size"),
        (lambda: ip.CenterCrop(None), "size"),
        (lambda: ip.CenterCrop(8, fraction=0), "fraction"),
        (lambda: ip.CenterCrop(8, fraction=87.5), "fraction"),
        (lambda: ip.RandomCrop(8, padding=-1), "padding"),
        (lambda: ip.RandomCrop(8, flip=True), "flip"),
        (lambda: ip.RandomResizedCrop(8, scale=(1, 0.1)), "scale"),
        (lambda: ip.RandomResizedCrop(8, scale=(8, 100)), "scale"),
        (lambda: ip.RandomResizedCrop(8, ratio=1), "ratio"),
        (lambda: 224, "crop must be one of"),
    ],
)
def test_options_are_checked_at_once(sixty, make, message):
    with pytest.raises(OptionError, match=message):
        sixty.reader(crop=make())


def test_crops_pickle_and_compare():
    assert pickle.loads(pickle.dumps(CROPS)) == CROPS
    assert ip.CenterCrop(8) == ip.CenterCrop((8, 8)) != ip.CenterCrop(9)


@given(
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.tuples(st.integers(1, 24), st.integers(1, 24)),
    st.sampled_from([1, 3, 4]),
    st.integers(0, 2),
)
def test_bytes_are_cropped_like_floats_at_any_size(tmp_path_factory, size, output, channels, kind):
    pixels = np.random.default_rng(0).integers(0, 256, (3, *size, channels), np.uint8)
    fields = [
        ip.UnischemaField(name, dtype, (None, None, channels)) for name, dtype in (("u", "u1"), ("f", "f4"))
    ]
    ds = write_rows(
        tmp_path_factory.mktemp("sizes"), [{"u": one, "f": one} for one in pixels], ip.Unischema("s", fields)
    )
    make = [
        partial(ip.RandomResizedCrop, flip=0.5),
        partial(ip.RandomCrop, padding=30, flip=0.5),
        ip.CenterCrop,
    ][kind]
    bytes_, floats = (next(ds.reader(batch_size=3, crop=make(output, column=name)))[name] for name in "uf")
    assert np.abs(bytes_ - floats).max() <= 1.01


def test_a_varying_number_of_channels_is_stacked_where_it_agrees(tmp_path):
    schema = ip.Unischema("s", [ip.UnischemaField("image", np.uint8, (None, None, None))])
    rows = [{"image": np.zeros((9, 9 + n % 2, 3 if n < 64 else 1), np.uint8)} for n in range(70)]
    ds, crop = write_rows(tmp_path / "ds", rows, schema), ip.CenterCrop(4)
    assert [batch["image"].shape for batch in ds.reader(batch_size=64, crop=crop)] == [
        (64, 4, 4, 3),
        (6, 4, 4, 1),
    ]
    (mixed,) = ds.reader(batch_size=70, crop=crop)
    assert [image.shape[2] for image in mixed["image"]] == [3] * 64 + [1] * 6


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (np.uint8, (150, 140, 3)),
        (np.uint8, (None, None)),
        (np.uint8, (3, 150, 140)),
        (np.float64, (150, 140)),
    ],
)
def test_large_arrays_are_cropped_as_decoded_ones_are(tmp_path, dtype, shape):
    rng = np.random.default_rng(0)
    images = [rng.uniform(0, 255, [side or 130 + n for side in shape]).astype(dtype) for n in range(5)]
    crops = []
    for codec in (ip.NdarrayCodec(), ip.CompressedNdarrayCodec()):
        schema = ip.Unischema("large", [ip.UnischemaField("image", dtype, shape, codec)])
        rows = [{"image": image} for image in images]
        ds = ip.write_dataset(rows, tmp_path / str(len(crops)), schema, scheduler="sync")
        crops.append(next(ds.reader(batch_size=5, crop=ip.RandomResizedCrop(32, flip=0.5)))["image"])
    assert np.array_equal(*crops) and crops[0].flags.writeable


def test_a_crop_makes_no_copy_of_whole_arrays(tmp_path):
    images = np.zeros((16, 512, 512, 3), np.uint8)
    ds = ip.write_dataset(ip.from_arrays(image=images), tmp_path / "ds", scheduler="sync")
    options, arrow = {"batch_size": 16, "crop": ip.RandomCrop(8), "threads": 0}, pa.default_memory_pool()
    next(ds.reader(**options))  # a thread's buffers are made once
    before = arrow.total_bytes_allocated()
    tracemalloc.start()
    try:
        next(ds.reader(**options))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak + arrow.total_bytes_allocated() - before < images.nbytes / 4


def test_a_large_array_with_a_damaged_header_is_not_cropped(tmp_path):
    source = ip.from_arrays(image=np.zeros((3, 150, 140), np.uint8))
    ds = ip.write_dataset(source, tmp_path / "ds", num_files=1, scheduler="sync")
    (file,) = (tmp_path / "ds").glob("*.parquet")
    whole = file.read_bytes()
    for damaged in (b"(140, 150)", b"(150, 141)", b"(150, 140["):
        file.write_bytes(whole.replace(b"(150, 140)", damaged, 1))
        with pytest.raises(DamagedDatasetError, match="row 0"):
            next(ds.reader(batch_size=3, crop=ip.RandomCrop(8)))


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 28), (9, 40, 4)])
def test_tiny_images_get_the_crops_that_larger_ones_would(tmp_path, monkeypatch, shape):
    images = np.random.default_rng(0).integers(0, 256, (70, *shape), np.uint8)
    ds = ip.write_dataset(ip.from_arrays(image=images), tmp_path, scheduler="sync")

    def crops(batch_size):
        reader = ds.reader(batch_size=batch_size, crop=ip.RandomResizedCrop((20, 36), flip=0.5))
        return np.concatenate([batch["image"] for batch in reader]).astype(int)

    together = crops(70)
    assert np.array_equal(together, crops(3))
    monkeypatch.setattr("imgparquet._images.resize._TINY_SIDE", 0)
    difference = np.abs(together - crops(70))
    assert difference.max() <= 2 and difference.mean() < 0.3  # each of two passes rounds
