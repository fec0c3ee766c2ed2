"""A saved model may hold a public function or class, and its pickle names the module that defined it then."""

import pickle
import pkgutil
from pathlib import Path


def test_a_pickle_of_the_first_releases_names_loads_todays():
    saved = pickle.loads((Path(__file__).parent / "fixtures" / "public_names_0.1.0.pkl").read_bytes())
    assert "tilewright.losses:focal_loss" in saved
    assert saved == {name: pkgutil.resolve_name(name) for name in saved}
