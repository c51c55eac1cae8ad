import pickle
import textwrap

import numpy as np
import pytest

from ccl import ArgumentError, UniqueId, get_unique_id
from ccl.bootstrap.unique_id import derive_id, fields_of, secret_of


@pytest.mark.parametrize(
    "carry",
    [
        UniqueId,
        bytes,
        str,
        lambda uid: bytearray(bytes(uid)),
        lambda uid: np.frombuffer(bytes(uid), np.uint8),
        lambda uid: pickle.loads(pickle.dumps(uid)),
        lambda uid: f"\ufeff  {str(uid).upper()}\r\n",
        lambda uid: f"'{uid}'",
        lambda uid: textwrap.fill(str(uid), 80),
        lambda uid: f"{uid}\r\n".encode("utf-8-sig"),
        lambda uid: f"{uid}\r\n".encode("utf-16"),
    ],
)
def test_an_id_survives_the_ways_people_carry_it(carry):
    uid = get_unique_id()
    assert len(bytes(uid)) == 128
    assert {UniqueId(carry(uid))} == {uid}


def test_every_slip_is_refused_without_showing_the_secret():
    uid = get_unique_id()
    text = str(uid)
    typos = [text[:i] + "01"[text[i] == "0"] + text[i + 1 :] for i in range(len(text))]
    cut = [text[:-1], text[2:], text[:128].encode(), bytes(uid)[:-1], "", text + "00"]
    for bad in [*typos, *cut, "g" + text[1:], bytes(128), None, 128, [1]]:
        with pytest.raises(ArgumentError, match="get_unique_id") as caught:
            UniqueId(bad)
        assert fields_of(uid).nonce.hex()[:8] not in str(caught.value)


def test_repr_shows_the_root_and_no_secret():
    uid = get_unique_id()
    fields = fields_of(uid)
    assert f"127.0.0.1:{fields.port}" in repr(uid)
    for secret in (fields.nonce, fields.root_key, secret_of(uid)):
        assert secret.hex()[:8] not in repr(uid)
        assert repr(secret) not in repr(fields)


def test_each_id_has_its_own_secret():
    uid = get_unique_id()
    ids = [uid, get_unique_id(), derive_id(uid, "a"), derive_id(uid, "b")]
    ids.append(derive_id(ids[2], "a"))
    assert len(set(ids)) == len({secret_of(each) for each in ids}) == 5
    assert derive_id(UniqueId(str(uid)), "a") == ids[2]
    assert len(secret_of(uid)) == 32
    assert uid != str(uid)
