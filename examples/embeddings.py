"""Sentence embeddings: ranks a few sentences by how close they are to a query.

pip install ".[transformers]"
python examples/embeddings.py ["a query"] [--model NAME]
"""

import argparse

import torch
from transformers import AutoModel, AutoTokenizer

import gemmc

SENTENCES = [
    "Blocking keeps a matrix product's operands in the cache.",
    "Let the dough rise overnight in a cool place.",
    "The night train to Vienna leaves from platform four.",
    "Weights in four bits take an eighth of the memory.",
]


@torch.inference_mode()
def embed(model, batch):
    """The mean of each sentence's tokens, at unit length."""
    return torch.nn.functional.normalize((model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="How do I bake bread?")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder")
    arguments = parser.parse_args()

    model, tokenizer = AutoModel.from_pretrained(arguments.model), AutoTokenizer.from_pretrained(arguments.model)
    batch = tokenizer([arguments.query, *SENTENCES], padding=True, return_tensors="pt")
    exact = embed(model, batch)
    gemmc.torch.optimize(model, weights="int8", activations="int8-block")
    vectors = embed(model, batch)

    print(arguments.query)
    for score, sentence in sorted(zip((vectors[1:] @ vectors[0]).tolist(), SENTENCES, strict=True), reverse=True):
        print(f"  {score:5.2f}  {sentence}")
    print(f"Their cosine with the f32 model's embeddings is at least {(vectors * exact).sum(1).min():.4f}.")


if __name__ == "__main__":
    main()
