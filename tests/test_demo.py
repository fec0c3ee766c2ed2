import json

import pytest
import transformers
from tiny_models import SIZES

from tilewright._tools import demo
from tilewright._tools.cli import main


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("no connection")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", refuse)
    monkeypatch.setattr(demo, "SMOLLM2", SIZES | {"model_type": "llama", "vocab_size": 256})


def test_without_a_network_it_says_so_and_trains_random_weights(no_network, capsys):
    assert main(["demo", "--device", "cpu", "--json"]) == 0
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert "random weights" in printed.err
    assert result["tilewright"]["losses"] == pytest.approx(result["stock"]["losses"], rel=1e-4)
    assert ["linear_cross_entropy", "cpu"] in result["ran"]
    replies = result["generation"]
    assert (replies["agree"], len(replies["stock"]["tokens"]), replies["stock"]["loop"]) == (True, 48, "transformers'")
    assert (replies["tilewright"]["tokens"], replies["tilewright"]["loop"]) == (replies["stock"]["tokens"], "ours")


def test_the_table_and_a_model_that_cannot_be_loaded(no_network, capsys):
    assert main(["demo", "--device", "cpu", "--steps", "2"]) == 0
    printed = capsys.readouterr().out
    assert (printed.count("tokens a second"), "the same 48 tokens" in printed) == (2, True)
    assert main(["demo", "--model", "no/such-model"]) == 2
    assert "cannot load --model no/such-model" in capsys.readouterr().err


def test_a_model_that_trains_with_its_routers_loss_generates_too(no_network, monkeypatch, capsys):
    experts = {"model_type": "mixtral", "num_local_experts": 4, "output_router_logits": True}
    monkeypatch.setattr(demo, "SMOLLM2", demo.SMOLLM2 | experts)
    assert main(["demo", "--device", "cpu", "--steps", "2", "--json"]) == 0
    replies = json.loads(capsys.readouterr().out)["generation"]
    assert (replies["agree"], replies["tilewright"]["loop"]) == (True, "ours")


def test_replies_that_differ_and_a_fall_back_are_told(no_network):
    stock, ours = demo.Reply([5, 6, 7], 3.0, "transformers'", None), demo.Reply([5, 6, 8], 1.0, "other", "a hook")
    told = demo._replies(demo._Source(demo.DEFAULT_MODEL, "cpu"), [4], stock, ours)
    for part in ("'5 6 7'", "'5 6 8'", "differ from token 3 on", "did not run: a hook", "3.00×"):
        assert part in told


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "text").write_bytes("Café\r\nau lait\r\n".encode(encoding))
    assert demo.read_text(tmp_path / "text") == "Café\nau lait"


@pytest.mark.parametrize(("data", "cause"), [(None, "cannot read"), (b" \n", "empty"), (b"Caf\xe9!", "not UTF-8")])
def test_unusable_text(tmp_path, capsys, data, cause):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    assert main(["demo", "--text", str(tmp_path / "text")]) == 2
    assert cause in capsys.readouterr().err
