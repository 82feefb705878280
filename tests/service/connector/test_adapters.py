import pytest

from tests.service.connector.support import OPENING, WHOLE, each_place, publish


@pytest.fixture
def adapter(vllm_config, tmp_path):
    from vllm.lora.request import LoRARequest

    def adapter(name, number, weights):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "adapter_model.safetensors").write_bytes(weights)
        return {"lora_request": LoRARequest(name, number, str(tmp_path / name))}

    return adapter


@each_place
def test_each_adapter_has_blocks_of_its_own(start, vocabulary, adapter, place):
    engine = start(**place)
    publish(vocabulary)
    legal, sales = adapter("legal", 1, b"a"), adapter("sales", 2, b"b")
    engine.warm(OPENING)
    assert engine.ask("acme", OPENING, **legal).cached == 0
    assert engine.warm(OPENING, **legal).receipt.built_tokens == WHOLE
    engine.probe(**sales)
    assert [engine.ask("bolt", OPENING, **chosen).cached for chosen in (legal, sales, {})] == [WHOLE, 0, WHOLE]


def test_other_contents_under_the_same_name_and_path_miss(start, vocabulary, adapter):
    engine = start()
    publish(vocabulary)
    old = adapter("legal", 1, b"a")
    before = engine.warm(OPENING, **old).receipt

    new = adapter("legal", 2, b"other")

    assert engine.ask("acme", OPENING, **old).cached == 0
    assert engine.probe(**old).outcome == "bypassed"
    assert engine.ask("bolt", OPENING, **new).cached == 0
    assert engine.probe(**new).epoch != before.epoch
    assert engine.warm(OPENING, **new).receipt.built_tokens == WHOLE
    assert engine.blocks_in_use == 9


def test_an_adapter_that_cant_be_read_is_bypassed(start, vocabulary, adapter, tmp_path):
    engine = start()
    publish(vocabulary)
    legal = adapter("legal", 1, b"a")
    (tmp_path / "legal" / "adapter_model.safetensors").unlink()
    receipt = engine.warm(OPENING, **legal).receipt
    assert (receipt.outcome, "files can't be read" in receipt.reason, engine.holds_any()) == ("bypassed", True, False)


def test_an_adapter_that_is_no_longer_probed_gives_its_pins_back(start, vocabulary, adapter, monkeypatch):
    engine = start()
    publish(vocabulary)
    before = engine.warm(OPENING).receipt
    assert engine.warm(OPENING, **adapter("legal", 1, b"a")).receipt.pinned_blocks == 18
    monkeypatch.setattr("service.connector.scheduler.adapters.UNLOADED_SECONDS", 0)
    after = engine.probe()
    assert (after.pinned_blocks, after.epoch != before.epoch) == (9, True)
