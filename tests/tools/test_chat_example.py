"""examples/chat, on a model whose next word is the sum of all the words so far."""

import json
import runpy

import numpy as np
import pytest
from click.testing import CliRunner

from tests.support.commands import ROOT, complaint_of
from tests.support.onnx_models import written

tokenizers = pytest.importorskip("tokenizers", minversion="1", exc_type=ImportError)  # Wine 8 can't load its DLL
pytest.importorskip("jinja2")

WORDS = ["end", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
DECODER = """g (int64[1, n] input_ids, int64[1, t] attention_mask, int64[1, p] "past_key_values.0.key")
    => (float[1, 1, 11] logits, int64[1, t] "present.0.key") {
    "present.0.key" = Concat <axis = 1> ("past_key_values.0.key", input_ids)
    seen = Mul("present.0.key", attention_mask)
    total = ReduceSum(seen)
    word = Mod(total, count)
    logits = Gather(certainties, word)
}"""
main = runpy.run_path(str(ROOT / "examples/chat/chat.py"))["main"]


@pytest.fixture
def folder(tmp_path):
    model = written(DECODER, count=np.int64(len(WORDS)), certainties=100 * np.eye(len(WORDS), dtype=np.float32))
    (tmp_path / "model.onnx").write_bytes(model.data)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "end"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }} {{ eos_token }} {% endfor %}"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "end", "chat_template": template}))
    return tmp_path


def test_a_conversation_goes_on_from_its_earlier_turns(folder):
    """The sums are taken modulo 11."""
    result = CliRunner().invoke(
        main, [str(folder), "--max-tokens", "3"], "one two\n\nfour\none\n", catch_exceptions=False
    )
    assert result.stdout.splitlines() == ["three six one", "six one two", "five ten nine"]


def test_an_answer_stops_at_the_end_mark(folder):
    assert CliRunner().invoke(main, [str(folder), "five six"], catch_exceptions=False).stdout == "\n"


def test_a_missing_file_is_named(folder):
    assert "none of other.onnx" in complaint_of(main, folder, "one", "--file", "other.onnx")
