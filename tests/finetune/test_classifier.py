import logging
import shutil

import pytest
import torch

from mamba2_npu import Mamba2ForSequenceClassification, load_model
from mamba2_npu.finetune.job import Interrupted

from .hybrids import save_hybrid
from .runs import PLAIN_DESCENT, assert_same_weights, signal_during_step, train, write_jsonl, write_reviews


@pytest.fixture
def reviews(tmp_path):
    return write_reviews(tmp_path / "reviews.csv")


@pytest.mark.parametrize("lora", [None, pytest.param({"r": 4}, marks=pytest.mark.slow)])
def test_it_learns_and_the_result_names_its_classes(reviews, trained, tmp_path, lora):
    run = tmp_path / "run"
    results = train(reviews, run, model=trained, lora=lora, merge=bool(lora), max_steps=30, held_out=0.2)
    assert (results["labels"], results["accuracy_after"]) == (["blame", "praise"], 1)
    assert results["loss_after"] < results["loss_before"] / 2
    model = Mamba2ForSequenceClassification.from_pretrained(run / "merged" if lora else run)
    for text, label in ((b"scan is good", "praise"), (b"scan is bad", "blame")):
        ids = torch.tensor([list(text)])
        assert model.config.id2label[model(ids).logits.argmax().item()] == label
        if lora:
            torch.testing.assert_close(load_model(run)(ids).logits, model(ids).logits)


def test_an_adapter_names_its_classes_wherever_it_is_copied(reviews, trained, tmp_path):
    train(reviews, tmp_path / "run", model=trained, lora={"r": 2}, max_steps=1)
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns("run.json"))
    for load in (load_model, Mamba2ForSequenceClassification.from_pretrained):
        config = load(copy).config
        assert (config.id2label, config.label2id) == ({0: "blame", 1: "praise"}, {"blame": 0, "praise": 1})
    own = Mamba2ForSequenceClassification.from_pretrained(copy, id2label={0: "no", 1: "yes"})
    own.save_pretrained(tmp_path / "again")
    assert own.config.id2label == load_model(tmp_path / "again").config.id2label == {0: "no", 1: "yes"}


def test_it_resumes_with_smaller_batches_accumulated(reviews, tmp_path, monkeypatch):
    options = PLAIN_DESCENT | {"learning_rate": 0.02, "max_steps": 4}
    train(reviews, tmp_path / "unbroken", **options)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_during_step(patch, 2)
        train(reviews, tmp_path / "broken", **options)
    train(reviews, tmp_path / "broken", batch_size=1, gradient_accumulation_steps=4, **options)
    assert_same_weights(tmp_path / "broken", tmp_path / "unbroken", 1e-5)


def test_what_cannot_be_classified_is_refused(reviews, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", [{"text": "so-so", "label": "neither"}])
    with pytest.raises(ValueError, match="every row has the label 'neither'"):
        train(other, tmp_path / "run")
    with pytest.raises(ValueError, match="the labels 'Praise' and 'praise' differ only in spelling"):
        train([reviews, write_jsonl(tmp_path / "more.jsonl", [{"text": "fine", "label": "Praise"}])], tmp_path / "run")
    with pytest.raises(ValueError, match="the held-out data has the label 'neither'"):
        train(reviews, tmp_path / "run", eval_data=other)
    with pytest.raises(ValueError, match=r"a classifier needs a Mamba2 language model .* not a Bamba"):
        train(reviews, tmp_path / "run", model=save_hybrid("bamba", tmp_path / "base"))


@pytest.mark.parametrize("spelling", ["1.0", "01"])
def test_one_number_in_two_spellings_is_refused(tmp_path, spelling):
    (tmp_path / "a.csv").write_text(f"text,label\na,0\nb,1\nc,{spelling}\n")
    with pytest.raises(ValueError, match="differ only in spelling"):
        train(tmp_path / "a.csv", tmp_path / "run")


@pytest.mark.slow
def test_a_classifier_is_trained_further_with_its_head(reviews, corpus, trained, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    first = train(reviews, tmp_path / "first", model=trained, lora={"r": 2}, merge=True, max_steps=3)
    for name, lora in (("first", {"r": 2}), ("first/merged", None)):
        further = train(
            reviews, tmp_path / f"{bool(lora)}", model=tmp_path / name, lora=lora, merge=bool(lora), max_steps=1
        )
        assert further["loss_before"] == pytest.approx(first["loss_after"], rel=1e-4)
    assert "score.weight" not in caplog.text
    with pytest.raises(ValueError, match="is not a language model, so the data needs text and label"):
        train(corpus, tmp_path / "text", model=tmp_path / "first/merged")
    three = [reviews, write_jsonl(tmp_path / "more.jsonl", [{"text": "so-so", "label": "neither"}])]
    with pytest.raises(ValueError, match="the model has 2 classes and the data 3"):
        train(three, tmp_path / "three", model=tmp_path / "first/merged", lora={"r": 2})
