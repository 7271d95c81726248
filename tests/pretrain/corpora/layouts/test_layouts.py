import csv
import io
import json
import zlib

import pytest

from pretrain.common.errors import InputError
from pretrain.corpora.layouts.caption_file import CaptionFile
from pretrain.corpora.layouts.catalog import layout_of, read_captions
from pretrain.corpora.records import Record, without_secrets
from tests.support import shared

NAME = "COCO_val2014_000000000042.jpg"
IMAGE = {"id": 42, "file_name": NAME}
URL = "http://127.0.0.1/a/b%20c.jpg?size=2"
ASKED = {"from": "human", "value": "<image>\nDescribe it."}
KARPATHY = {
    "images": [
        {"filepath": "val2014", "filename": f"COCO_val2014_{100 + n:012d}.jpg", "imgid": n, "cocoid": 100 + n}
        | {"split": split, "sentences": [{"tokens": ["a"], "raw": f"A {split}."}]}
        for n, split in enumerate(["test", "restval", "val", "train"])
    ]
}


def read(*paths, layout=None, **settings):
    """With the records of one id made one, as the sharding job does."""
    merged = {}
    for record in read_captions([CaptionFile(path, **settings) for path in paths], layout):
        if (first := merged.setdefault(record.id, record)) is not record:
            first.captions += record.captions
    return list(merged.values())


@pytest.fixture
def saved(tmp_path):
    def save(content, name="captions", **settings):
        text = content if isinstance(content, str) else json.dumps(content, indent=1, ensure_ascii=False)
        (tmp_path / name).write_text(text, **settings)
        return tmp_path / name

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("layout", "content"),
    [
        ("coco", {"images": [IMAGE], "annotations": [{"image_id": "42", "caption": "un café"}]}),
        ("coco", {"annotations": [{"image_id": 42, "caption": "un café"}], "images": [IMAGE]}),
        ("karpathy", {"images": [{"filename": NAME, "split": "train", "sentences": [{"raw": "un café"}]}]}),
        ("flickr", f"\n{NAME}#0\tun café\n\n"),
        ("table", f"My captions\nCaption;URL;File name\nun café;{URL};{NAME}\n"),
        ("table", f'{{"image": "{NAME}", "captions": ["un café"]}}\n'),
        ("json-list", [{"image": f".\\{NAME}", "caption": "un café"}]),
        ("json-object", {NAME: ["un café"]}),
        ("table", {NAME: {"caption": "un café"}}),
        ("llava", [{"image": NAME, "conversations": [ASKED, {"from": "gpt", "value": "un café"}]}]),
    ],
)
def test_each_layout_is_recognised_also_as_windows_saves_it(saved, layout, content, encoding):
    path = saved(content, encoding=encoding, newline="\r\n")
    if not encoding.startswith("utf-8"):
        with pytest.raises(InputError, match=r"captions: line \d+ is not UTF-8.*--encoding"):
            read(path)
    encoding = encoding.removesuffix("-sig")
    assert layout_of(CaptionFile(path, encoding)) == layout
    assert read(path, encoding=encoding) == [Record("42", NAME, ["un café"], coco_id=42)]


