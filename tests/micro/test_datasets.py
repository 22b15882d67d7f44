"""Data as people really save it."""

import numpy as np
import pytest

from einsmith.models.data import datasets
from einsmith.models.data.columns import DataRequirements

INPUTS, LABELS = [[0.5, -1.25, 3], [2, 0.125, -4], [1, 1, 1]], [[1], [0], [2]]
CLEAN = "1,0.5,-1.25,3\n0,2,0.125,-4\n2,1,1,1\n"
HEADED = "label,a,b,c\n" + CLEAN


def read_dataset(given, role, features, outputs):
    return datasets.read_dataset(given, role, DataRequirements(features, outputs), [])


def read(folder, text):
    (folder / "rows.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_dataset(folder / "rows.csv", "calibrate", 3, 1)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        HEADED,
        HEADED.replace(",", "\t"),
        HEADED.replace(",", "  "),
        HEADED.replace(",", " , "),
        HEADED.replace(",", ";").replace(".", ","),
        HEADED.replace("\n", ",,\r\n"),
        HEADED.replace("\n", "\n,,,\n\n"),
        "\ufeff" + CLEAN.replace("-", "\u2212").rstrip(),
        "Readings of 2024\nExported,2024\n\n" + HEADED,
        "# label,a,b,c\n" + CLEAN,
        "label,1,2,3\n" + CLEAN,
        '"Label","a, b",b,c\n"1","0.5","-1.25","3"\n0,2e0,.125,-4.\n+2,1,1,1\n',
        ",label,a,b,c\n0,1,0.5,-1.25,3\n1,0,2,0.125,-4\n2,2,1,1,1\n",
        "a,b,c,CLASS\n0.5,-1.25,3,1\n2,0.125,-4,0\n1,1,1,2\n",
        "x,y,z,label\n0.5,-1.25,3,1\n2,0.125,-4,0\n1,1,1,2\n",
        "activity,x,y,z\n" + CLEAN,
        "a,b,c,y\n0.5,-1.25,3,1\n2,0.125,-4,0\n1,1,1,2\n",
        "0,1,2,label\n0.5,-1.25,3,1\n2,0.125,-4,0\n1,1,1,2\n",
        HEADED.replace("c\n", "c\nkind,g,g,g\n"),
        HEADED.replace("c\n", "c\n-,-,g,-\n"),
        "time,label,a,b,c\n9:01,1,0.5,-1.25,3\n9:02,0,2,0.125,-4\n9:03,2,1,1,1\n",
        "label,a,b,c,remark\n1,0.5,-1.25,3,checked\n0,2,0.125,-4,\n2,1,1,1,\n",
        "id,label,a,b,c\n7,1,0.5,-1.25,3\n8,0,2,0.125,-4\n9,2,1,1,1\n",
        HEADED.replace("\n2", "\nlabel,a,b,c\n2"),
    ],
)
def test_spellings(text, tmp_path):
    data = read(tmp_path, text)
    assert (data.inputs.tolist(), data.answers.tolist()) == (INPUTS, LABELS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows of numbers"),
        ("label,a,b,c\n", "no rows of numbers"),
        (HEADED + "1,2,3\n", r"line 5: 3 column\(s\), where other rows have 4"),
        (HEADED + "1,2,,3\n", "line 5, column 3: '' is not a number"),
        (HEADED + "cat,2,2,3\n", "line 5, column 1: 'cat' is not a number"),
        (HEADED + "1,2,nan,3\n", "line 5, column 3: 'nan' is not a number within"),
        ("sex,a,b,kind\nF,1,2,0\n", "line 2, column 1: 'F' is not a number"),
        ("label,a,b,c,d\ncat,1,2,0,1\n", "line 2, column 1: 'cat' is not a number"),
        ("1;2;1,234;3\n", "'1,234' is ambiguous"),
        ("1,2\n3,4\n", "has 2 columns, but the model takes 3 inputs"),
        ("label,a,b\n1,2,3\n", "has a label and 2 inputs, not 3"),
        ("label,a,b,c\n1,2,3,\n", "no numbers in its column 'c'"),
        ("label,1,2,3\n" * 2, "no rows of numbers"),
        ("1,NA,NA,NA\n" + CLEAN, "line 1, column 2: 'NA' is not a number"),
        ("1,,2,3\n" + CLEAN, "line 1, column 2: '' is not a number"),
        ("a,class,b,target\n" + CLEAN, "the columns class and target"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_refusals(text, message, tmp_path):
    with pytest.raises(ValueError, match=f"rows.csv.*{message}"):
        read(tmp_path, text)


def test_arrays(tmp_path):
    np.save(tmp_path / "rows.npy", np.hstack([LABELS, INPUTS]).astype(">f2"))
    for given in (tmp_path / "rows.npy", np.hstack([LABELS, INPUTS]), (INPUTS, [1, 0, 2])):
        data = read_dataset(given, "test", 3, 1)
        assert (data.inputs.tolist(), data.answers.tolist()) == (INPUTS, LABELS)
    assert read_dataset(np.reshape(INPUTS, (3, 3, 1)), "test", 3, 1).answers is None
    assert read_dataset(np.ones((5, 7)), "test", 3, 4).answers.shape == (5, 4)


def test_an_archive_is_not_called_bad_text(tmp_path):
    np.savez(tmp_path / "rows.npz", INPUTS)
    with pytest.raises(ValueError, match=r"save its rows as \.npy"):
        read_dataset(tmp_path / "rows.npz", "test", 3, 1)


def test_a_truncated_array(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((100, 3)))
    (tmp_path / "rows.npy").write_bytes((tmp_path / "rows.npy").read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"not a whole \.npy file"):
        read_dataset(tmp_path / "rows.npy", "test", 3, 1)


def test_a_column_of_ids_is_no_label(tmp_path):
    (tmp_path / "rows.csv").write_text("ID,a,b\n7,0.5,1\n8,2,3\n")
    dataset = read_dataset(tmp_path / "rows.csv", "calibrate", 2, 1)
    assert (dataset.inputs.tolist(), dataset.answers) == ([[0.5, 1], [2, 3]], None)


RNG = np.random.default_rng(0)
COUNTS = RNG.integers(-90, 90, (60, 3))  # An accelerometer gives such counts.
SMALL = RNG.integers(0, 3, (60, 3))  # These could be labels themselves.
WEIGHTS = np.array([[1, -2, 0.5], [-1.1, 0.3, 2], [0.2, 1.9, -2.3]])


def classify(rows):
    return (rows @ WEIGHTS).argmax(axis=1, keepdims=True)


CLASSIFIER = DataRequirements(3, 1, classes=3, predict=classify)


def table(path, header, *columns):
    np.savetxt(path, np.column_stack(columns), "%g", ",", header=header, comments="")
    return path


@pytest.mark.parametrize(
    ("header", "inputs", "at"),
    [
        ("ax,ay,az,activity", COUNTS, 3),
        ("ax,ay,az,activity", SMALL, 3),
        ("roll,pitch,yaw,pose", COUNTS, 3),
        ("roll,pose,pitch,yaw", COUNTS, 1),
        ("red,green,blue,fruit", SMALL, 3),
        ("fruit,red,green,blue", SMALL, 0),
        ("", COUNTS, 3),
        ("", SMALL, 3),
        ("", SMALL, 0),
    ],
)
def test_the_label_is_found_wherever_it_stands(header, inputs, at, tmp_path):
    path = table(tmp_path / "rows.csv", header, np.insert(inputs, [at], classify(inputs), axis=1))
    data = datasets.read_dataset(path, "calibrate", CLASSIFIER, notes := [])
    assert np.array_equal(data.inputs, inputs)
    assert np.array_equal(data.answers, classify(inputs))
    assert len(notes) == (at > 0)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("are_last", [False, True])
def test_real_answers_are_found_by_the_models_own(are_last, outputs, tmp_path):
    wanted = DataRequirements(3, outputs, predict=lambda rows: rows @ WEIGHTS[:, :outputs])
    answers = wanted.predict(COUNTS) + RNG.integers(-9, 9, (60, 1))
    header = ",".join("abcde"[: 3 + outputs])
    path = table(tmp_path / "rows.csv", header, *[answers, COUNTS][:: -1 if are_last else 1])
    assert np.array_equal(datasets.read_dataset(path, "calibrate", wanted, []).inputs, COUNTS)


def test_an_ambiguous_label_is_asked_for(tmp_path):
    labels = RNG.integers(0, 3, (60, 1))
    path = table(tmp_path / "rows.csv", "red,green,blue,Ripe Fruit", SMALL, labels)
    with pytest.raises(ValueError, match=r"could be column 'red' or .* 'Ripe Fruit'; .* --label"):
        datasets.read_dataset(path, "calibrate", CLASSIFIER, [])
    for label in ("ripe_fruit", "4", "last"):
        data = datasets.read_dataset(path, "calibrate", CLASSIFIER._replace(labels=[label]), [])
        assert (data.inputs.tolist(), data.answers.tolist()) == (SMALL.tolist(), labels.tolist())
    with pytest.raises(ValueError, match=r"--label kind is not one column of .* red, green, blue"):
        datasets.read_dataset(path, "calibrate", CLASSIFIER._replace(labels=["kind"]), [])


@pytest.mark.parametrize("header", ["ax,ay,az,activity", "ax,ay,az"])
def test_test_rows_are_matched_to_the_calibration_rows_by_name(header, tmp_path):
    columns = [*COUNTS.T, labels := classify(COUNTS)][: header.count(",") + 1]
    first = datasets.read_dataset(table(tmp_path / "a.csv", header, *columns), "", CLASSIFIER, [])

    def read_after(header, *columns):
        path = table(tmp_path / "b.csv", header, *columns)
        data = datasets.read_dataset(path, "test", CLASSIFIER, notes := [], like=first)
        assert np.array_equal(data.inputs, COUNTS)
        assert np.array_equal(data.answers, labels)
        return notes

    x, y, z = COUNTS.T
    assert not read_after("AZ, activity,ax,ay", z, labels, x, y)
    assert not read_after("ay,id,ax,az,label", y, np.arange(60), x, z, labels)
    assert not read_after("az,ax,ay,activity\ng,g,g,kind", z, x, y, labels)
    assert "their order counts" in read_after("label,a1,a2,a3", labels, x, y, z)[0]
    read_after("", x, y, z, labels)
    with pytest.raises(ValueError, match=r"another order .* column 'az'"):
        read_after("label,ay,ax,gz", labels, y, x, z)


def test_data_frames_are_matched_by_name():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(COUNTS, columns=["ax", "ay", "az"]).assign(pose=classify(COUNTS))
    first = datasets.read_dataset(frame, "calibrate", CLASSIFIER, [])
    for given in (frame.iloc[:, ::-1], (frame[["az", "ax", "ay"]], frame["pose"])):
        data = datasets.read_dataset(given, "test", CLASSIFIER, [], like=first)
        assert np.array_equal(data.inputs, COUNTS)
        assert np.array_equal(data.answers, classify(COUNTS))


def test_text_in_a_data_frame_is_read_as_in_a_file(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(INPUTS, columns=["a", "b", "c"])
    frame = frame.assign(pose=["walk", "Sit", "run"], remark=["ok", None, "late"])
    frame.to_csv(tmp_path / "rows.csv", index=False)
    wanted = DataRequirements(3, 1, 3, ("sit", "walk", "run"))
    for given in (tmp_path / "rows.csv", frame, frame.astype({"pose": "category", "a": str})):
        data = datasets.read_dataset(given, "calibrate", wanted, [])
        assert (data.inputs.tolist(), data.answers.tolist()) == (INPUTS, LABELS)
    with pytest.raises(ValueError, match="row 3, column 'pose': 'run' is not one of the model's"):
        datasets.read_dataset(frame, "calibrate", DataRequirements(3, 1, 2, ("sit", "walk")), [])
    for given in (frame[["a", "b", "remark"]], (frame[["a", "b", "remark"]], [1, 0, 2])):
        with pytest.raises(ValueError, match="row 1, column 'remark': 'ok' is not a number"):
            datasets.read_dataset(given, "calibrate", wanted, [])


def test_a_label_does_not_stand_in_for_a_missing_input(tmp_path):
    def notes_on(header, last=SMALL[:, 0]):
        path = table(tmp_path / "rows.csv", header, COUNTS[:, :2], last)
        datasets.read_dataset(path, "calibrate", CLASSIFIER, notes := [])
        return notes

    for name in ("activity", "Species", "true_label"):
        with pytest.raises(ValueError, match=f"a label, in column '{name}', and 2 inputs, not 3"):
            notes_on(f"ax,az,{name}")
    for header in ("ax,az,fruit", "roll,yaw,class id", "roll,yaw,y"):
        assert "is taken as an input" in notes_on(header)[0]
    assert not notes_on("ax,ay,az") + notes_on("x,y,z") + notes_on("ax,az,heat", COUNTS[:, 2])


@pytest.mark.parametrize("labels", [[], ["activity"]])
def test_a_column_too_many_is_refused_with_all_their_names(labels, tmp_path):
    path = table(
        tmp_path / "rows.csv", "timestamp,ax,ay,az,activity", range(60), COUNTS, SMALL[:, 0]
    )
    with pytest.raises(ValueError, match=r"\(timestamp, ax, ay, az, activity\), .* remove each"):
        datasets.read_dataset(path, "calibrate", CLASSIFIER._replace(labels=labels), [])


def read_both(folder, first, second, wanted=CLASSIFIER):
    """Returns the test rows, and the notes on them."""
    (folder / "a.csv").write_text(first)
    (folder / "b.csv").write_text(second)
    like = datasets.read_dataset(folder / "a.csv", "calibrate", wanted, [])
    return datasets.read_dataset(folder / "b.csv", "test", wanted, notes := [], like), notes


def test_another_column_is_not_silently_taken_for_a_missing_label(tmp_path):
    first = "pose,a1,a2,a3\n" + CLEAN
    data, notes = read_both(tmp_path, first, "a1,a2,a3,time\n1,2,3,0.02\n4,5,6,0.04\n")
    assert data.answers is None
    assert "has no column 'pose', so its label is unknown" in notes[0]
    data, notes = read_both(tmp_path, first, "kind,a1,a2,a3\n" + CLEAN)
    assert data.answers.tolist() == LABELS
    assert "taken from column 'kind'" in notes[0]


def test_rows_with_no_header_have_the_label_where_the_calibration_rows_do(tmp_path):
    rows = np.insert(COUNTS, [1], classify(COUNTS), axis=1)
    text = table(tmp_path / "rows.csv", "", rows).read_text()
    data, _ = read_both(tmp_path, "ax,label,ay,az\n" + text, text)
    assert np.array_equal(data.inputs, COUNTS)
    assert np.array_equal(data.answers, classify(COUNTS))


def test_names_of_classes_in_another_letter_case(tmp_path):
    text, wanted = "a,b,c,pose\n1,2,3,walk\n4,5,6,sit\n", DataRequirements(3, 1, 2, ("sit", "walk"))
    assert read_both(tmp_path, text, text.title(), wanted)[0].answers.tolist() == [[1], [0]]
    with pytest.raises(ValueError, match=r"b\.csv, line 2, column 4: 'run'"):
        read_both(tmp_path, text, "a,b,c,pose\n1,2,3,run\n", wanted)
    text, wanted = "a,b,c,letter\n1,2,3,q\n4,5,6,Q\n", DataRequirements(3, 1, 2, ("Q", "q"))
    assert read_both(tmp_path, text, text, wanted)[0].answers.tolist() == [[1], [0]]
