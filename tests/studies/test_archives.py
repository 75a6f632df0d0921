from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from tts_jax.studies.matrices import Purpose, read_matrix
from tts_jax.studies.mistakes import StudyError

CUBE = np.arange(24.0).reshape(2, 3, 4) / 4
SPARSE = scipy.sparse.csc_array([[0, 1.5, 0], [2, 0, 0]])
# SciPy ships these, which MATLAB itself wrote.
FROM_MATLAB = Path(scipy.io.matlab.__file__).parent / "tests" / "data"


def read(path, argument="A", **options):
    return read_matrix(Purpose(argument, ["A", "B"], built_in=True), path, **options)


def cells(items):
    array = np.empty((1, len(items)), object)
    for i, item in enumerate(items):
        array[0, i] = item
    return array


def save_v73(path, variables):
    """Lay variables out as MATLAB does: column-major, after a block of 512 bytes."""

    def put(group, name, value):
        kind = {"b": "logical", "O": "cell", "U": "char"}.get(value.dtype.kind, "double")
        if scipy.sparse.issparse(value):
            node = group.create_group(name)
            node.update(
                data=value.data, ir=value.indices.astype("u8"), jc=value.indptr.astype("u8")
            )
            node.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
        elif kind == "cell":
            refs = group.require_group("#refs#")
            parts = [[put(refs, f"{name}{i}", x).ref] for i, x in enumerate(value.flat)]
            node = group.create_dataset(name, data=parts, dtype=h5py.ref_dtype)
        else:
            plain = value.view("u4") if kind == "char" else np.atleast_2d(value).T
            node = group.create_dataset(
                name, data=plain.astype("u1") if kind == "logical" else plain
            )
        node.attrs["MATLAB_class"] = np.bytes_(kind)
        return node

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            put(file, name, value)


@pytest.mark.parametrize("save", [scipy.io.savemat, save_v73])
def test_matlab_variables_keep_their_indices_and_meaning(tmp_path, save):
    row, flags = np.array([[1.0, 0, 1]]), np.array([False, True])
    variables = {"A": CUBE, "row": row, "column": row.T, "one": np.array([[0.9]]), "flags": flags}
    variables |= {"S": SPARSE, "P": cells([SPARSE, 2 * SPARSE]), "C": cells(list(CUBE))}
    save(path := tmp_path / "m.mat", variables | {"text": np.array(["hi"]), "z": row * 1j})
    for name, expected in {"A": CUBE, "C": CUBE, "row": row[0], "column": row[0]}.items():
        np.testing.assert_array_equal(read(path, name=name), expected, strict=True)
    np.testing.assert_array_equal(read(path, name="flags"), flags, strict=True)
    assert read(path, name="one").tolist() == 0.9
    assert read(path, "target", name="row").dtype == int
    assert read(path, name="column", shape=[3, 1]).shape == (3, 1)
    assert read(path, transpose=[2, 0, 1])[3, 1, 2] == CUBE[1, 2, 3]
    np.testing.assert_array_equal(read(path, name="S"), SPARSE.toarray())
    assert (read(path, "features", name="S") != SPARSE).nnz == 0
    assert (read(path, "transitions", name="P")[1] != 2 * SPARSE).nnz == 0
    for name, cause in {"text": "class char", "z": "must be real", "rows": "mean 'row'"}.items():
        with pytest.raises(StudyError, match=cause):
            read(path, name=name)


@pytest.mark.skipif(not FROM_MATLAB.is_dir(), reason="this SciPy has no test data")
def test_files_that_matlab_wrote():
    cube = np.arange(1.0, 25).reshape(2, 3, 4, order="F")
    for version in ["6.1_SOL2", "7.4_GLNX86"]:  # the first is big-endian
        found = read(FROM_MATLAB / f"test3dmatrix_{version}.mat")
        np.testing.assert_array_equal(found, cube, strict=True)
        assert read(FROM_MATLAB / f"testsparse_{version}.mat")[:, 0].tolist() == [1, 2, 3]
    np.testing.assert_allclose(
        read(FROM_MATLAB / "testhdf5_7.4_GLNX86.mat"), np.arange(9) * np.pi / 4
    )
    with pytest.raises(StudyError, match="save -struct"):
        read(FROM_MATLAB / "teststruct_7.4_GLNX86.mat")


def test_numpy_files_are_read_as_saved(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(CUBE).astype(">f4"))
    np.savez_compressed(tmp_path / "both.npz", A=CUBE, B=CUBE[0, :1])
    np.savez(tmp_path / "only.npz", CUBE)
    np.savez(tmp_path / "a.npz", A=CUBE)
    scipy.sparse.save_npz(tmp_path / "s.npz", SPARSE)
    for name in ["a.npy", "both.npz", "only.npz"]:
        np.testing.assert_array_equal(read(tmp_path / name), CUBE)
    assert read(tmp_path / "both.npz", "B").shape == (1, 4)
    assert (read(tmp_path / "s.npz", "X") != SPARSE).nnz == 0
    with pytest.raises(StudyError, match="no variable 'B'"):  # its only one is for another argument
        read(tmp_path / "a.npz", "B")


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", cells([1, 2]))
    np.savez(tmp_path / "a.npz", A=cells([1, 2]))
    for name in ["a.npy", "a.npz"]:
        with pytest.raises(StudyError, match="pickle"):
            read(tmp_path / name)


def test_a_huge_array_is_refused_by_its_header(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with h5py.File(tmp_path / "a.mat", "w") as file:
        file.create_dataset("A", (10**6, 10**6), "f8", chunks=True).attrs["MATLAB_class"] = "double"
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.eye_array(10**5))
    for name in ["a.npy", "a.mat", "a.npz"]:
        with pytest.raises(StudyError, match="limit is 268,435,456"):
            read(tmp_path / name)
