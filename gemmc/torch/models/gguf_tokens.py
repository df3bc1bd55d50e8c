"""The tokens that begin, pad and end a GGUF model's text, found as llama.cpp finds them."""

from collections.abc import Mapping
from typing import Any

from ...files.contents import Entry
from ...passes.core.errors import Error

# A token with one of these texts ends generation, whatever the keys say.
_ENDINGS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "</s>", "<|end|>", "<|eot|>",
    "<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<eos>", "<turn|>", "[e~[",
    "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "<|ifm|im_end|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)  # fmt: skip
# So does the token in each of these roles. Where no key names it, it is known by one of the texts.
_ENDING_ROLES = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
# In a vocabulary that has all the tokens of one of the sets, this one ends nothing.
_EXCEPTIONS = {
    "<|end|>": [
        {"<|return|>", "<|call|>"},
        {"<|return|>", "<|calls|>"},
        {"<|flush|>", "<|call|>"},
        {"<|flush|>", "<|calls|>"},
    ],
    "</s>": [{"<|tool_response>"}, {"<|plamo:eos|>"}],
}
_SENTENCEPIECE = {"bos": 1, "eos": 2}


def special_tokens(metadata: Mapping[str, Any], vocabulary_size: int) -> dict[str, Any]:
    """Returns the special tokens' ids for config.json. The file's own end token is the first that ends generation."""
    if getattr(metadata.get("tokenizer.ggml.suppress_tokens"), "shape", (0,)) != (0,):
        raise Error("it has tokenizer.ggml.suppress_tokens, which from_pretrained cannot obey")
    ids = _ids_by_text(metadata, vocabulary_size)
    defaults = _SENTENCEPIECE if metadata.get("tokenizer.ggml.model") == "llama" else {}

    def in_role(role: str) -> int | None:
        if type(stated := metadata.get(key := f"tokenizer.ggml.{role}_token_id", -1)) is not int:
            raise Error(f"its {key} is not a whole number")
        guesses = stated, defaults.get(role, -1), *(ids.get(text, -1) for text in _ENDING_ROLES.get(role, ()))
        return next((each for each in guesses if 0 <= each < vocabulary_size), None)

    spared = [ids.get(text) for text, sets in _EXCEPTIONS.items() if any(each <= ids.keys() for each in sets)]
    found = *map(in_role, _ENDING_ROLES), *_listed_ends(metadata, vocabulary_size), *map(ids.get, _ENDINGS)
    ends = [each for each in dict.fromkeys(found) if each is not None and each not in spared]
    return {
        "bos_token_id": in_role("bos"),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        "pad_token_id": in_role("padding"),
    }


def _listed_ends(metadata: Mapping[str, Any], vocabulary_size: int) -> list[int]:
    """Returns the end tokens that Ollama's converter lists in the metadata."""
    if (listed := metadata.get("tokenizer.ggml.eos_token_ids")) is None:
        return []
    if not isinstance(listed, Entry) or "int" not in listed.kind:
        raise Error("its tokenizer.ggml.eos_token_ids is not an array of whole numbers")
    return [each for each in listed.read().tolist() if 0 <= each < vocabulary_size]


def _ids_by_text(metadata: Mapping[str, Any], vocabulary_size: int) -> dict[str, int]:
    if (tokens := metadata.get("tokenizer.ggml.tokens")) is None:
        return {}
    if not isinstance(tokens, Entry) or tokens.kind != "strings":
        raise Error("its tokenizer.ggml.tokens is not an array of strings")
    return {text.decode(errors="replace"): number for number, text in enumerate(tokens.read()[:vocabulary_size])}
