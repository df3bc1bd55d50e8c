"""Chat with a language model in the terminal. An empty line ends it.

pip install ".[transformers]"
python examples/chat.py [MODEL] [--weights int4]
python examples/chat.py model.gguf
"""

import argparse
import time
from pathlib import Path

from transformers import AutoTokenizer, TextStreamer, TokenizersBackend

import gemmc


class TimedStreamer(TextStreamer):
    def __init__(self, tokenizer):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.stamps = []  # the prompt's, then each token's

    def put(self, tokens):
        self.stamps.append(time.perf_counter())
        super().put(tokens)

    def speed(self):
        start, first, *later = self.stamps
        rate = f", then {len(later) / (later[-1] - first):.0f} tokens a second" if later else ""
        return f"[first token in {1e3 * (first - start):.0f} ms{rate}]"


def tokenizer_of(model):
    if not (path := Path(model).expanduser()).is_file():
        return AutoTokenizer.from_pretrained(model)
    # AutoTokenizer would first take seconds to make a configuration of the file.
    return TokenizersBackend.from_pretrained(path.parent, gguf_file=path.name)


def questions():
    try:
        yield from iter(lambda: input("> ").strip(), "")
    except (EOFError, KeyboardInterrupt):
        print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, a folder or a .gguf file"
    )
    parser.add_argument("--weights", choices=("int8", "int4"), default="int8", help="for those that come as floats")
    parser.add_argument("--max-tokens", type=int, default=256, help="in one answer")
    arguments = parser.parse_args()

    model = gemmc.torch.from_pretrained(arguments.model, weights=arguments.weights, activations="int8-block")
    tokenizer, messages = tokenizer_of(arguments.model), []
    if not tokenizer.chat_template:
        parser.error(f"{arguments.model} has no chat template")
    for question in questions():
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        streamer = TimedStreamer(tokenizer)
        [tokens] = model.generate(**prompt, max_new_tokens=arguments.max_tokens, streamer=streamer)
        answer = tokenizer.decode(tokens[prompt.input_ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
        print(streamer.speed())


if __name__ == "__main__":
    main()