@pytest.mark.parametrize("caption", ["NA", '[ photo ] a 12" pizza', '"Stop", it says'])
@pytest.mark.parametrize(
    "form", ["{c}\t{u}", "{c}\t{u}\ttree,plant\t/m/1", "{u}\t{c}", "caption\turl\n{c}\t{u}"]
)
def test_lists_of_urls_keep_their_captions_as_typed(saved, form, caption):
    [record] = read(saved(form.format(c=caption, u=URL)))
    assert (record.url, record.file, record.captions) == (without_secrets(URL), "", [caption])


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        ("{basename}", "b c.jpg"),
        ("{row0}_{crc32}", f"1_{zlib.crc32(URL.encode())}"),
        ("{row1:03d}.png", "002.png"),
    ],
)
def test_a_rule_names_the_download_of_a_url(saved, rule, name):
    assert read(saved(f"first\thttp://127.0.0.1/1\n\nsecond\t{URL}\n"), image_name=rule)[1].file == name


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "row",
    [
        lambda n, text: (text, f"{URL}{n}"),
        lambda n, text: (f"{URL}{n}", text),
        lambda n, text: (f"{n}.jpg#0", text),
    ],
)
def test_a_file_without_a_header_survives_a_spreadsheet(saved, delimiter, quoting, row):
    captions, content = ['a 12" pizza', "photo, text; image, title"], io.StringIO()
    csv.writer(content, delimiter=delimiter, quoting=quoting).writerows(map(row, range(2), captions))
    assert [record.captions[0] for record in read(saved(content.getvalue()))] == captions


def test_a_stray_line_is_counted_unless_rows_are_numbered(saved):
    file = CaptionFile(saved(f"A title\na dog\t{URL}\n"))
    assert [record.captions for record in read_captions([file])] == [["a dog"]]
    assert file.stats.skipped == {"bad_lines": 1}
    with pytest.raises(InputError, match=r"line 1: .* numbers are in doubt"):
        read(file.path, image_name="{row0}")
    with pytest.raises(InputError, match="4 bad lines among 5"):
        read(saved(f"a dog\t{URL}\n" + "stray\n" * 4))


def test_sbus_two_files_pair_up_by_line(saved):
    urls = saved(f"{URL}1\n{URL}2\n{URL}3\n", "SBU_urls.txt")
    captions = saved("a dog, asleep\n\na cat\n\n", "SBU_captions.txt")
    expected = [(f"{URL}1", ["a dog, asleep"]), (f"{URL}2", [""]), (f"{URL}3", ["a cat"])]
    expected = [(without_secrets(url), texts) for url, texts in expected]
    for paths in ([captions], [urls, captions], [saved(captions.read_text(), "other.txt"), urls]):
        assert [(record.url, record.captions) for record in read(*paths)] == expected
    with pytest.raises(InputError, match=r"SBU_urls.txt: line 3: has no caption"):
        read(saved("a dog\na cat\n", "SBU_captions.txt"))
    with pytest.raises(InputError, match="holds no captions"):
        read(urls)


def test_karpathys_images_have_their_splits(saved):
    records = read(saved(KARPATHY))
    assert [record.split for record in records] == ["test", "restval", "val", "train"]
    assert records[0] == Record("100", "val2014/COCO_val2014_000000000100.jpg", ["A test."], 100)


def test_a_table_may_have_other_columns_and_splits(saved):
    path = saved("Bild,Text2,split\na.jpg,x,train\nb.jpg,y,Val\n")
    with pytest.raises(InputError, match="it has Bild, Text2, split; name yours with --image_column"):
        read(path, columns={"image": [], "caption": []})
    records = read(path, columns={"image": ["bild"], "caption": ["Text2"]})
    assert [(each.file, each.captions, each.split) for each in records] == [
        ("a.jpg", ["x"], "train"),
        ("b.jpg", ["y"], "val"),
    ]


@pytest.mark.parametrize(
    ("entry", "key"),
    [
        ({"id": 7, "regions": [{"id": 1, "image": 7, "phrase": "a dog"}]}, "id"),
        ({"regions": [{"region_id": 1, "image_id": 7, "phrase": "a dog"}], "id": 7}, "image_id"),
        ({"image_id": 7, "regions": [{"region_id": 1, "phrase": "a dog"}]}, "image_id"),
    ],
)
def test_visual_genomes_versions_give_the_coco_id(saved, entry, key):
    regions = saved([entry])
    with pytest.raises(InputError, match=r"image_data\.json: is missing"):
        read(regions)
    image_data = [{key: 7, "url": URL, "coco_id": 42, "flickr_id": None}]
    expected = [Record("7", "7.jpg", ["a dog"], coco_id=42)]
    assert read(saved(image_data, "elsewhere.json"), regions) == expected
    saved(image_data, "image_data.json")
    assert read(regions) == expected


