"""A search by meaning, with a sentence encoder from the Hugging Face hub.

    pip install huggingface_hub tokenizers
    python tutorials/sentence_search.py [QUESTION]...

It downloads all-MiniLM-L6-v2 (90 MB), which turns a sentence into 384 numbers. Sentences that mean
much the same get vectors that point the same way, whatever their words.
"""

import sys
from collections import Counter

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tvm_ext

REPOSITORY, TOKENS = "Xenova/all-MiniLM-L6-v2", 32
SENTENCES = [
    "The bakery sells fresh bread from six in the morning.",
    "Hold the power button for ten seconds to restart the phone.",
    "A kitten should be fed three or four times a day.",
    "Trains to the airport leave from platform nine.",
    "The invoice must be settled within thirty days.",
    "Heavy rain and strong winds are expected tomorrow.",
]
questions = sys.argv[1:] or [
    "My mobile has frozen.",
    "Will I need an umbrella?",
    "When is the bill due?",
]

# A compiled model has fixed shapes, so each sentence is cut or padded to one length.
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_truncation(TOKENS)
tokenizer.enable_padding(length=TOKENS)

# The three inputs share their open sizes, so the shape of one settles the others.
path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
model = tvm_ext.compile(path, shapes={"input_ids": (1, TOKENS)})

# The file spells attention and the norms out in primitives. Each is one layer again.
layers = Counter(layer.workload.op for layer in model.layers if layer.workload)
print("layers:", dict(layers))


def embed(sentence: str) -> np.ndarray:
    """The mean of its tokens' vectors, without the padding, at length 1."""
    tokens = tokenizer.encode(sentence)
    mask = np.array([tokens.attention_mask])
    (vectors,) = model.run(
        input_ids=np.array([tokens.ids]),
        attention_mask=mask,
        token_type_ids=np.array([tokens.type_ids]),
    )
    mean = vectors[mask == 1].mean(0)
    return mean / np.linalg.norm(mean)


index = np.stack([embed(sentence) for sentence in SENTENCES])
for question in questions:
    scores = index @ embed(question)
    print(f"{question}\n  {scores.max():.2f}  {SENTENCES[scores.argmax()]}")
