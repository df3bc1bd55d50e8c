"""`gemmc bench --text`, against Transformers' own loss on the dequantized weights."""

import json

import pytest
from helpers import optional
from matrix import sampled

import gemmc
from gemmc.commands import bench, text_loss
from gemmc.commands.main import main

torch, transformers, tokenizers = optional("torch"), optional("transformers"), optional("tokenizers")

TEXT = "a café by the sea\nthe sea by a café\n" * 2
WORDS = "<s>", "a", "café", "by", "the", "sea"
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}


@pytest.fixture
def original(tmp_path, monkeypatch):
    """Saves a model with its tokenizer in `model`, and a text in `text.txt`. No layer is timed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "_run", lambda *_: ())
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, max_position_embeddings=11, initializer_range=0.2)
    (model := transformers.LlamaForCausalLM(config).eval()).save_pretrained("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<s>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>").save_pretrained("model")
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return model.requires_grad_(False)


def test_the_loss_is_that_of_the_rounded_weights(original, capsys):
    assert main(["bench", "model", "--weights", "int4", "--group", "32", "--text", "text.txt", "--json"]) == 0
    [found] = json.loads(capsys.readouterr().out)["losses"]
    window = torch.tensor([[0, *map(WORDS.index, TEXT.split()[:10])]])  # of which the text has two
    exact = original(window, labels=window)
    for matrix in (each for each in original.parameters() if each.ndim == 2):
        matrix[:] = torch.from_numpy(gemmc.quantize_weight(matrix.numpy(), 4, 32).dequantize())
    rounded = original(window, labels=window)
    theirs, ours = (torch.distributions.Categorical(logits=each.logits[0, :-1]) for each in (exact, rounded))
    expected = {
        "tokens": 20,
        "perplexity": rounded.loss.exp().item(),
        "original_perplexity": exact.loss.exp().item(),
        "kl_divergence": torch.distributions.kl_divergence(theirs, ours).mean().item(),
        "same_top_token": (ours.mode == theirs.mode).float().mean().item(),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, 1e-3)
    assert f"{expected['perplexity']:.1f}"[:-2] in text_loss.table_of_losses([found])[1]


def test_a_byte_order_mark_and_line_ends_change_nothing(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert text_loss._read(str(path)) == TEXT


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model --text text.txt", "needs --weights"),
        ("model --tokens 5", "--tokens needs --text"),
        ("model --weights int4 --text text.txt --tokens 0", "--tokens must be"),
        ("model --weights int4 --text missing.txt", "missing.txt: No such file"),
        ("model --weights int4 --text utf-16", "not text in UTF-8"),
        ("model --weights int4 --text utf-16-le", "not text in UTF-8"),
        ("model --weights int4 --text empty.txt", "nothing to predict"),
        ("4x4x4 --weights int4 --text text.txt", "4x4x4 is a shape"),
        ("bare --weights int4 --text text.txt", "needs the tokenizer of bare"),
        ("base --weights int4 --text text.txt", "predicts the next token, but base is a LlamaModel"),
        ("rounded --weights int4 --text text.txt", "rounded already"),
    ],
)
@sampled
def test_what_cannot_be_scored_gets_one_line(words, message, original, tmp_path, capsys):
    for encoding in "utf-16", "utf-16-le":
        (tmp_path / encoding).write_text("a sea", encoding)
    (tmp_path / "empty.txt").touch()
    original.save_pretrained("bare")
    original.model.save_pretrained("base")
    if words.startswith("rounded"):
        gemmc.torch.optimize(original, "int8").save_pretrained("rounded")
    capsys.readouterr()
    assert main(["bench", *words.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