def test_rejected_captions_and_longer_conversations_are_counted_and_left_out(saved):
    marks = {"kept": {}, "canned": {"is_precanned": True}, "spam": {"is_rejected": True}}
    notes = [{"image_id": 42, "caption": text} | mark for text, mark in marks.items()]
    turns = [ASKED, {"from": "gpt", "value": "kept"}]
    for content, skipped in (
        ({"images": [IMAGE], "annotations": notes}, {"rejected_captions": 2}),
        ([{"image": NAME, "conversations": turns * n} for n in (1, 2)], {"longer_conversations": 1}),
    ):
        file = CaptionFile(saved(content))
        assert [text for record in read_captions([file]) for text in record.captions] == ["kept"]
        assert file.stats.skipped == skipped


def test_a_named_layout_wins(saved):
    path = saved("".join(f"image#{n}\t{URL}\n" for n in range(2)))
    assert read(path)[0].captions == [URL, URL]
    assert read(path, layout="conceptual")[0].captions == ["image#0", "image#1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": [IMAGE]}, "holds no captions"),
        (
            {"images": [IMAGE], "annotations": [{"image_id": 42, "caption": None}]},
            r"annotations\[0\]: caption",
        ),
        ({"images": [IMAGE], "annotations": [{"image_id": 7, "caption": "x"}]}, "image_id 7 is not among"),
        ({"images": [IMAGE], "annotations": [{"image_id": 42, "caption": "x" * 10**6}]}, "at most 10,000"),
        ({"image_urls": [URL], "captions": ["a", "b"]}, r"captions\[1\]: has no URL"),
        ('{"images": [\n{', "line 2: is not valid JSON"),
        ('{"images": [{"id": 1}],\n"x": ' + "[" * 10**6, "line 2: is nested more than 64 deep"),
        ("image,caption\na.jpg,\n", "holds no captions"),
        (" \n", "is empty"),
        ("just some words\n", "no header names .* --format"),
    ],
    ids=range(10),
)
def test_faults_are_named_with_their_place(saved, content, message):
    with pytest.raises(InputError, match=f"captions: .*{message}"):
        read(saved(content))


@pytest.mark.parametrize(
    ("sample", "layout", "images", "captions", "first"),
    [
        ("coco_full_size/captions.json", "coco", 40, 200, "some outdoor tables sitting next to  some"),
        (
            "conceptual_12m/cc12m.tsv",
            "conceptual",
            5,
            5,
            "Metal Design Within Reach Ivory Slipper Chairs - a",
        ),
        ("conceptual_captions/Train_GCC-training.head.tsv", "conceptual", 5, 5, "a very typical bus station"),
        (
            "conceptual_captions/Image_Labels_Subset_Train_GCC-Labels-training.head.tsv",
            *("conceptual", 6, 6, "christmas tree on a black background ."),
        ),
        (
            "conceptual_captions/Validation_GCC-1.1.0-Validation.tsv",
            *("conceptual", 15833, 15833, "author : a life in photography -- in pictures"),
        ),
        ("sbu/sbu-captions-all.json", "sbu-json", 5, 5, "A wooden chair in the living room"),
        ("visual_genome/region_descriptions.json", "visual-genome", 5, 1278, "the clock is green in colour"),
    ],
)
def test_the_real_samples(sample, layout, images, captions, first):
    path = shared(f"formats/{sample}")
    records = read(path)
    assert layout_of(CaptionFile(path)) == layout
    assert (len(records), sum(len(record.captions) for record in records)) == (images, captions)
    assert records[0].captions[0].startswith(first)
    for record in records:
        assert record.url.startswith("http") == (layout in ("conceptual", "sbu-json"))
        assert (str(record.coco_id) == record.id) == (layout == "coco")
