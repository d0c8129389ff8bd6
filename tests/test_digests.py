import numpy as np

from pe_jax import digests

OF_ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"  # the example of FIPS 180


def test_text_bytes_and_a_file_have_the_standards_digest(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    assert (
        digests.sha256("abc") == digests.sha256(b"abc") == digests.sha256_of_file(tmp_path / "file") == OF_ABC
    )
    assert digests.sha256("abc", 8) == digests.sha256_of_file(tmp_path / "file", 8) == OF_ABC[:8]


def test_examples_have_the_digest_that_stored_results_hold():
    tokens = np.arange(6).reshape(2, 3)
    assert digests.sha256_of_examples("é", [1, None], tokens.T) == "a5919d5fe1497d76"
